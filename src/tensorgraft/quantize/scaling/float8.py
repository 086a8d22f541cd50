"""Scales and weights for fp8. Its error is relative, so scales need only keep values inside its range."""

from dataclasses import replace

import numpy as np

from tensorgraft.ir.layer import Conv
from tensorgraft.ir.tensor import FLOAT8, FLOAT8_MAX, Encoding
from tensorgraft.quantize.scaling.weights import SMALLEST_SCALE, grouped
from tensorgraft.quantize.scheme import Scheme
from tensorgraft.quantize.statistics import Floats, Statistics

NOISE = 0.0265**2  # the power of its rounding errors, against that of the values
_HEADROOM = 4  # it costs two of the fifteen octaves, and no precision


def encoding(seen: Statistics, scheme: Scheme) -> Encoding:
    """Channels of very different size leave half of the difference, in octaves, to the weights."""
    largest = seen.largest or 1.0
    sizes = np.maximum(seen.high, -seen.low).astype(np.float64)
    sizes = np.maximum(sizes, np.median(sizes[sizes > 0]) if sizes.any() else largest)
    reach = np.sqrt(sizes * largest) if scheme.channel_scales else np.full_like(sizes, largest)
    scale = np.maximum(reach * _HEADROOM / FLOAT8_MAX, np.finfo(np.float32).tiny)
    return Encoding(scale.astype(np.float32), np.zeros(seen.channels, np.int32))


def round_weights(layer: Conv, steps: Floats, seen: Statistics | None) -> Conv:
    """The dense layer in fp8, for an input with these scales. The bias makes up for the average error."""
    weight = grouped(layer)[0] * steps
    scale = np.maximum(np.abs(weight).max(axis=(1, 2)) / FLOAT8_MAX, SMALLEST_SCALE)
    weight /= scale[:, None, None]
    rounded, bias = weight.astype(FLOAT8), layer.bias
    if seen is not None and not layer.window.transposed:
        bias = bias - (rounded.astype(np.float32) - weight).sum(axis=1) @ (seen.mean / steps) * scale
    return replace(layer, weight=rounded.reshape(layer.weight.shape), scale=scale, bias=bias)
