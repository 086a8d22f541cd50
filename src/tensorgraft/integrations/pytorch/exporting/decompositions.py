"""Decompositions for the operators that PyTorch's ONNX exporter writes wrongly, or in a form that is refused.

Each docstring states the exporter's bug. A decomposition that raises keeps its operator in PyTorch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from tensorgraft.integrations.pytorch import internals
from tensorgraft.integrations.pytorch.tracing import recurrent, spectra
from tensorgraft.integrations.pytorch.tracing.trace import aten

_TINY = 1e-8
_TIE = 1e-3  # how near an integer a source coordinate must be for rounding to decide the pixel
_EXACT_FACTORS = range(1, 33)  # enlarging by these, both pick the same pixels


class ExportedWrongly(Exception):
    """The exporter is known to write this form of the operator wrongly, and it has no decomposition."""


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """A query whose keys are all hidden gives zeros. The exporter's gives the values' mean, or NaN."""
    if scale is not None and scale < 0:  # the exporter takes its root
        query, scale = -query, -scale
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


def _average_pool(
    x: Tensor, kernel_size: Sequence[int], stride: Sequence[int] = (), padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
    *, rank: int = 2,
) -> Tensor:  # fmt: skip
    """The exporter ignores the divisor."""
    pool = partial(aten.avg_pool2d if rank == 2 else aten.avg_pool3d, x, kernel_size, stride, padding)
    if divisor_override is None:
        return pool(ceil_mode, count_include_pad)
    if ceil_mode:
        _refuse()
    taps = math.prod(kernel_size) if len(kernel_size) == rank else kernel_size[0] ** rank
    return pool() * (taps / divisor_override)


def _log_add_exp(a: Tensor, b: Tensor, base: float = math.e) -> Tensor:
    """The exporter's overflows."""
    larger, unit = torch.maximum(a, b), math.log(base)
    return torch.where(a.isinf() & (a == b), a, larger + softplus((a - b).abs() * -unit) / unit)


def _angle(y: Tensor, x: Tensor) -> Tensor:
    """The exporter's has the wrong sign on the negative real axis, and where x is -0."""
    sign_y, sign_x = (torch.where(each == 0, 1 / each, each).sign() for each in (y, x))
    angle = torch.where(y == 0, 0, (y / x.abs()).atan())
    return torch.where(sign_x < 0, sign_y * math.pi - angle, angle)


def _antialiased(op: Any) -> Callable[..., Tensor]:
    def resize(x: Tensor, size: Any, align_corners: bool, scales: Sequence[float] | None) -> Tensor:
        """The exporter takes the ratio of the sizes for the scale."""
        if (
            scales
            and not align_corners
            and any(n * s != int(n * s) for n, s in zip(x.shape[2:], scales, strict=True))
        ):
            _refuse()
        return op(x, size, align_corners, scales)

    return resize


def _nearest(op: Any, offset: float) -> Callable[..., Tensor]:
    def resize(x: Tensor, size: Sequence[int] | None, scales: Sequence[float] | None) -> Tensor:
        """On a boundary between pixels, PyTorch and ONNX round differently. Those sizes become gathers."""
        resized = op(x, size, scales)
        pairs = list(zip(x.shape[2:], resized.shape[2:], strict=True))
        if not all(isinstance(n, int) for pair in pairs for n in pair):
            return resized
        steps = [1 / scale for scale in scales] if scales else [before / after for before, after in pairs]
        places = [
            (np.arange(after, dtype=np.float32) + offset) * np.float32(step)
            for (_, after), step in zip(pairs, steps, strict=True)
        ]
        exact = (math.log2(step).is_integer() or 1 / step in _EXACT_FACTORS for step in steps)
        if all(e or (abs(p - p.round()) > _TIE)[p > 0].all() for e, p in zip(exact, places, strict=True)):
            return resized
        for axis, ((before, _), place) in enumerate(zip(pairs, places, strict=True), start=2):
            x = x.index_select(axis, torch.tensor(place.astype(np.int64).clip(max=before - 1).tolist()))
        return x

    return resize


def _keeping_tiny_terms(op: Any) -> Callable[..., Tensor]:
    def add(x: Tensor, other: Any, **options: Any) -> Tensor:
        """The exporter takes a scalar as small as most epsilons for 0, and drops it."""
        if isinstance(other, float) and 0 < abs(other) <= _TINY and torch.result_type(x, other) == x.dtype:
            term = torch.full((1,), other, dtype=x.dtype, device="cpu")
            total = op(x, term, **options)
            return total if x.ndim else total[0]
        return op(x, other, **options)

    return add


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The exporter multiplies by a mask, which makes NaN of any infinity in the matrix."""
    x = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return x.flatten(-2)[..., :: x.shape[-1] + 1][..., : x.shape[-1]]


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, **options: Any) -> Tensor:
    """The exporter writes a mean as a plain scatter."""
    return _refuse() if reduce == "mean" else x.scatter_reduce(dim, index, src, reduce, **options)


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """The exporter finds a mask's places with NonZero, even to give them all the same value."""
    *whole, mask = indices
    if not accumulate and mask is not None and mask.dtype == torch.bool and all(i is None for i in whole):
        row = x.ndim - len(whole) - mask.ndim
        if values.ndim <= row:
            return torch.where(mask.reshape(*mask.shape, *[1] * row), values, x)
    return aten.index_put.default(x, indices, values, accumulate)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The exporter uses NonZero, where a running sum of the mask will do."""
    if any(isinstance(size, int) and not size for size in source.shape):
        return x.masked_scatter(mask, source)
    x, mask = torch.broadcast_tensors(x, mask)
    ones = mask.flatten().long()
    taken = source.flatten().index_select(0, (ones.cumsum(0) - 1) * ones)
    return torch.where(mask, taken.reshape(x.shape), x)


def _by_slicing(op: Any) -> Callable[..., list[Tensor]]:
    def split(x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
        """The exporter writes parts of a free size as a sequence, which has no shapes."""
        ends = accumulate((part.shape[dim] for part in op(x, sizes, dim)), initial=0)
        return [aten.slice.Tensor(x, dim, start, end) for start, end in pairwise(ends)]

    return split


def _refuse(*_: Any) -> NoReturn:
    raise ExportedWrongly


_ANTIALIASED = internals.operators("_upsample_bicubic2d_aa.vec", "_upsample_bilinear2d_aa.vec")
_NEAREST = internals.operators(*(f"upsample_nearest{rank}d.vec" for rank in (1, 2, 3)))
_NEAREST_EXACT = internals.operators(*(f"_upsample_nearest_exact{rank}d.vec" for rank in (1, 2, 3)))

EXPORT_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{op: _antialiased(op) for op in _ANTIALIASED},
    **{op: _nearest(op, 0.0) for op in _NEAREST},
    **{op: _nearest(op, 0.5) for op in _NEAREST_EXACT},
    **{op: _keeping_tiny_terms(op) for op in (aten.add.Tensor, aten.sub.Tensor)},
    **{op: _by_slicing(op) for op in (aten.split.Tensor, aten.split_with_sizes.default)},
    **recurrent.AS_ONNX,
    spectra.REAL_STFT: spectra.real_stft,
    aten.atan2.default: _angle,
    aten.avg_pool2d.default: _average_pool,
    aten.avg_pool3d.default: lambda *args: _average_pool(*args, rank=3),
    aten.diagonal.default: _diagonal,
    aten.index_put.default: _index_put,
    aten.log_sigmoid.default: lambda x: -softplus(-x),  # the logarithm of a sigmoid underflows
    aten.logaddexp.default: _log_add_exp,
    aten.logaddexp2.default: lambda a, b: _log_add_exp(a, b, 2),
    aten.logcumsumexp.default: _refuse,  # it underflows before the largest element
    aten.masked_scatter.default: _masked_scatter,
    aten.scaled_dot_product_attention.default: _attention,
    aten.scatter_reduce.two: _scatter_reduce,
}
