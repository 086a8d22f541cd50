"""Constant propagation: what tensors and expressions come to at the tokens where the mask has one value."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tensorgraft.ir import reference
from tensorgraft.ir.expression import Apply, Constant, Expression, Load, Result, fold
from tensorgraft.ir.layer import Copy, Pointwise, Resample
from tensorgraft.ir.operators.masks import HIDING
from tensorgraft.ir.packing.batch import PaddedBatch
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import is_real
from tensorgraft.shapes.dim import Dims


@dataclass(frozen=True)
class Value:
    """What is known of a number."""

    exact: float | None = None
    never: float | None = None  # a value that it does not have
    truth: bool = False  # whether it is 0 or 1
    hides: bool = False  # whether it is at most `HIDING`, give or take a bias
    needs: frozenset[str | Result] = frozenset()  # the tensors, and the layer's result, that it depends on

    @classmethod
    def of(cls, number: float) -> "Value":
        return cls(number, truth=number in (0, 1), hides=number <= HIDING)


class Values:
    """The values at padded tokens, or at real ones."""

    def __init__(self, program: Program, batch: PaddedBatch, *, real: bool) -> None:
        self._tensors, self._batch = program.tensors, batch
        self._truths = {name for name, tensor in program.tensors.items() if tensor.dtype == np.bool_}
        number = batch.real if real else batch.padding
        self.known = {batch.mask: Value(never=batch.padding) if number is None else Value.of(number)}
        for layer in program.layers:
            moves = isinstance(layer, Copy) or (
                isinstance(layer, Resample) and layer.selects and not layer.fills
            )
            output = program.tensors[layer.output]
            others = [program.tensors[name] for name in layer.reads if name not in self.known]
            # Activations are left out, as a known tensor is never packed.
            if len(others) == len(layer.reads) or any(map(is_real, others)) or output.encoding:
                continue
            if (moves or isinstance(layer, Pointwise)) and batch.keeps_tokens_apart(layer, program.tensors):
                result = self.known.get(layer.reads[0]) if moves else None
                value = self.over(layer.epilogue, output.shape, result)
                if value.exact is not None:
                    with np.errstate(all="ignore"):
                        stored = reference.encode(np.array(value.exact, np.float32), output)
                    self.known[layer.output] = Value.of(float(stored))
                elif value.never is not None and output.dtype == self._tensors[batch.mask].dtype:
                    self.known[layer.output] = value

    def over(self, expression: Expression, shape: Dims, result: Value | None = None) -> Value:
        """The value of an expression at those tokens of a tensor of this shape."""
        known = {n: x for n, x in self.known.items() if self._batch.lines_up(self._tensors[n].shape, shape)}
        return self._evaluate(expression, known, result)

    def at_keys(self, mask: Expression) -> Value:
        """The value of an attention mask where those tokens are the keys."""
        keys = self._batch.sequences, 1, 1, self._batch.length
        return self._evaluate(mask, {n: x for n, x in self.known.items() if self._tensors[n].shape == keys})

    def _evaluate(self, root: Expression, known: Mapping[str, Value], result: Value | None = None) -> Value:
        def visit(node: Expression, operands: list[Value]) -> Value:
            match node:
                case Apply():
                    return _applied(node, operands)
                case Load(name):
                    return known.get(name) or Value(truth=name in self._truths, needs=frozenset([name]))
                case Constant(value) if type(node) is Constant:
                    truth = bool(np.isin(value, (0, 1)).all()) if value.ndim > 1 else False
                    return Value.of(float(value.item())) if value.size == 1 else Value(truth=truth)
                case Result():
                    return result or Value(needs=frozenset([node]))
            return Value()

        return fold(root, visit)


@np.errstate(all="ignore")
def _applied(node: Apply, operands: list[Value]) -> Value:
    """Activations count as finite, so that a product with 0 is 0."""
    exact, needs = [x.exact for x in operands], frozenset().union(*(x.needs for x in operands))
    if None not in exact:
        number = float(reference.OPERATORS[node.operator](*np.array(exact, np.float32)[:, None])[0])
        return Value() if math.isnan(number) else Value.of(number)
    first, second = operands[0], operands[-1]
    match node.operator:
        case "Where" if first.exact is not None or first.never == 0:
            return operands[2 if first.exact == 0 else 1]
        case "Where":
            both = operands[1:]
            return Value(truth=all(x.truth for x in both), hides=all(x.hides for x in both), needs=needs)
        case "Mul" if 0 in exact:
            return Value.of(0)
        case "Min" | "Max" if first.truth and second.truth:  # And and Or
            decisive = int(node.operator == "Max")
            return Value.of(decisive) if decisive in exact else Value(truth=True, needs=needs)
        case "Equal" if any(x.never is not None and x.never in exact for x in operands):
            return Value.of(0)
        case "Less" | "LessOrEqual" | "Equal":
            return Value(truth=True, needs=needs)
        case "Sub" if first.exact == 1:  # Not
            return Value(truth=second.truth, needs=needs)
        case "Add":
            return Value(hides=first.hides or second.hides, needs=needs)
    return Value(needs=needs)
