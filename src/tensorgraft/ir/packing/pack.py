"""Chooses the tensors to pack.

Packing is a layout, and changes no shape and no layer's meaning: a packed tensor has room for the whole
padded batch, and holds the tokens that are kept in its first rows. An expression may load tensors of either
layout, and finds zeros at the padding of a packed one. Any other input has the layout of the layer's output,
except where a layer reads the first token or has a few queries attend to packed keys.
"""

from dataclasses import dataclass, replace

from tensorgraft.ir.expression import Apply, Expression, Load, apply, fold, loads
from tensorgraft.ir.layer import Attention, Concat, Copy, Layer, Normalise, Pointwise, Reduce, Resample
from tensorgraft.ir.packing.batch import PaddedBatch
from tensorgraft.ir.packing.liveness import Liveness, liveness, operands
from tensorgraft.ir.packing.masks import Padding, find_padding
from tensorgraft.ir.passes.rewriting import redirected, standing_for, with_load_replaced
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, unused_name
from tensorgraft.ir.verify import verified
from tensorgraft.shapes.dim import Dims


@dataclass(frozen=True)
class Packing:
    batch: PaddedBatch
    tensors: frozenset[str]  # those that are packed
    keeps_first: bool  # whether the first token of each sequence is needed even if it is padding


def with_tokens_packed(program: Program) -> tuple[Program, Packing] | None:
    """A program that computes the same, and its layout. None if outputs depend on all its attention."""
    if (padding := find_padding(program)) is None:
        return None
    live = liveness(program, padding)
    if not any(isinstance(live.program.writer[name], Attention) for name in live.dead):
        return None
    packer = _Packer(live, padding)
    for layer in live.program.layers:
        packer.add(layer)
    packed = replace(program, tensors=packer.tensors, layers=tuple(packer.layers.values()))
    packing = Packing(padding.batch, frozenset(packer.packed), bool(live.first_readers))
    return verified(packed, "packing tokens"), packing


class _Packer:
    def __init__(self, live: Liveness, padding: Padding) -> None:
        self._live, self._padding = live, padding
        self.tensors = dict(live.program.tensors)
        self.layers: dict[str, Layer] = {}
        self.packed: set[str] = set()
        self._copies: dict[str, str] = {}

    def add(self, layer: Layer) -> None:
        inputs = operands(layer)
        moves_padding = isinstance(layer, Copy | Resample | Concat) and self.packed.isdisjoint(inputs)
        if layer.output in self._live.dead and not moves_padding:
            self.packed.add(layer.output)
            layer = self._reading(layer, inputs, packed=True)
        else:
            if isinstance(layer, Attention) and layer.output in self._live.first_readers:
                layer = self._reading(layer, (layer.key, layer.value), packed=True)
            elif isinstance(layer, Copy):
                layer = self._reading(layer, inputs, packed=False)
            layer = self._with_operand_merged(self._guarded(layer))
        self.layers[layer.output] = layer

    def _reading(self, layer: Layer, inputs: tuple[str, ...], *, packed: bool) -> Layer:
        """The layer, reading a copy of each of these inputs that has the other layout."""
        for name in (name for name in inputs if (name in self.packed) != packed):
            if name not in self._copies:
                copy = self._copies[name] = unused_name(
                    f"{name}@{'packed' if packed else 'padded'}", self.tensors
                )
                self.tensors[copy] = self.tensors[name]
                self.layers[copy] = Pointwise(nodes=(), output=copy, epilogue=Load(name))
                self.packed.update([copy] * packed)
            layer = redirected(layer, name, self._copies[name])
        return layer

    def _guarded(self, layer: Layer) -> Layer:
        """The layer, with a product by the mask that is 0 even where zeros have made the other factor NaN."""
        if self.packed.isdisjoint(name for formula in layer.formulas for name in loads(formula)):
            return layer
        shape = self.tensors[layer.output].shape
        if isinstance(layer, Reduce | Normalise):
            layer = replace(layer, operand=self._selecting(layer.operand, getattr(layer, "shape", shape)))
        return replace(layer, epilogue=self._selecting(layer.epilogue, shape))

    def _selecting(self, expression: Expression, shape: Dims) -> Expression:
        def visit(node: Expression, factors: list[Expression]) -> Expression:
            if not isinstance(node, Apply):
                return node
            result = Apply(node.operator, tuple(factors))
            for factor in factors if node.operator == "Mul" else ():
                if self._padding.padded.over(factor, shape).exact == 0:
                    return apply("Where", factor, result, 0)
            return result

        return fold(expression, visit)

    def _with_operand_merged(self, layer: Layer) -> Layer:
        """Pooling reads packed tokens itself, so that they are never written out with their padding."""
        if not isinstance(layer, Reduce):
            return layer
        program = self._live.program
        for name in loads(layer.operand):
            first, tensor = self.layers.get(name), self.tensors[name]
            private = len(program.readers[name]) == 1 and name not in (
                *program.outputs,
                *loads(layer.epilogue),
            )
            whole = (tensor.shape, tensor.dtype) == (layer.shape, FLOAT32) and name not in self.packed
            if isinstance(first, Pointwise) and private and whole and not self.packed.isdisjoint(first.reads):
                del self.layers[name], self.tensors[name]
                operand = with_load_replaced(layer.operand, name, first.epilogue)
                layer = replace(standing_for(layer, first), operand=operand)
        return layer
