"""Chooses the scales and zero points of int8 tensors from statistics.

A tensor's scales are one number times a profile over its channels. Each tensor has a profile that suits it
best; tensors that are added to each other take a common one, which lets a backend add them as integers.
"""

import functools
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import Encoding, Origin
from tensorgraft.quantize import extents
from tensorgraft.quantize.balance import Readers
from tensorgraft.quantize.extents import Extent
from tensorgraft.quantize.links import Group, convolving, families
from tensorgraft.quantize.ranges import Method, kept_fraction
from tensorgraft.quantize.scheme import Scheme
from tensorgraft.quantize.statistics import Reals, Statistics

_COMMON_PROFILE_COST = 2.5  # how many times the noise may grow before a tensor keeps its own profile
_FINEST_SHARE = 1e-6  # of the tensor's coarsest step
_EMPTY_STEP = 1 / 128  # for a tensor that was 0 throughout


def choose_encodings(
    program: Program, statistics: Mapping[Origin, Statistics], scheme: Scheme, method: Method
) -> dict[str, Encoding]:
    """An encoding for each int8 tensor."""
    encodings: dict[str, Encoding] = {}
    for family in families(program):
        choices = {group: _Choice(program, group, statistics, scheme) for group in family}
        common = np.max([choice.profile / np.median(choice.profile) for choice in choices.values()], axis=0)
        for group, choice in choices.items():
            # The noise of a tensor that is only added to another is lost in that of the sum.
            costly = choice.noise(common) > _COMMON_PROFILE_COST * choice.noise(choice.profile)
            profile = choice.profile if costly and convolving(program, *group) else common
            encodings |= dict.fromkeys(group, choice.encoding(profile, method))
    return encodings


class _Choice:
    """The encoding of a group of tensors, for all of their readers."""

    def __init__(
        self, program: Program, group: Group, statistics: Mapping[Origin, Statistics], scheme: Scheme
    ) -> None:
        origins = dict.fromkeys(program.tensors[name].origin for name in group)
        self._statistics = functools.reduce(Statistics.merge, (statistics[origin] for origin in origins))
        convs = convolving(program, *group)
        self._zero_points = scheme.zero_points_for(convs)
        readers = Readers(convs, self._statistics.channels)
        self._gain = readers.gain
        self._extent = extents.expected(self._statistics, self._gain)
        match [layer for name in group for layer in program.readers[name]]:
            case [only]:
                self._extent = extents.noticed(self._extent, only)
        self.profile: Reals = np.ones(self._statistics.channels)
        if scheme.channel_scales:
            finest = _finest_steps(self._extent, self._zeros(self._extent))
            self.profile = readers.balanced(finest, self._statistics.variance)

    def noise(self, profile: Reals) -> float:
        """In proportion to the rounding error that reaches the readers' results."""
        scale, _ = self._cover(self._extent, profile)
        return float(np.linalg.norm(scale * self._gain))

    def encoding(self, profile: Reals, method: Method) -> Encoding:
        scale, zero = self._cover(self._extent, profile)
        levels = np.maximum(np.where(self._extent.high >= -self._extent.low, 127 - zero, zero + 128), 1)
        reach = scale * levels
        kept = kept_fraction(self._statistics, reach, int(np.median(levels)), method)
        scale, zero = self._cover(self._extent.within(kept * reach), profile)
        return Encoding(np.maximum(scale, np.finfo(np.float32).tiny).astype(np.float32), zero)

    def _cover(self, extent: Extent, profile: Reals) -> tuple[Reals, NDArray[np.int32]]:
        """The least multiple of the profile that holds the extent, and its zero points."""
        if self._zero_points == "tensor":
            low, high = (extent.low / profile).min(), (extent.high / profile).max()
            zero = np.full(len(profile), _spanning_zeros(low, high))
        else:
            zero = self._zeros(extent)
        return profile * (_finest_steps(extent, zero) / profile).max(), zero

    def _zeros(self, extent: Extent) -> NDArray[np.int32]:
        """The best zero points if each channel may have any scale."""
        if self._zero_points == "none":
            return np.zeros(len(extent.low), np.int32)
        zeros = _spanning_zeros(extent.low, extent.high)
        if self._zero_points == "channel":
            return zeros
        candidates = np.unique(zeros)[:, None]
        waste = _finest_steps(extent, candidates) / _finest_steps(extent, zeros)
        return np.full_like(zeros, candidates[np.argmin((waste**2).sum(axis=1))])


def _spanning_zeros(low: Reals, high: Reals) -> NDArray[np.int32]:
    """Zero points that share the levels between the two signs in proportion, with one at least for each."""
    below = np.rint(255 * -low / np.where(high > low, high - low, 1))
    return np.asarray(np.clip(below, low < 0, 255 - (high > 0)) - 128, np.int32)


def _finest_steps(extent: Extent, zero: NDArray[np.int32]) -> Reals:
    steps: Reals = np.maximum(
        extent.high / np.maximum(127 - zero, 0.5), -extent.low / np.maximum(zero + 128, 0.5)
    )
    return np.maximum(
        steps, _FINEST_SHARE * steps.max(axis=-1, keepdims=True) if steps.any() else _EMPTY_STEP
    )
