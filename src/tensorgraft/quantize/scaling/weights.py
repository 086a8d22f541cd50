"""Rounds a convolution's weights to int8."""

import functools
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.layer import Conv
from tensorgraft.quantize.statistics import Floats, Reals, Statistics

_LARGEST_BIAS = 2**29  # in products; the CPU holds it in int32, with room for the sum
SMALLEST_SCALE = 1e-30
_LIKENESS = 0.8  # the correlation that is assumed of neighbouring pixels
_BLOCK = 32  # channels that take on the errors of all earlier blocks in one matrix product
_DAMPING = 0.01  # of the mean variance; it keeps errors from piling up on channels that were seldom active


def grouped(layer: Conv) -> Floats:
    """The weights by group, output channel of the group, tap, and input channel of the group."""
    weight = np.ascontiguousarray(layer.weight, np.float32)
    return weight.reshape(layer.groups, -1, layer.window.taps, weight.shape[3])


def round_weights(
    layer: Conv, steps: Floats, seen: Statistics | None = None, given: Floats | None = None
) -> Conv:
    """The layer in int8, for an input with these scales.

    With what was `seen` of the input, errors are made to cancel, and the bias makes up for the average effect
    of rounding both operands. `given` are scales that the weights were trained or rounded for.
    """
    steps = steps.reshape(layer.groups, 1, 1, -1)
    weight = grouped(layer) * steps
    floor = np.maximum(np.abs(layer.bias) / _LARGEST_BIAS, SMALLEST_SCALE).reshape(layer.groups, -1, 1, 1)
    scale = np.maximum(np.abs(weight).max(axis=(2, 3), keepdims=True) / 127, floor)
    if given is not None:
        scale = _kept_scale(weight, given.ravel() * steps.max(), scale, floor)
    weight /= scale
    phases = math.prod(layer.window.spread)  # an output pixel meets only one tap in so many
    if given is not None or phases > 1:
        rounded = np.rint(weight)
    elif seen and layer.groups == 1 and (covariance := seen.covariance) is not None:
        in_steps = covariance / steps.ravel() / steps.reshape(-1, 1)
        rounded = _compensated(weight[0], in_steps, layer.window.size)[None]
    else:
        rounded = _round(weight)
    bias = layer.bias
    if seen is not None:
        averages = seen.mean, seen.drift(steps.ravel())
        mean, drift = ((average.reshape(steps.shape) / steps)[:, 0].mT for average in averages)
        shift = (rounded - weight).sum(axis=2) @ mean + rounded.sum(axis=2) @ drift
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


def _compensated(weight: Floats, covariance: Reals, size: tuple[int, ...]) -> Floats:
    """Round one tap and channel at a time, each making up for the errors of those that vary with it.

    This is GPTQ (Frantar et al. 2022), with a covariance that is one over taps times one over channels.
    """
    order = np.argsort(-covariance.diagonal(), kind="stable")
    damping = _DAMPING * covariance.diagonal().mean() + 1 / 12  # the input's own rounding noise
    by_channel = _feedback(covariance[np.ix_(order, order)] + damping * np.eye(len(order)))
    by_axis = (_LIKENESS ** np.abs(np.arange(n) - np.arange(n)[:, None]) for n in size)
    by_tap = _feedback(functools.reduce(np.kron, by_axis))

    exact = np.ascontiguousarray(weight.transpose(1, 2, 0)[:, order])
    rounded, owed = np.empty_like(exact), np.zeros_like(exact)
    for tap in range(len(exact)):
        wanted = exact[tap] + np.tensordot(by_tap[tap, :tap], owed[:tap], 1)
        errors = np.empty_like(wanted)
        for channel, row in enumerate(wanted):
            start = channel - channel % _BLOCK
            if channel == start:
                earlier = by_channel[start : start + _BLOCK, :start] @ errors[:start]
            nearest = np.rint(
                row + earlier[channel - start] + by_channel[channel, start:channel] @ errors[start:channel]
            )
            errors[channel] = row - np.clip(nearest, -127, 127, out=rounded[tap, channel])
        owed[tap] = exact[tap] - rounded[tap]
    return rounded[:, np.argsort(order)].transpose(2, 0, 1)


def _feedback(covariance: NDArray[np.floating]) -> Floats:
    """Row i says how much of each earlier weight's error weight i should take on."""
    factor = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((factor / factor.diagonal()).T, np.float32)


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
