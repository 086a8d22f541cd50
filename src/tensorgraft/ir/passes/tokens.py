"""Computes only the tokens that are read: a classifier takes one from all that its last layer gives.

The slice moves back over every layer that treats each token alike, and over attention's queries.
"""

from dataclasses import replace

import numpy as np

from tensorgraft.ir.axes import Strided, Taps
from tensorgraft.ir.expression import Constant, Expression, Leaf, Load, substitute
from tensorgraft.ir.layer import (
    Attention,
    Conv,
    Copy,
    Layer,
    Normalise,
    Pointwise,
    Resample,
    Window,
)
from tensorgraft.ir.passes.rewriting import has_table
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import unused_name
from tensorgraft.shapes.dim import Dim, upper

_MOST_KEPT = 0.25  # of the tokens; otherwise the added slices may cost more than is saved


def with_unread_tokens_dropped(program: Program) -> Program:
    """The program itself if there are none. Otherwise its new layers are yet to be fused."""
    for layer in program.layers:
        match layer:
            case Resample(axes=(None, Taps() | Strided() as taps, None), selects=True, fills=False):
                kept, tokens = (program.tensors[name].shape[1] for name in (layer.output, layer.input))
                few = isinstance(kept, int) and kept <= _MOST_KEPT * upper(tokens)
                behind = _serving_only(program, layer) if few else []
                # A constant's entry can be picked only for a token whose place is fixed.
                movable = isinstance(taps, Taps) or not any(map(has_table, behind))
                if movable and any(isinstance(each, Conv) for each in behind):
                    return _Narrowing(program, taps, kept).of(behind, layer)
    return program


def _serving_only(program: Program, last: Resample) -> list[Layer]:
    """The layers whose other tokens nothing needs, in running order."""
    found: dict[Layer, None] = {last: None}
    shape = program.tensors[last.input].shape[:2]
    for layer in reversed(program.layers):
        readers = program.readers[layer.output]
        private = readers and layer.output not in program.outputs and all(each in found for each in readers)
        whole = any(
            isinstance(each, Attention) and layer.output in (each.key, each.value) for each in readers
        )
        if (
            private
            and not whole
            and program.tensors[layer.output].shape[:-1] == shape
            and _by_token(program, layer)
        ):
            found[layer] = None
    return list(reversed(found))[:-1]


def _by_token(program: Program, layer: Layer) -> bool:
    match layer:
        case Conv():
            same_rows = program.tensors[layer.input].shape[:-1] == program.tensors[layer.output].shape[:-1]
            return layer.window == Window() and same_rows
        case Attention():
            return not layer.causal
    return isinstance(layer, Normalise | Pointwise)


class _Narrowing:
    def __init__(self, program: Program, taps: Taps | Strided, kept: Dim) -> None:
        self._program, self._taps, self._kept = program, taps, kept
        self._tensors = dict(program.tensors)
        self._layers: list[Layer] = []
        self._narrow: dict[tuple[str, int], str] = {}  # by the whole tensor and its axis of tokens

    def of(self, behind: list[Layer], last: Resample) -> Program:
        for layer in self._program.layers:
            if layer is last:
                layer = Copy(
                    nodes=last.nodes,
                    input=last.input,
                    output=last.output,
                    order=(0, 1, 2),
                    epilogue=last.epilogue,
                )
            elif layer in behind:
                layer = self._narrowed(layer)
                self._declare(layer.output, layer.output, 1)
            self._layers.append(layer)
        return replace(self._program, tensors=self._tensors, layers=tuple(self._layers))

    def _narrowed(self, layer: Layer) -> Layer:
        match layer:
            case Conv():
                layer = replace(layer, input=self._sliced(layer.input, 1))
            case Normalise():
                layer = replace(layer, operand=self._expression(layer.operand, 1))
            case Attention():
                mask = None if layer.mask is None else self._expression(layer.mask, 2)
                layer = replace(layer, query=self._sliced(layer.query, 1), mask=mask)
        return replace(layer, epilogue=self._expression(layer.epilogue, 1))

    def _expression(self, expression: Expression, axis: int) -> Expression:
        def narrowed(leaf: Leaf) -> Expression:
            if isinstance(leaf, Constant) and leaf.value.ndim > 1 and leaf.value.shape[axis] > 1:
                assert isinstance(self._taps, Taps)
                return Constant(np.take(leaf.value, self._taps.index[:, 0], axis, mode="wrap"))
            return Load(self._sliced(leaf.tensor, axis)) if isinstance(leaf, Load) else leaf

        return substitute(expression, narrowed)

    def _sliced(self, name: str, axis: int) -> str:
        shape = self._program.tensors[name].shape
        if shape[axis] != 1 and (name, axis) not in self._narrow:
            output = unused_name(f"{name}@tokens", self._tensors)
            axes = tuple(self._taps if each == axis else None for each in range(len(shape)))
            self._layers.append(Resample(nodes=(), input=name, output=output, axes=axes))
            self._declare(output, name, axis)
        return self._narrow.get((name, axis), name)

    def _declare(self, name: str, whole: str, axis: int) -> None:
        tensor = self._program.tensors[whole]
        shape = (*tensor.shape[:axis], self._kept, *tensor.shape[axis + 1 :])
        self._tensors[name], self._narrow[whole, axis] = replace(tensor, shape=shape), name
