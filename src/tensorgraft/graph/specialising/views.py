"""Where the elements of a reshaped, transposed or sliced value lie in the value that it came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import onnx_ir as ir

from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.shapes.dim import BATCH, Dim, at_most, product, quotient, symbols_of, upper


class Run(NamedTuple):
    size: Dim
    stride: Dim


def sizes_of(value: ir.Value) -> list[Dim] | None:
    """None unless the value has elements and a known shape."""
    shape = known_shape(value)
    return list(shape) if shape and 0 not in shape else None


@dataclass(frozen=True)
class View:
    """Each axis counts through some runs of the base's elements, the last run fastest."""

    base: ir.Value
    axes: tuple[tuple[Run, ...], ...]
    offset: Dim = 0

    @classmethod
    def of(cls, base: ir.Value) -> Self:
        sizes = sizes_of(base)
        assert sizes
        runs = (Run(size, product(sizes[axis + 1 :])) for axis, size in enumerate(sizes))
        return cls(base, tuple((run,) if run.size != 1 else () for run in runs))

    @property
    def runs(self) -> list[Run]:
        return [run for axis in self.axes for run in axis]

    @property
    def sizes(self) -> list[Dim]:
        return [product(run.size for run in axis) for axis in self.axes]

    def transposed(self, order: Sequence[int]) -> Self:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshaped(self, sizes: Sequence[Dim]) -> Self | None:
        """None if an axis would end in the middle of a run that it does not divide."""
        pending, axes = _joined(self.runs), []
        for size in sizes:
            axis = []
            while size != 1:
                if not pending:
                    return None
                run = pending.pop(0)
                if (left := quotient(run.size, size)) is not None and left != 1:
                    pending.insert(0, Run(left, run.stride))
                    run = Run(size, run.stride * left)
                elif quotient(size, run.size) is None:
                    return None
                axis.append(run)
                size //= run.size
            axes.append(tuple(axis))
        return replace(self, axes=tuple(axes))

    def sliced(self, axis: int, start: Dim, size: Dim) -> Self | None:
        if size == self.sizes[axis]:
            return self
        match _joined(self.axes[axis]):
            case [run] if not has_batch(run.size):
                axes = list(self.axes)
                axes[axis] = (Run(size, run.stride),) if size != 1 else ()
                return replace(self, axes=tuple(axes), offset=self.offset + start * run.stride)
        return None

    def written(self, builder: Rebuilder) -> ir.Value:
        """The view's value, by at most one Slice and one Transpose."""
        stored = by_stride(self.runs)
        value = self._cut(builder, _joined(stored))
        if stored != self.runs:
            single = [Run(1, 0)] if View.of(self.base).sizes[0] == 1 else []  # a batch of one stays first
            before, after = single + stored, single + self.runs
            value = builder.reshape(value, [run.size for run in before])
            value = builder.add("Transpose", value, perm=list(map(before.index, after)))
        return builder.reshape(value, self.sizes)

    def _cut(self, builder: Rebuilder, runs: list[Run]) -> ir.Value:
        whole = sizes_of(self.base) or []
        if product(whole) == product(self.sizes):
            return self.base
        runs += [] if runs and runs[-1].stride == 1 else [Run(1, 1)]
        outer = [product(whole), *(run.stride for run in runs)]
        levels = [above // run.stride for above, run in zip(outer, runs, strict=False)]
        cuts = [
            (axis - len(runs), self.offset // run.stride % level, run.size)
            for axis, (run, level) in enumerate(zip(runs, levels, strict=True))
            if run.size != level
        ]
        axes, starts, sizes = zip(*cuts, strict=True)
        channels_alone = list(axes) == [-1] and levels[-1] == whole[-1]
        value = self.base if channels_alone else builder.reshape(self.base, levels)
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        return builder.add("Slice", value, *map(builder.sizes, (starts, ends, axes)))

    @property
    def is_regular(self) -> bool:
        """Whether one Slice of the reshaped base holds its elements."""
        outer = product(sizes_of(self.base) or [])
        for run in _joined(by_stride(self.runs)):
            level = quotient(outer, run.stride)
            if level is None or not at_most(self.offset // run.stride % level + run.size, level):
                return False
            if run.size != level and has_batch(level):
                return False
            outer = run.stride
        return True


def by_stride(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: -upper(run.stride))


def _joined(runs: Iterable[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        if joined and joined[-1].stride == run.size * run.stride:
            joined[-1] = Run(joined[-1].size * run.size, run.stride)
        else:
            joined.append(run)
    return joined


def has_batch(size: Dim) -> bool:
    return any(symbol.name == BATCH for symbol in symbols_of(size))
