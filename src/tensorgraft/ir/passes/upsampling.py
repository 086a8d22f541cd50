"""Moves work from after an upsampling to before it, where there are fewer pixels."""

import math
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.axes import AxisMap, Strided
from tensorgraft.ir.expression import RESULT, Expression, Load, Result, apply, loads
from tensorgraft.ir.layer import Concat, Conv, Copy, Layer, Resample, Window
from tensorgraft.ir.passes.reshaping import keeps_order, only_reshapes
from tensorgraft.ir.passes.rewriting import multiplied, standing_for, with_result_replaced
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program
from tensorgraft.ir.reference import tabulated
from tensorgraft.ir.tensor import FLOAT32, Tensor, unused_name
from tensorgraft.shapes.dim import Dim, Expr, per_sample, quotient, usual

_LEAST_GROWTH = 4  # of the number of pixels
_LEAST_NARROWING = 2  # upsampled channels for each output channel, beyond which more launches pay


def with_upsampling_last(program: Program) -> Program:
    """The program itself if no convolution gains. Otherwise its layers are yet to be fused again."""
    rewriter = _Rewriter(program)
    for layer in program.layers:
        if isinstance(layer, Conv) and layer.groups == 1:
            (rewriter.multiply_first if layer.is_product else rewriter.transpose_convolution)(layer)
    return rewriter.result()


def with_transpositions_first(program: Program) -> Program:
    """Logits that are upsampled and then put channels-first are transposed while they are small."""
    rewriter = _Rewriter(program)
    for layer in program.layers:
        if isinstance(layer, Copy) and layer.output in program.outputs and not keeps_order(layer):
            rewriter.transpose_first(layer)
    return rewriter.result()


class _Rewriter:
    def __init__(self, program: Program) -> None:
        self._program, self._tensors, self._writer = program, dict(program.tensors), dict(program.writer)

    def result(self) -> Program:
        program = self._program
        if self._writer == program.writer:
            return program
        layers = schedule(self._writer, program.outputs)
        tensors = {name: self._tensors[name] for name in (*program.inputs, *(x.output for x in layers))}
        return replace(program, tensors=tensors, layers=layers)

    def transpose_convolution(self, conv: Conv) -> None:
        """After nearest-neighbour upsampling, taps that read copies of one pixel are added up beforehand.

        That leaves a transposed convolution. For a factor of 2 and a 3x3 window it has 4/9 of the work.
        """
        up, window = self._upsampling(conv.input, conv), conv.window
        if up is None or window.transposed or window.dilated or max(window.stride) > 1:
            return
        small, large = (self._tensors[name] for name in (up.input, up.output))
        factors = [_repeats(*each) for each in zip(up.axes, small.shape, large.shape, strict=True)][1:-1]
        if not all(factors) or len(factors) > window.rank or up.axes[0] or small.dtype != large.dtype:
            return
        spread = (1,) * (window.rank - len(factors)) + tuple(factors)
        size, before, after = (
            tuple(n + factor - 1 for n, factor in zip(each, spread, strict=True))
            for each in (window.size, window.before, window.after)
        )
        if math.prod(-(-n // factor) for n, factor in zip(size, spread, strict=True)) >= window.taps:
            return
        weight = _summed_taps(window.unfolded(conv.weight), spread)
        if np.isfinite(weight).all():
            self._writer[conv.output] = replace(
                standing_for(conv, up),
                input=up.input,
                weight=weight.reshape(len(weight), -1, *weight.shape[-2:]),
                window=Window.of(size, before=before, after=after, spread=spread),
            )

    def multiply_first(self, conv: Conv) -> None:
        """A 1x1 convolution of joined feature maps multiplies each at its own size, and upsamples after."""
        concat = self._private(conv.input, conv)
        if not isinstance(concat, Concat) or concat.axis != len(self._tensors[conv.input].shape) - 1:
            return
        output, widths = self._tensors[conv.output], [self._tensors[x].features for x in concat.inputs]
        ups = [self._upsampling(name, concat) for name in concat.inputs]
        upsampled = sum(width for up, width in zip(ups, widths, strict=True) if up)
        alike = output.shape[:-1] == self._tensors[conv.input].shape[:-1] and not loads(conv.epilogue)
        if not alike or ups.count(None) != 1 or upsampled <= _LEAST_NARROWING * output.features:
            return
        total: Expression = RESULT
        for name, up, width, end in zip(concat.inputs, ups, widths, accumulate(widths), strict=True):
            part = replace(conv, input=name, weight=conv.weight[..., end - width : end], epilogue=RESULT)
            if up is None:
                last = self._after_product(part, concat)
                continue
            shape = *self._tensors[up.input].shape[:-1], output.channels
            part = replace(part, input=up.input, bias=np.zeros_like(conv.bias))
            small = self._add(self._after_product(part, up), Tensor(shape, output.dtype, None))
            large = self._add(replace(up, input=small, epilogue=total), replace(output, origin=None))
            total = apply("Add", RESULT, Load(large))
        self._writer[conv.output] = replace(
            standing_for(last, concat), epilogue=with_result_replaced(conv.epilogue, total)
        )

    def transpose_first(self, copy: Copy) -> None:
        up = self._upsampling(copy.input, copy)
        if up is None or up.selects:
            return
        small, large = (
            tuple(self._tensors[x].shape[axis] for axis in copy.order) for x in (up.input, up.output)
        )
        if large == self._tensors[copy.output].shape:
            first = replace(copy, input=up.input, epilogue=RESULT)
            name, (*outer, last) = (
                self._add(first, Tensor(small, FLOAT32, None)),
                (up.axes[x] for x in copy.order),
            )
            if last and any(outer):  # the last axis needs gathers, so it goes while the others are short
                widened = replace(up, input=name, axes=(*[None] * len(outer), last))
                name, last = self._add(widened, Tensor((*small[:-1], large[-1]), FLOAT32, None)), None
            self._writer[copy.output] = replace(
                standing_for(up, copy),
                input=name,
                output=copy.output,
                axes=(*outer, last),
                epilogue=copy.epilogue,
            )

    def _private(self, name: str, reader: Layer) -> Layer | None:
        """The writer of a tensor that only this layer needs, and not in its epilogue."""
        alone = [x.output for x in self._program.readers[name]] == [reader.output]
        needed = name in (*self._program.outputs, *loads(reader.epilogue))
        return self._writer.get(name) if alone and not needed else None

    def _upsampling(self, name: str, reader: Layer) -> Resample | None:
        up = self._private(name, reader)
        if not isinstance(up, Resample) or up.axes[-1] or up.fills or not isinstance(up.epilogue, Result):
            return None
        small, large = (per_sample(self._tensors[each].rows) for each in (up.input, name))
        return up if large >= small * (2 if up.selects else _LEAST_GROWTH) else None

    def _after_product(self, second: Conv, reader: Layer) -> Conv:
        """One product for this one and the one before it, if that is less work."""
        first = self._private(second.input, reader)
        if reshape := first if isinstance(first, Copy) and only_reshapes(first) else None:
            same = self._tensors[reshape.input].channels == self._tensors[reshape.output].channels
            first = self._private(reshape.input, reshape) if same else None
        if not isinstance(first, Conv) or not first.is_product or not isinstance(first.epilogue, Result):
            return second
        both, source = multiplied(first, second), self._tensors[first.input]
        fits = source.dtype == self._tensors[second.input].dtype
        if both is None or not fits or both.weight.size >= first.weight.size + second.weight.size:
            return second
        shape = *self._tensors[second.input].shape[:-1], source.channels
        order = tuple(range(len(source.shape)))
        copy = Copy(
            nodes=reshape.nodes if reshape else (), input=first.input, output=first.input, order=order
        )
        return replace(standing_for(both, first), input=self._add(copy, replace(source, shape=shape)))

    def _add(self, layer: Layer, tensor: Tensor) -> str:
        name = unused_name(f"{layer.output}@early", self._tensors)
        self._tensors[name], self._writer[name] = tensor, replace(layer, output=name)
        return name


def _repeats(axis: AxisMap | None, old: Dim, new: Dim) -> int:
    """How often each element is repeated along an axis, or 0 if the map does something else."""
    if axis is None:
        return 1
    factor = quotient(new, old)
    if not isinstance(factor, int) or axis.weight is not None or isinstance(axis, Strided):
        return 0
    # Of the formulas for a free size, only a resize's repeats each of several elements.
    if isinstance(old, Expr) and usual(old) < 3:
        return 0
    sizes = old.scope.usual if isinstance(old, Expr) else {}
    index = tabulated(axis, usual(new), sizes).index[:, 0]
    return factor if np.array_equal(index, np.arange(len(index)) // factor) else 0


@np.errstate(over="ignore")
def _summed_taps(weight: NDArray[Any], factors: tuple[int, ...]) -> NDArray[Any]:
    """The window convolved with a box of ones."""
    total = weight.astype(np.float32)
    for axis, factor in enumerate(factors, 1):
        shifts = (
            [(n, factor - 1 - n) if a == axis else (0, 0) for a in range(total.ndim)] for n in range(factor)
        )
        total = np.sum([np.pad(total, shift) for shift in shifts], axis=0)
    return total.astype(weight.dtype)
