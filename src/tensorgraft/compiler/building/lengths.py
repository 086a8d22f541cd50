"""One variant for a range of lengths, such as the number of tokens in a text.

`graph.lengths` shows that the model does the same at each. It is then built at three, and what differs
between those builds becomes a function of the length.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir

from tensorgraft.backends.base import Steps
from tensorgraft.compiler.building.options import Ranges
from tensorgraft.compiler.building.outline import batched_inputs, fixed_inputs
from tensorgraft.graph.lengths import NotUniform, uniform_lengths
from tensorgraft.graph.signature import signature
from tensorgraft.graph.stretching import stretched
from tensorgraft.ir.family import Family
from tensorgraft.runtime.inputs import UNNAMED, Shapes
from tensorgraft.runtime.variant import LENGTH, HostModel, Spec

Stretched = Sequence[Family | HostModel]

_USUAL, _LONGEST = 128, 512  # where nothing is declared. An example is often a few words.
_MOST_LENGTHS = 1 << 15  # a plan has a row of sizes for each
_SHORTEST_PROBE = 8  # below it, a length is too easily taken for another size, and a table for a constant


@dataclass(frozen=True)
class Reach:
    """The lengths to build for, and where the inputs have the length."""

    inputs: tuple[Spec, ...]  # with BATCH and LENGTH
    lengths: range
    given: int  # the length of the call or the example
    usual: int
    complete: bool  # whether the model's names say that no input may be longer than another

    @classmethod
    def of(cls, model: ir.Model, shapes: Shapes, ranges: Ranges) -> "Reach | None":
        """None unless one size varies besides the batch. Equal sizes of different inputs count as one."""
        specs = signature(model)[0]
        if any(spec.shape is None for spec in specs):
            return None
        batched = batched_inputs(specs, shapes)
        free = {
            (spec.name, axis): dim
            for spec in specs
            for axis, dim in enumerate(spec.shape or ())
            if isinstance(dim, str) and (axis or spec.name not in batched)
        }
        bounds = {
            (name, axis): (ranges[name][0][axis], ranges[name][1][axis])
            for name, axis in free
            if name in ranges
        }
        if declared := len(bounds) == len(free) and all(
            low <= shapes[name][axis] <= high for (name, axis), (low, high) in bounds.items()
        ):
            free = {place: dim for place, dim in free.items() if len(set(bounds[place])) > 1}
        sizes, names = {shapes[name][axis] for name, axis in free}, set(free.values())
        named_alike = len(free) == 1 or (len(names) == 1 and UNNAMED not in names)
        once_each = len({name for name, _ in free}) == len(free)
        # An image's height and width often have one name, and are no more equal for that.
        if len(sizes) != 1 or not (once_each or (named_alike and len({name for name, _ in free}) > 1)):
            return None
        (given,) = sizes
        if declared:
            lows, highs = zip(*(bounds[place] for place in free), strict=True)
            lengths, usual = range(min(lows), max(highs) + 1), given
        else:
            lengths, usual = range(1, max(_LONGEST, 1 << (given - 1).bit_length()) + 1), max(given, _USUAL)

        def stretch(spec: Spec) -> Spec:
            dims = enumerate(spec.shape or ())
            return replace(spec, shape=tuple(LENGTH if (spec.name, axis) in free else d for axis, d in dims))

        inputs = tuple(map(stretch, fixed_inputs(specs, shapes)))
        return cls(inputs, lengths, given, usual, named_alike) if given else None

    def shapes(self, length: int) -> Shapes:
        return {
            spec.name: tuple(
                length if d == LENGTH else d if isinstance(d, int) else 1 for d in spec.shape or ()
            )
            for spec in self.inputs
        }

    def uniform(self, model: ir.Model) -> "Reach":
        """Only the lengths at which the model does what it does at the given one."""
        if len(self.lengths) > _MOST_LENGTHS:
            raise NotUniform(f"there are more than {_MOST_LENGTHS:,} of them")
        shapes = {spec.name: spec.shape or () for spec in self.inputs}
        lengths = uniform_lengths(model, shapes, self.lengths, self.given)
        if len(lengths) < 3:
            raise NotUniform("there are too few of them")
        return replace(self, lengths=lengths)

    def steps(self, steps_at: Callable[[int], Steps]) -> tuple["Reach", Stretched]:
        """Steps for every length, and the lengths for which they hold."""
        shortest, longest, steps_at = self.lengths[0], self.lengths[-1], functools.cache(steps_at)
        # The given length is built already. But a short one may simplify more, such as by a mask of zeros.
        if _SHORTEST_PROBE <= self.given < longest - 1:
            with suppress(NotUniform):
                return self._steps(steps_at, (longest, longest - 1, self.given))
        return self._steps(steps_at, (longest, longest - 1, min((shortest + longest) // 2 | 1, longest - 2)))

    def _steps(self, steps_at: Callable[[int], Steps], probes: Sequence[int]) -> tuple["Reach", Stretched]:
        built = list(map(steps_at, probes))
        if len({tuple(map(type, steps)) for steps in built}) > 1:
            raise NotUniform("what is left to the host depends on the length")
        steps: Stretched = [
            stretched(alike, probes)
            if isinstance(alike[0], HostModel)
            else Family(alike, probes, self.lengths)
            for alike in zip(*built, strict=True)
        ]
        ranges = [self.lengths, *(step.lengths for step in steps if isinstance(step, Family))]
        lengths = range(max(each.start for each in ranges), min(each.stop for each in ranges))
        return replace(self, lengths=lengths, usual=min(self.usual, probes[0])), steps
