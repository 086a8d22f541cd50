"""Masked attention, spelled out for the exporter.

PyTorch gives zeros for a query whose keys are all hidden, as in a row of nothing but padding. The exporter's
own form gives the mean of the values under a mask of truth values, and NaN under one of minus infinity.
"""

import torch
from torch import Tensor


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    if attn_mask is None or dropout_p or is_causal:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if enable_gqa:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, torch.zeros((), dtype=query.dtype), -torch.inf)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = ((query * scale) @ key.transpose(-2, -1) + attn_mask).softmax(-1).to(value.dtype)
    return torch.where(weights.isnan(), 0.0, weights) @ value


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)
