"""Chooses the scales and zero points of int8 tensors from statistics.

A tensor's scales are one number times a profile over its channels. Each tensor has a profile that suits it
best; tensors that are added to each other take a common one, which lets a backend add them as integers.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import Encoding
from tensorgraft.quantize import extents
from tensorgraft.quantize.balance import Readers
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.extents import Extent
from tensorgraft.quantize.links import Bundle, Group, bundles, convolving, families
from tensorgraft.quantize.ranges import Method, kept_fraction
from tensorgraft.quantize.scheme import Scheme
from tensorgraft.quantize.statistics import Reals, Statistics

_COMMON_PROFILE_COST = 2.5  # how many times the noise may grow before a tensor keeps its own profile
_FINEST_SHARE = 1e-6  # of the tensor's coarsest step
_EMPTY_STEP = 1 / 128  # for a tensor that was 0 throughout


def choose_encodings(
    program: Program, calibration: Calibration, scheme: Scheme, method: Method
) -> dict[str, Encoding]:
    """An encoding for each int8 tensor."""
    choices = [_Choice(program, bundle, calibration, scheme) for bundle in bundles(program)]
    choice_of = {group: choice for choice in choices for group in choice.places}
    for family in families(program):
        profiles = [choice_of[group].profile[choice_of[group].places[group]] for group in family]
        common = np.max([profile / np.median(profile) for profile in profiles], axis=0)
        for group in family:
            choice = choice_of[group]
            shared = choice.profile_with(group, common)
            # The noise of a tensor that is only added to another is lost in that of the sum.
            costly = choice.noise(group, shared) > _COMMON_PROFILE_COST * choice.noise(group, choice.profile)
            if not (costly and convolving(program, *group)):
                choice.profile = shared
    return {name: encoding for choice in choices for name, encoding in choice.encodings(method).items()}


class _Choice:
    """The encoding of a bundle's channels, for all of their readers."""

    def __init__(self, program: Program, bundle: Bundle, calibration: Calibration, scheme: Scheme) -> None:
        self.places = bundle.places
        convs = [(conv, at) for group, at in self.places.items() for conv in convolving(program, *group)]
        self._zero_points = scheme.zero_points
        self._symmetric = np.full(bundle.channels, scheme.zero_points == "none")
        for conv, at in convs:
            self._symmetric[at] |= scheme.zero_points_for([conv]) == "none"
        readers = Readers(convs, bundle.channels)
        self._gain = readers.gain
        self._sources: list[tuple[Statistics, NDArray[np.int32]]] = []
        self._extent = Extent(np.zeros(bundle.channels), np.zeros(bundle.channels))
        for group in bundle.sources:
            recorded = dict.fromkeys(calibration.of(program.tensors[name]) for name in group)
            statistics, at = functools.reduce(Statistics.merge, recorded), self.places[group]
            extent = extents.expected(statistics, readers.gain[at])
            match [layer for name in group for layer in program.readers[name]]:
                case [only]:
                    extent = extents.noticed(extent, only)
            self._extent.low[at], self._extent.high[at] = extent.low, extent.high
            self._sources.append((statistics, at))
        self.profile: Reals = np.ones(bundle.channels)
        if scheme.channel_scales:
            variance = np.concatenate([statistics.variance for statistics, _ in self._sources])
            self.profile = readers.balanced(_finest_steps(self._extent, self._zeros(self._extent)), variance)

    def profile_with(self, group: Group, shape: Reals) -> Reals:
        """The profile, raised as little as can be to a multiple of `shape` over a group's channels."""
        profile, at = self.profile.copy(), self.places[group]
        profile[at] = shape * (profile[at] / shape).max()
        return profile

    def noise(self, group: Group, profile: Reals) -> float:
        """In proportion to the group's rounding error that reaches the readers' results."""
        scale, _ = self._cover(self._extent, profile)
        return float(np.linalg.norm((scale * self._gain)[self.places[group]]))

    def encodings(self, method: Method) -> dict[str, Encoding]:
        scale, zero = self._cover(self._extent, self.profile)
        levels = np.maximum(np.where(self._extent.high >= -self._extent.low, 127 - zero, zero + 128), 1)
        reach = scale * levels
        for statistics, at in self._sources:
            reach[at] *= kept_fraction(statistics, reach[at], int(np.median(levels[at])), method)
        scale, zero = self._cover(self._extent.within(reach), self.profile)
        steps = np.maximum(scale, np.finfo(np.float32).tiny).astype(np.float32)
        encodings = {group: Encoding(steps[at], zero[at]) for group, at in self.places.items()}
        return {name: encoding for group, encoding in encodings.items() for name in group}

    def _cover(self, extent: Extent, profile: Reals) -> tuple[Reals, NDArray[np.int32]]:
        """The least multiple of the profile that holds the extent, and its zero points."""
        if self._zero_points == "tensor" and not self._symmetric.any():
            low, high = (extent.low / profile).min(), (extent.high / profile).max()
            zero = np.full(len(profile), _spanning_zeros(low, high))
        else:
            zero = self._zeros(extent)
        return profile * (_finest_steps(extent, zero) / profile).max(), zero

    def _zeros(self, extent: Extent) -> NDArray[np.int32]:
        """The best zero points if each channel may have any scale."""
        zeros = _spanning_zeros(extent.low, extent.high)
        if self._zero_points == "channel":
            return np.where(self._symmetric, 0, zeros).astype(np.int32)
        if self._symmetric.any():
            return np.zeros_like(zeros)
        candidates = np.unique([0, *zeros])[:, None]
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
