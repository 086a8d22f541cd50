"""What is added to attention scores, as an expression that is no larger than it has to be.

Exporters expand a mask to every query and head. Here it is followed back to where it was small.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorgraft.ir import reference
from tensorgraft.ir.expression import (
    Apply,
    Constant,
    Expression,
    Load,
    compact,
    constant,
    fold,
    loads,
    walk,
)
from tensorgraft.ir.layer import Pointwise
from tensorgraft.ir.operators.matcher import Matcher, is_float
from tensorgraft.ir.operators.movement import reshaped
from tensorgraft.ir.operators.pointwise import FORMULAS
from tensorgraft.ir.operators.program_builder import natural
from tensorgraft.ir.operators.table import Unsupported, constant_array, dims, is_constant, operand

Shape = tuple[int, ...]

HUGE = 1e30  # a float32 that swallows any score
_MOST_PIECES = 16


@dataclass(frozen=True)
class Masks:
    """Reads values as operands of scores of shape (sequences, heads, queries, keys)."""

    matcher: Matcher
    shape: Shape

    def read(self, value: ir.Value, frame: Shape, depth: int = _MOST_PIECES) -> Expression:
        """A value that broadcasts to `frame`: the scores, with their leading axes grouped in some way."""
        if is_constant(value):
            return self._constant(constant_array(value, "a mask"), frame)
        source = self.matcher.builder.reshaped_from.get(value)
        if source and (unit := self.matcher.builder.repeated.get(source)) is not None:
            return self._constant(np.broadcast_to(unit, dims(source)).reshape(dims(value)), frame)
        node = self.matcher.peek(value, "Expand", "Reshape", *FORMULAS) if depth else None
        if node and node.op_type == "Expand":
            self.matcher.nodes.append(node)
            return self.read(operand(node, 0), frame, depth - 1)
        if node and node.op_type == "Reshape":
            old, new = dims(operand(node, 0)), dims(value)
            if len(old) > 2 and old[-2:] == new[-2:] and new[:-2] == frame[:-2]:
                self.matcher.nodes.append(node)
                return self.read(operand(node, 0), (*old[:-2], *frame[-2:]), depth - 1)
        elif node and not _rounds(node) and math.prod(dims(value)[-3:-1]) > 1:
            self.matcher.nodes.append(node)
            operands = [self.read(x, frame, depth - 1) for x in node.inputs if x is not None]
            return FORMULAS[node.op_type](node, *operands)
        return self._loaded(value, frame)

    def settled(self, node: ir.Node, mask: Expression | None, causal: bool) -> tuple[Expression | None, bool]:
        """The mask with its constants folded, and whether the attention is causal."""
        if mask is None:
            return None, causal
        mask = fold(mask, _folded)
        if (rest := self._below_diagonal(mask)) is not None:
            mask, causal = fold(rest, _folded), True
        if isinstance(mask, Constant):
            return (mask if mask.value.any() else None), causal
        builder = self.matcher.builder
        shapes = [builder.shape(name) for name in loads(mask)]
        shapes += [leaf.value.shape for leaf in walk(mask) if isinstance(leaf, Constant)]
        shape = np.broadcast_shapes(*shapes)
        if isinstance(mask, Load) or shape[1:3] != (1, 1):
            return mask, causal
        key = fold(mask, _spelling)  # every layer of a model has the same one
        if key not in builder.masks:
            builder.masks[key] = builder.scratch(node, shape)
            builder.add(Pointwise(nodes=(), output=builder.masks[key], epilogue=mask))
        return Load(builder.masks[key]), causal

    def _constant(self, array: reference.Array, frame: Shape) -> Constant:
        array = array.reshape((1,) * (len(frame) - array.ndim) + array.shape)
        if math.prod(array.shape[:-2]) == 1:
            return compact(array.reshape(1, 1, *array.shape[-2:]))
        array = np.broadcast_to(array, (*frame[:-2], *array.shape[-2:]))
        return compact(array.reshape(*self.shape[:2], *array.shape[-2:]))

    def _loaded(self, value: ir.Value, frame: Shape) -> Load:
        shape = (1,) * (len(frame) - len(dims(value))) + dims(value)
        if frame[:-2] == self.shape[:2]:
            leading = shape[:2]
        elif shape[:-2] == frame[:-2]:
            leading = self.shape[:2]
        else:
            raise Unsupported("a mask that is shared in an unusual way")
        builder = self.matcher.builder
        key = builder.reshaped_from.get(value, value), leading + shape[-2:]  # each layer may reshape it anew
        if key not in builder.masks:
            builder.masks[key] = builder.read(
                reshaped(builder, self.matcher.nodes[0], value, key[1]), natural(4)
            )
        return Load(builder.masks[key])

    def _below_diagonal(self, mask: Expression) -> Expression | None:
        """If the mask hides each query's later keys whatever it loads, a simpler one for the other keys."""
        seen = np.tri(*self.shape[2:], dtype=np.bool_)
        if seen.all():
            return None

        def part(where: reference.Array) -> Expression:
            def visit(node: Expression, operands: list[Expression]) -> Expression:
                if isinstance(node, Constant) and node.value.shape[-2:] == seen.shape:
                    values = node.value[..., where]
                    return constant(values.flat[0]) if (values == values.flat[0]).all() else node
                return _folded(node, operands)

            return fold(mask, visit)

        above, below = part(~seen), part(seen)
        if not isinstance(above, Constant):
            return None
        # A finite number is as good as -inf only if no row can be left with nothing but such numbers.
        alone = isinstance(below, Constant) and not below.value.any()
        return below if (above.value <= (-1e4 if alone else -np.inf)).all() else None


def _rounds(node: ir.Node) -> bool:
    """Whether it casts to a narrower float, which can make a huge number infinite."""
    source, output = operand(node, 0), node.outputs[0]
    narrower = source.dtype and output.dtype and output.dtype.itemsize < source.dtype.itemsize
    return node.op_type == "Cast" and is_float(source) and is_float(output) and bool(narrower)


@np.errstate(all="ignore")
def _folded(node: Expression, operands: list[Expression]) -> Expression:
    if not isinstance(node, Apply):
        return node
    arrays = [x.value for x in operands if isinstance(x, Constant)]
    if len(arrays) == len(operands):
        return compact(np.array(reference.OPERATORS[node.operator](*arrays), ndmin=4))
    match node.operator, operands:
        case "Where", [Constant(condition), yes, no] if not condition.ndim:
            return yes if condition else no
        case "Add", [Constant(zero), x] | [x, Constant(zero)] if not zero.any():
            return x
        case "Where", [Apply("Min", (Constant(flag), x) | (x, Constant(flag))), yes, no] if not flag.ndim:
            return Apply("Where", (x, yes, no)) if flag else no  # the Min of truth values is their And
    return Apply(node.operator, tuple(operands))


def _spelling(node: Expression, operands: list[object]) -> object:
    if isinstance(node, Apply):
        return node.operator, *operands
    return (node.value.shape, node.value.tobytes()) if isinstance(node, Constant) else loads(node)
