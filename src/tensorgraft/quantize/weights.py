"""Rounds a convolution's weights to int8."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tensorgraft.layers.layer import Conv

Floats = NDArray[np.float32]

_LARGEST_BIAS = 2**29  # in products; the CPU holds it in int32, with room for the sum
_SMALLEST_SCALE = 1e-30


def grouped(layer: Conv) -> Floats:
    """The weights by group, output channel of the group, tap, and input channel of the group."""
    weight = np.ascontiguousarray(layer.weight, np.float32)
    return weight.reshape(layer.groups, -1, layer.window.taps, weight.shape[3])


def round_weights(
    layer: Conv, steps: Floats, mean: Floats | None = None, given: Floats | None = None
) -> Conv:
    """The layer in int8, for an input with these scales.

    With the input's `mean`, the bias makes up for the average effect of rounding. `given` are scales that
    the weights were trained or rounded for.
    """
    steps = steps.reshape(layer.groups, 1, 1, -1)
    weight = grouped(layer) * steps
    floor = np.maximum(np.abs(layer.bias) / _LARGEST_BIAS, _SMALLEST_SCALE).reshape(layer.groups, -1, 1, 1)
    scale = np.maximum(np.abs(weight).max(axis=(2, 3), keepdims=True) / 127, floor)
    if given is not None:
        scale = _kept_scale(weight, given.ravel() * steps.max(), scale, floor)
    weight /= scale
    phases = math.prod(layer.window.spread)  # an output pixel meets only one tap in so many
    rounded = _round(weight) if given is None and phases == 1 else np.rint(weight)
    bias = layer.bias
    if mean is not None:
        shift = (rounded - weight).sum(axis=2) @ (mean.reshape(steps.shape) / steps)[:, 0].mT
        bias = bias - shift.ravel() * scale.ravel() / phases
    return replace(
        layer, weight=rounded.astype(np.int8).reshape(layer.weight.shape), scale=scale.ravel(), bias=bias
    )


def _kept_scale(weight: Floats, given: Floats, own: Floats, floor: Floats) -> Floats:
    """The given scale wherever a channel's weights are whole multiples of it; folding may move them."""
    if given.size not in (1, own.size):
        return own
    given = np.maximum(np.resize(given, own.shape), floor)
    steps = weight / given
    exact = (np.abs(steps - np.clip(np.rint(steps), -128, 127)) < 0.01).all(axis=(2, 3), keepdims=True)
    return np.where(exact, given, own)


def _round(weight: Floats) -> Floats:
    """Round so that the errors over a window add up to at most half a step.

    Neighbouring pixels are much alike, so it is mostly that sum which reaches the output.
    """
    rounded = np.rint(weight)
    if weight.shape[2] == 1:
        return rounded
    error = rounded - weight
    excess = np.rint(error.sum(axis=2, keepdims=True))
    sign = np.sign(excess)
    rank = np.argsort(np.argsort(-error * sign, axis=2), axis=2)
    rounded -= sign * (rank < np.abs(excess))
    return np.clip(rounded, -127, 127)
