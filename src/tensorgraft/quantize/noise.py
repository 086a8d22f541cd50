"""Finds the convolutions whose input int8 holds worst.

Behind a gate or a GELU a channel is near 0 for most samples and large for a few, and no step suits both.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from tensorgraft.ir.layer import Conv, Layer, Window
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT8, INT8, Encoding, Tensor
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.scaling import float8
from tensorgraft.quantize.scaling.exposure import exposures
from tensorgraft.quantize.scaling.tails import long_tailed
from tensorgraft.quantize.scaling.weights import grouped
from tensorgraft.quantize.statistics import Reals, Statistics
from tensorgraft.shapes.dim import per_sample

_NOISY = 0.002  # in power, against the signal; an ordinary tensor has a tenth of that
_TABLE_COLUMNS, _BY_CHANCE = 128, 32  # in every so many channels of features, so many may seem long-tailed
_ORDINARY = 0.99  # the share of channels that hold no outliers


def noisiest(program: Program, encodings: Mapping[str, Encoding], calibration: Calibration) -> list[str]:
    """The outputs of the dense int8 convolutions over images that read much rounding noise, the worst first.

    A transformer's products are too large to spare on suspicion, and are left to the accuracy check.
    """
    found = {}
    for layer, seen, energy, noise in _measured(program, encodings, calibration, tokens=False):
        if noise > _NOISY * (signal := energy @ seen.variance):
            found[layer.output] = signal / noise
    return sorted(found, key=found.__getitem__)


def unbounded(program: Program, calibration: Calibration) -> set[Layer]:
    """The products that a long-tailed feature, such as an amount, reaches with no normalisation between.

    Sums of many features hide its tail from calibration, yet follow it wherever new data takes it.
    """
    exposure, found = exposures(program), set[Layer]()
    reached: set[str] = set()
    mixed: set[str] = set()  # by a product
    for layer in program.layers:
        if isinstance(layer, Conv) and exposure[layer.input] == "exposed":
            source = program.tensors[layer.input]
            # Hidden features are left out: among thousands, some look long-tailed by chance.
            if (
                layer.input not in mixed
                and calibration.covers(source)
                and _has_long_tail(calibration.of(source))
            ):
                reached.add(layer.input)
            found |= {layer} if layer.input in reached else set()
        if exposure[layer.output] == "exposed" and not reached.isdisjoint(layer.reads):
            reached.add(layer.output)
        if isinstance(layer, Conv) or not mixed.isdisjoint(layer.reads):
            mixed.add(layer.output)
    return found


def _has_long_tail(seen: Statistics) -> bool:
    """A wide input is more likely another segment's features than a table's columns."""
    return bool(long_tailed(seen).sum() > seen.channels // _TABLE_COLUMNS * _BY_CHANCE)


def better_in_float8(
    program: Program, encodings: Mapping[str, Encoding], calibration: Calibration
) -> list[str]:
    """The outputs of the int8 products over tokens that would be more exact in fp8."""
    found = []
    for layer, seen, energy, noise in _measured(program, encodings, calibration, tokens=True):
        # Outliers come with a few tokens, where fp8's errors are large and matter no more than elsewhere.
        power = energy * (seen.variance + np.square(seen.mean, dtype=np.float64))
        if seen.count and noise > float8.NOISE * _without_outliers(power):
            found.append(layer.output)
    return found


def suspected(program: Program, layer: Layer, calibration: Calibration | None) -> float | None:
    """A guess at the noise that a quantized layer reads, against the signal. None if it reads no 8 bits."""

    def guess(tensor: Tensor) -> float:
        if tensor.dtype == FLOAT8 or not (tensor.encoding and calibration and calibration.covers(tensor)):
            return float8.NOISE
        seen = calibration.of(tensor)
        return float(seen.noise(tensor.encoding.scale).sum() / (_without_outliers(seen.variance) or 1))

    tensors = map(program.tensors.__getitem__, layer.reads)
    return max((guess(tensor) for tensor in tensors if tensor.encoding), default=None)


def _without_outliers(power: Reals) -> float:
    return float(power.clip(max=np.quantile(power, _ORDINARY)).sum())


def on_tokens(program: Program, layer: Layer) -> bool:
    """Whether it is a matrix product with many rows for each sample, which are not an image's pixels."""
    if not isinstance(layer, Conv) or layer.window != Window():
        return False
    source = program.tensors[layer.input]
    return len(source.shape) < 4 and per_sample(source.rows) > 1


def _measured(
    program: Program, encodings: Mapping[str, Encoding], calibration: Calibration, *, tokens: bool
) -> Iterator[tuple[Conv, Statistics, Reals, float]]:
    """Each layer, its input's statistics, its weights' energy by channel, and the noise that they pass on."""
    for layer in (layer for layer in program.layers if isinstance(layer, Conv)):
        dense = layer.groups == 1 and on_tokens(program, layer) == tokens
        if dense and (source := program.tensors[layer.input]).dtype == INT8:
            seen, weight = calibration.of(source), grouped(layer)
            energy = np.einsum("gotc,gotc->c", weight, weight)
            yield layer, seen, energy, float(energy @ seen.noise(encodings[layer.input].scale))
