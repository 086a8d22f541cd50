"""The fused operators of `torch.nn`'s transformer, which Dynamo records and the exporter cannot write."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tensorgraft.integrations.pytorch import internals

_PADDING = 1  # the `mask_type` of a mask with one row for each sample


def _attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int,
    qkv_weight: Tensor, qkv_bias: Tensor, weight: Tensor, bias: Tensor,
    mask: Tensor | None = None, need_weights: bool = True, average: bool = True, mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:  # any number but 0 hides a key
        hidden = mask[:, None, None] if mask_type == _PADDING else mask
        scores = scores.masked_fill(hidden.bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), weight, bias)
    return result, (weights.mean(1) if average else weights) if need_weights else query.new_empty(0)


def _encoder_layer(
    x: Tensor, width: int, heads: int, qkv_weight: Tensor, qkv_bias: Tensor, weight: Tensor, bias: Tensor,
    gelu: bool, norm_first: bool, epsilon: float, gain1: Tensor, shift1: Tensor,
    gain2: Tensor, shift2: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor,
    mask: Tensor | None = None, mask_type: int | None = None,
) -> Tensor:  # fmt: skip
    def attend(x: Tensor) -> Tensor:
        return _attention(
            x, x, x, width, heads, qkv_weight, qkv_bias, weight, bias, mask, False, False, mask_type
        )[0]

    def feed(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up, up_bias)
        return functional.linear(functional.gelu(hidden) if gelu else hidden.relu(), down, down_bias)

    for block, gain, shift in ((attend, gain1, shift1), (feed, gain2, shift2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), gain, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), gain, shift, epsilon)
    return x


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(internals.operators("_native_multi_head_attention.default"), _attention),
    **dict.fromkeys(internals.operators("_transformer_encoder_layer_fwd.default"), _encoder_layer),
}
