"""Chooses the scales and zero points of int8 tensors from statistics.

A tensor's scales are one number times a profile over its channels. Each tensor has a profile that suits it
best; tensors that are added to each other take a common one, which lets a backend add them as integers.
"""

import functools
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.layer import Conv, Pointwise
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import Encoding
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.links import Bundle, Group, bundles, convolving, families, normalised_tensors
from tensorgraft.quantize.noise import on_tokens
from tensorgraft.quantize.scaling import extents
from tensorgraft.quantize.scaling.balance import Readers
from tensorgraft.quantize.scaling.exposure import Exposure, exposures
from tensorgraft.quantize.scaling.extents import Extent
from tensorgraft.quantize.scaling.ranges import Method, kept_fraction
from tensorgraft.quantize.scheme import Scheme
from tensorgraft.quantize.statistics import Reals, Statistics

_COMMON_PROFILE_COST = 3.0  # how many times the noise may grow before a tensor keeps its own profile
_NEARLY_EVEN = 1.25  # the coarsest step over the finest
_FINEST_SHARE = 1e-6  # of the tensor's coarsest step
_EMPTY_STEP = 1 / 128  # for a tensor that was 0 throughout


def choose_encodings(
    program: Program, calibration: Calibration, scheme: Scheme, method: Method
) -> dict[str, Encoding]:
    """An encoding for each int8 tensor."""
    exposure = exposures(program)
    alike = {name for name in _with_alike_channels(program) if exposure[name] == "bounded"}
    choices = [_Choice(program, b, calibration, scheme, method, exposure, alike) for b in bundles(program)]
    members = {group: _Member(group, choice) for choice in choices for group in choice.places}
    _match_activations(program, list(members.values()))
    for family in families(program):
        _trim(program, [members[group] for group in family])
    for family in families(program):
        _share_profiles([members[group] for group in family])
    return {name: encoding for choice in choices for name, encoding in choice.encodings().items()}


def _with_alike_channels(program: Program) -> set[str]:
    """What products over tokens read, unless a normalisation gave each channel its own gain and offset."""
    normalised = {program.tensors[name].origin for name in normalised_tensors(program)}
    read = (x.input for x in program.layers if isinstance(x, Conv) and on_tokens(program, x))
    return {name for name in read if program.tensors[name].origin not in normalised}


class _Choice:
    """The encoding of a bundle's channels, which must suit all of their readers."""

    def __init__(
        self,
        program: Program,
        bundle: Bundle,
        calibration: Calibration,
        scheme: Scheme,
        method: Method,
        exposure: Mapping[str, Exposure],
        alike: Set[str],
    ) -> None:
        self.places, self._scheme, self._method = bundle.places, scheme, method
        convs = [(conv, at) for group, at in self.places.items() for conv in convolving(program, *group)]
        self._symmetric = np.full(bundle.channels, scheme.zero_points == "none")
        for conv, at in convs:
            self._symmetric[at] |= scheme.zero_points_for([conv]) == "none"
        self.readers = Readers(convs, bundle.channels)
        self._sources: list[tuple[Statistics, NDArray[np.int32]]] = []
        self.extent = Extent(np.zeros(bundle.channels), np.zeros(bundle.channels))
        for group in bundle.sources:
            recorded = dict.fromkeys(calibration.of(program.tensors[name]) for name in group)
            statistics, at = functools.reduce(Statistics.merge, recorded), self.places[group]
            kinds = {exposure[name] for name in group} if method == "auto" else {"bounded"}
            pixels = statistics.count / max(1, calibration.samples) if kinds == {"averaged"} else 0
            extent = extents.expected(
                statistics, self.readers.gain[at], averaged_over=pixels, alike=not alike.isdisjoint(group)
            )
            if "exposed" in kinds:
                extent = extents.with_tails(extent, statistics, calibration.samples)
            self.extent.low[at], self.extent.high[at] = extent.low, extent.high
            self._sources.append((statistics, at))

    @functools.cached_property
    def profile(self) -> Reals:
        """The steps that would suit them best, until a family changes some."""
        if not self._scheme.channel_scales:
            return np.ones(len(self._symmetric))
        variance = np.concatenate([statistics.variance for statistics, _ in self._sources])
        best = self.readers.balanced(_finest_steps(self.extent, self._zeros(self.extent)), variance)
        # Integer operators need a pass of their own to apply a profile to floats, such as an image.
        needless = self._scheme.integer_operators and best.max() <= _NEARLY_EVEN * best.min()
        return np.full_like(best, best.max()) if needless else best

    def noise(self, profile: Reals) -> Reals:
        """For each channel, in proportion to the rounding error that reaches the readers' results."""
        return self._cover(self.extent, profile)[0] * self.readers.gain

    def encodings(self) -> dict[str, Encoding]:
        scale, zero = self._cover(self.extent, self.profile)
        levels = np.maximum(np.where(self.extent.high >= -self.extent.low, 127 - zero, zero + 128), 1)
        reach = scale * levels
        for statistics, at in self._sources:
            reach[at] *= kept_fraction(statistics, reach[at], int(np.median(levels[at])), self._method)
        scale, zero = self._cover(self.extent.within(reach), self.profile)
        steps = np.maximum(scale, np.finfo(np.float32).tiny).astype(np.float32)
        encodings = {group: Encoding(steps[at], zero[at]) for group, at in self.places.items()}
        return {name: encoding for group, encoding in encodings.items() for name in group}

    def _cover(self, extent: Extent, profile: Reals) -> tuple[Reals, NDArray[np.int32]]:
        """The least multiple of the profile that holds the extent, and its zero points."""
        if self._scheme.zero_points == "tensor" and not self._symmetric.any():
            low, high = (extent.low / profile).min(), (extent.high / profile).max()
            zero = np.full(len(profile), _spanning_zeros(low, high))
        else:
            zero = self._zeros(extent)
        return profile * (_finest_steps(extent, zero) / profile).max(), zero

    def _zeros(self, extent: Extent) -> NDArray[np.int32]:
        """The best zero points if each channel may have any scale."""
        zeros = _spanning_zeros(extent.low, extent.high)
        if self._scheme.zero_points == "channel":
            return np.where(self._symmetric, 0, zeros).astype(np.int32)
        if self._symmetric.any():
            return np.zeros_like(zeros)
        candidates = np.unique([0, *zeros])[:, None]
        waste = _finest_steps(extent, candidates) / _finest_steps(extent, zeros)
        return np.full_like(zeros, candidates[np.argmin((waste**2).sum(axis=1))])


@dataclass(frozen=True, eq=False)
class _Member:
    """A group of tensors in a family, and its share of its bundle's channels."""

    names: Group
    choice: _Choice

    def own(self, values: Reals) -> Reals:
        return values[self.choice.places[self.names]]

    def adopting(self, common: Reals) -> Reals:
        """The bundle's profile, raised as little as can be to a multiple of `common` over these channels."""
        profile = self.choice.profile.copy()
        profile[self.choice.places[self.names]] = common * (self.own(profile) / common).max()
        return profile

    def cost(self, common: Reals) -> float:
        """How many times more rounding noise reaches the readers than with their own profile."""
        profiles = self.adopting(common), self.choice.profile
        noise, least = (np.linalg.norm(self.own(self.choice.noise(profile))) for profile in profiles)
        return float(noise / least)


def _match_activations(program: Program, members: Sequence[_Member]) -> None:
    by_name = {name: member for member in members for name in member.names}
    for member in members:
        match list(member.choice.places), program.readers[member.names[0]]:
            case [[_]], [Pointwise(reads=[_]) as only] if result := by_name.get(only.output):
                high = result.own(result.choice.extent.high)
                member.choice.extent = extents.reaching(member.choice.extent, only, high)


def _trim(program: Program, family: Sequence[_Member]) -> None:
    expected = {
        name: Extent(member.own(member.choice.extent.low), member.own(member.choice.extent.high))
        for member in family
        for name in member.names
    }
    for member in family:
        match list(member.choice.places), program.readers[member.names[0]]:
            case [[name]], [Pointwise() as only]:
                member.choice.extent = extents.noticed(name, only, expected)


def _share_profiles(members: list[_Member]) -> None:
    while len(members) > 1:
        sharing = _sharing(members)
        common = _common_profile(sharing)
        for member in sharing:
            member.choice.profile = member.adopting(common)
        members = [member for member in members if member not in sharing]


def _sharing(members: list[_Member]) -> list[_Member]:
    """The members that can afford a common profile. One alone always can."""
    common = _common_profile(members)
    worst = max(members, key=lambda member: member.cost(common))
    if len(members) == 1 or worst.cost(common) <= _COMMON_PROFILE_COST:
        return members
    return _sharing([member for member in members if member is not worst])


def _common_profile(members: Sequence[_Member]) -> Reals:
    """The least profile that covers each of theirs, once all are scaled to the same noise."""
    gain = np.linalg.norm([member.own(member.choice.readers.gain) for member in members], axis=0)
    profiles = [member.own(member.choice.profile) for member in members]
    scaled: list[Reals] = [profile / np.linalg.norm(profile * gain) for profile in profiles]
    return functools.reduce(np.maximum, scaled)


def _spanning_zeros(low: Reals | np.float64, high: Reals | np.float64) -> NDArray[np.int32]:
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
