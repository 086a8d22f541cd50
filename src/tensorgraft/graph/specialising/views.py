"""Where the elements of a reshaped, transposed or sliced value lie in the value that it came from."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.shapes import batch_multiple
from tensorgraft.graph.specialising.rebuilding import Rebuilder

# The free batch counts as this prime, which divides no real size.
_BATCH = 2**61 - 1


class Run(NamedTuple):
    size: int
    stride: int


def sizes_of(value: ir.Value) -> list[int] | None:
    """None unless the value has elements, and no free size but one multiple of the batch."""
    sizes = [dim if isinstance(dim, int) else batch_multiple(dim) * _BATCH for dim in value.shape or ()]
    return sizes if sizes and math.prod(sizes) % _BATCH**2 else None


@dataclass(frozen=True)
class View:
    """Each axis counts through some runs of the base's elements, the last run fastest."""

    base: ir.Value
    axes: tuple[tuple[Run, ...], ...]
    offset: int = 0

    @classmethod
    def of(cls, base: ir.Value) -> Self:
        sizes = sizes_of(base)
        assert sizes
        runs = (Run(size, math.prod(sizes[axis + 1 :])) for axis, size in enumerate(sizes))
        return cls(base, tuple((run,) if run.size > 1 else () for run in runs))

    @property
    def runs(self) -> list[Run]:
        return [run for axis in self.axes for run in axis]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(run.size for run in axis) for axis in self.axes]

    def transposed(self, order: Sequence[int]) -> Self:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshaped(self, sizes: Sequence[int]) -> Self | None:
        """None if an axis would end in the middle of a run that it does not divide."""
        pending, axes = _joined(self.runs), []
        for size in sizes:
            axis = []
            while size > 1:
                run = pending.pop(0)
                if run.size % size == 0 and run.size > size:
                    pending.insert(0, Run(run.size // size, run.stride))
                    run = Run(size, run.stride * run.size // size)
                elif size % run.size:
                    return None
                axis.append(run)
                size //= run.size
            axes.append(tuple(axis))
        return replace(self, axes=tuple(axes))

    def sliced(self, axis: int, start: int, size: int) -> Self | None:
        if size == self.sizes[axis]:
            return self
        match _joined(self.axes[axis]):
            case [run] if run.size % _BATCH:
                axes = list(self.axes)
                axes[axis] = (Run(size, run.stride),) if size > 1 else ()
                return replace(self, axes=tuple(axes), offset=self.offset + start * run.stride)
        return None

    def written(self, builder: Rebuilder) -> ir.Value:
        """The view's value, by at most one Slice and one Transpose."""
        stored = by_stride(self.runs)
        value = self._cut(builder, _joined(stored))
        if stored != self.runs:
            single = [Run(1, 0)] if View.of(self.base).sizes[0] == 1 else []  # a batch of one stays first
            before, after = single + stored, single + self.runs
            value = builder.reshape(value, _target(run.size for run in before))
            value = builder.add("Transpose", value, perm=list(map(before.index, after)))
        return builder.reshape(value, _target(self.sizes))

    def _cut(self, builder: Rebuilder, runs: list[Run]) -> ir.Value:
        whole = sizes_of(self.base) or []
        if math.prod(whole) == math.prod(self.sizes):
            return self.base
        runs += [] if runs and runs[-1].stride == 1 else [Run(1, 1)]
        outer = [math.prod(whole), *(run.stride for run in runs)]
        levels = [above // run.stride for above, run in zip(outer, runs, strict=False)]
        cuts = [
            (axis - len(runs), self.offset // run.stride % level, run.size)
            for axis, (run, level) in enumerate(zip(runs, levels, strict=True))
            if run.size < level
        ]
        axes, starts, sizes = np.array(cuts, np.int64).T
        channels_alone = list(axes) == [-1] and levels[-1] == whole[-1]
        value = self.base if channels_alone else builder.reshape(self.base, _target(levels))
        return builder.add("Slice", value, starts, starts + sizes, axes)

    @property
    def is_regular(self) -> bool:
        """Whether one Slice of the reshaped base holds its elements."""
        outer = math.prod(sizes_of(self.base) or [])
        for run in _joined(by_stride(self.runs)):
            level, odd = divmod(outer, run.stride)
            if odd or self.offset // run.stride % level + run.size > level:
                return False
            if run.size < level and not level % _BATCH:
                return False
            outer = run.stride
        return True


def by_stride(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: -run.stride)


def _joined(runs: Iterable[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        if joined and joined[-1].stride == run.size * run.stride:
            joined[-1] = Run(joined[-1].size * run.size, run.stride)
        else:
            joined.append(run)
    return joined


def _target(sizes: Iterable[int]) -> list[int]:
    return [size if size % _BATCH else -1 for size in sizes]
