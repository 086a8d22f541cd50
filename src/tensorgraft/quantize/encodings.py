"""Chooses the scales and zero points of int8 tensors from statistics.

A tensor's scales are one number times a profile over its channels. Each tensor has a profile that suits it
best; tensors that are added to each other take a common one, which lets a backend add them as integers.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tensorgraft.layers.layer import Pointwise
from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import Encoding, Origin
from tensorgraft.quantize import extents
from tensorgraft.quantize.balance import Readers
from tensorgraft.quantize.extents import Extent
from tensorgraft.quantize.links import Group, convolving, families
from tensorgraft.quantize.ranges import Method, kept_fraction
from tensorgraft.quantize.scheme import Scheme, ZeroPoints
from tensorgraft.quantize.statistics import Reals, Statistics

_COMMON_PROFILE_COST = 3.0  # how many times the noise may grow before a tensor keeps its own profile
_FINEST_SHARE = 1e-6  # of the tensor's coarsest step
_EMPTY_STEP = 1 / 128  # for a tensor that was 0 throughout


def choose_encodings(
    program: Program, statistics: Mapping[Origin, Statistics], scheme: Scheme, method: Method
) -> dict[str, Encoding]:
    """An encoding for each int8 tensor."""
    encodings: dict[str, Encoding] = {}
    for family in families(program):
        members = [_member(program, group, statistics, scheme) for group in family]
        expected = {name: member.extent for member in members for name in member.names}
        members = [_trimmed(program, member, expected) for member in members]
        while members:
            sharing = _sharing(members)
            profile = _common_profile(sharing)
            for member in sharing:
                encodings |= dict.fromkeys(member.names, member.encoding(profile, method))
            members = [member for member in members if member not in sharing]
    return encodings


@dataclass(frozen=True, eq=False)
class _Member:
    """Tensors that have one encoding, which must suit all of their readers."""

    names: Group
    statistics: Statistics
    readers: Readers
    extent: Extent
    zero_points: ZeroPoints
    channel_scales: bool

    @functools.cached_property
    def profile(self) -> Reals:
        """The steps that would suit them best."""
        if not self.channel_scales:
            return np.ones(self.statistics.channels)
        finest = _finest_steps(self.extent, self._zeros(self.extent))
        return self.readers.balanced(finest, self.statistics.variance)

    def cost(self, profile: Reals) -> float:
        """How many times more rounding noise reaches the readers than with their own profile."""
        steps = (self._cover(self.extent, candidate)[0] for candidate in (profile, self.profile))
        noise, least = (np.linalg.norm(step * self.readers.gain) for step in steps)
        return float(noise / least)

    def encoding(self, profile: Reals, method: Method) -> Encoding:
        scale, zero = self._cover(self.extent, profile)
        levels = np.maximum(np.where(self.extent.high >= -self.extent.low, 127 - zero, zero + 128), 1)
        reach = scale * levels
        kept = kept_fraction(self.statistics, reach, int(np.median(levels)), method)
        scale, zero = self._cover(self.extent.within(kept * reach), profile)
        return Encoding(np.maximum(scale, np.finfo(np.float32).tiny).astype(np.float32), zero)

    def _cover(self, extent: Extent, profile: Reals) -> tuple[Reals, NDArray[np.int32]]:
        """The least multiple of the profile that holds the extent, and its zero points."""
        if self.zero_points == "tensor":
            low, high = (extent.low / profile).min(), (extent.high / profile).max()
            zero = np.full(len(profile), _spanning_zeros(low, high))
        else:
            zero = self._zeros(extent)
        return profile * (_finest_steps(extent, zero) / profile).max(), zero

    def _zeros(self, extent: Extent) -> NDArray[np.int32]:
        """The best zero points if each channel may have any scale."""
        if self.zero_points == "none":
            return np.zeros(len(extent.low), np.int32)
        zeros = _spanning_zeros(extent.low, extent.high)
        if self.zero_points == "channel":
            return zeros
        candidates = np.unique(zeros)[:, None]
        waste = _finest_steps(extent, candidates) / _finest_steps(extent, zeros)
        return np.full_like(zeros, candidates[np.argmin((waste**2).sum(axis=1))])


def _member(program: Program, names: Group, recorded: Mapping[Origin, Statistics], scheme: Scheme) -> _Member:
    origins = dict.fromkeys(program.tensors[name].origin for name in names)
    statistics = functools.reduce(Statistics.merge, (recorded[origin] for origin in origins))
    convs = convolving(program, *names)
    readers = Readers(convs, statistics.channels)
    extent = extents.expected(statistics, readers.gain)
    return _Member(names, statistics, readers, extent, scheme.zero_points_for(convs), scheme.channel_scales)


def _trimmed(program: Program, member: _Member, expected: Mapping[str, Extent]) -> _Member:
    match member.names, program.readers[member.names[0]]:
        case [name], [Pointwise() as only]:
            return replace(member, extent=extents.noticed(name, only, expected))
    return member


def _sharing(members: list[_Member]) -> list[_Member]:
    """The members that can afford a common profile. One alone always can."""
    common = _common_profile(members)
    worst = max(members, key=lambda member: member.cost(common))
    if len(members) == 1 or worst.cost(common) <= _COMMON_PROFILE_COST:
        return members
    return _sharing([member for member in members if member is not worst])


def _common_profile(members: Sequence[_Member]) -> Reals:
    """The least profile that covers each of theirs, once all are scaled to the same noise."""
    gain = np.linalg.norm([member.readers.gain for member in members], axis=0)
    scaled: list[Reals] = [member.profile / np.linalg.norm(member.profile * gain) for member in members]
    return functools.reduce(np.maximum, scaled)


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
