"""Merges a Copy with the layer that writes its input."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.shapes import to_shape
from tensorgraft.graph.specialising.views import View, by_stride
from tensorgraft.ir import tables
from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import RESULT, Constant, Expression, Result, compact, loads, substitute, walk
from tensorgraft.ir.layer import Conv, Copy, Layer, Pointwise, Pool, Reduce, Resample
from tensorgraft.ir.passes.rewriting import (
    has_table,
    redirected,
    standing_for,
    with_load_replaced,
    with_result_replaced,
)
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import Tensor
from tensorgraft.shapes.dim import all_fixed, is_free, product, quotient


@dataclass(frozen=True)
class Reshaping:
    tensors: Mapping[str, Tensor]
    writer: Mapping[str, Layer]

    def merged(self, first: Layer, copy: Copy) -> Layer | None:
        """One layer that does the work of both."""
        if isinstance(first, Copy) and self._cancel(first, copy):
            return replace(standing_for(copy, first), input=first.input, order=tuple(range(len(first.order))))
        if isinstance(first, Copy) and (order := self._composed(first, copy)):
            return replace(standing_for(copy, first), input=first.input, order=order)
        if isinstance(first, Resample):
            return self._flattened(first, copy)
        return self._reshaped(first, copy) or self._moved_after(first, copy)

    def _cancel(self, first: Copy, second: Copy) -> bool:
        """Whether the second puts the elements back in the order that the first found them in."""
        if keeps_order(first) or keeps_order(second) or not isinstance(first.epilogue, Result):
            return False
        source, middle = self.tensors[first.input], self.tensors[first.output]
        whole = View.of(ir.Value(shape=to_shape(source.shape)))
        moved = whole.transposed(first.order).reshaped(middle.shape)
        runs = moved.transposed(second.order).runs if moved else None
        return source.dtype == middle.dtype and runs is not None and runs == by_stride(runs)

    def _composed(self, first: Copy, second: Copy) -> tuple[int, ...] | None:
        """One order for both, if the first only joins axes after it has moved them."""
        source, middle = self.tensors[first.input], self.tensors[first.output]
        if keeps_order(first) or keeps_order(second) or not isinstance(first.epilogue, Result):
            return None
        left, runs = list(first.order), list[list[int]]()
        for size in middle.shape:
            run = [] if runs else [left.pop(0)]
            while left and quotient(size, product(source.shape[axis] for axis in run)) not in (None, 1):
                run.append(left.pop(0))
            if product(source.shape[axis] for axis in run) != size:
                return None
            runs.append(run)
        order = (*(axis for each in second.order for axis in runs[each]), *left)
        return order if source.dtype == middle.dtype else None

    def _reshaped(self, first: Layer, copy: Copy) -> Layer | None:
        """`first` writing in the shape that the copy would give."""
        old, new = self.tensors[first.output], self.tensors[copy.output]
        match first:
            case Conv() | Pool():
                fits = first.window.over(old) == first.window.over(new)
            case Reduce():
                fits = old.channels == new.channels
            case _:
                fits = isinstance(first, Copy)
        if not fits or not only_reshapes(copy) or (loads(first.epilogue) and old.shape != new.shape):
            return None
        epilogue = self._carried(first.epilogue, copy)
        return None if epilogue is None else replace(standing_for(first, copy), epilogue=epilogue)

    def _flattened(self, first: Resample, copy: Copy) -> Layer | None:
        """A selection between splitting the channels into heads and joining them, without either step."""
        old, new = self.tensors[first.output].shape, self.tensors[copy.output].shape
        rows = len(new) - 1  # the axes before those of the heads
        if not (only_reshapes(copy) and first.selects and 0 < rows < len(old) - 1 and old[:rows] == new[:-1]):
            return None
        if (
            first.fills
            or any(first.axes[:rows])
            or any(self.tensors[n].shape != old for n in loads(first.epilogue))
        ):
            return None
        sizes, epilogue = self.tensors[first.input].shape[rows:], self._carried(first.epilogue, copy)
        maps = [taps for taps in first.axes[rows:] if isinstance(taps, Taps | None)]
        if epilogue is None or len(maps) < len(sizes) or is_free(*sizes):
            return None
        layer: Layer = replace(standing_for(first, copy), epilogue=epilogue)
        for name in first.reads:
            split = self.writer.get(name)
            if not isinstance(split, Copy) or not only_reshapes(split):
                return None
            source = self.tensors[split.input]
            if (source.shape[:-1], source.dtype) != (new[:-1], self.tensors[name].dtype):
                return None
            layer = redirected(layer, name, split.input)
        picked = (
            np.arange(n) if t is None else t.index[:, 0] for t, n in zip(maps, all_fixed(sizes), strict=True)
        )
        channels = Taps(
            np.ravel_multi_index(np.ix_(*picked), all_fixed(sizes)).astype(np.int32).reshape(-1, 1)
        )
        assert isinstance(layer, Resample)
        return replace(layer, axes=(*first.axes[:rows], channels))

    def _moved_after(self, first: Layer, copy: Copy) -> Layer | None:
        """The copy, with the pointwise work before it done in its epilogue."""
        if not isinstance(first, Pointwise) or len(first.reads) != 1:
            return None
        (source,) = first.reads
        if self.tensors[source].shape != self.tensors[first.output].shape:
            return None
        before = self._carried(with_load_replaced(first.epilogue, source, RESULT), copy)
        if before is None:
            return None
        epilogue = with_result_replaced(copy.epilogue, before)
        return replace(standing_for(copy, first), input=source, epilogue=epilogue)

    def _carried(self, epilogue: Expression, copy: Copy) -> Expression | None:
        """The expression with its constants laid out as the copy's output is, if they can be."""
        old, new = self.tensors[copy.input].shape, self.tensors[copy.output].shape
        carried: dict[Expression, Expression] = {}
        for leaf in walk(epilogue):
            if isinstance(leaf, Constant) and leaf.value.ndim:
                moved = np.array(leaf.value, ndmin=len(old)).transpose(copy.order)
                if (table := tables.reshaped(moved, [old[axis] for axis in copy.order], new)) is None:
                    return None
                carried[leaf] = compact(table)
        return substitute(epilogue, lambda leaf: carried.get(leaf, leaf))


def with_epilogues_before_reshapes(program: Program) -> Program:
    """An activation after a convolution and a reshape goes into the convolution, and the reshape is free.

    The program itself if there are none. Otherwise its layers are yet to be fused again.
    """
    tensors, writer = dict(program.tensors), dict(program.writer)
    for copy in program.layers:
        if not isinstance(copy, Copy) or not keeps_order(copy) or isinstance(copy.epilogue, Result):
            continue
        first, old, new = writer.get(copy.input), tensors[copy.input], tensors[copy.output]
        private = program.readers[copy.input] == [copy] and copy.input not in program.outputs
        by_channel = old.channels == new.channels and not (loads(copy.epilogue) or has_table(copy))
        if isinstance(first, Conv) and private and by_channel and old.dtype == new.dtype:
            epilogue = with_result_replaced(copy.epilogue, first.epilogue)
            writer[copy.input] = replace(standing_for(first, copy), epilogue=epilogue)
            writer[copy.output] = replace(copy, nodes=(), epilogue=RESULT)
            tensors[copy.input] = replace(new, shape=old.shape)
    if writer == program.writer:
        return program
    return replace(program, tensors=tensors, layers=tuple(writer.values()))


def only_reshapes(copy: Copy) -> bool:
    return isinstance(copy.epilogue, Result) and keeps_order(copy)


def keeps_order(copy: Copy) -> bool:
    return list(copy.order) == sorted(copy.order)
