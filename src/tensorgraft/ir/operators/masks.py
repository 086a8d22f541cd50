"""What is added to attention scores, as an expression that is no larger than it has to be.

Exporters expand a mask to every query and head. Here it is followed back to where it was small.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.shapes import triangle
from tensorgraft.ir import reference, tables
from tensorgraft.ir.expression import (
    Apply,
    Constant,
    Expression,
    Load,
    compact,
    constant,
    fold,
    loads,
    spelling,
    walk,
)
from tensorgraft.ir.layer import Pointwise
from tensorgraft.ir.operators.matcher import Matcher, is_float
from tensorgraft.ir.operators.movement import reshaped
from tensorgraft.ir.operators.pointwise import FORMULAS, from_sizes
from tensorgraft.ir.operators.program_builder import natural
from tensorgraft.ir.operators.table import Unsupported, constant_array, dims, is_constant, operand
from tensorgraft.shapes.dim import Dims, all_fixed, at_most, is_free, product, upper

Shape = Dims

HUGE = 1e30  # a float32 that swallows any score
HIDING = -1e4  # a score this low has no weight beside a real one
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
        builder = self.matcher.builder
        if (unit := builder.repeated.get(value)) is not None:
            return self._constant(unit, frame)
        if (below := triangle(value)) is not None and dims(value)[-2:] == self.shape[2:]:
            loaded = self._loaded(value, frame)
            builder.triangles[loaded.tensor] = below
            return loaded
        node = self.matcher.peek(value, "Expand", "Reshape", *FORMULAS) if depth else None
        if node and node.op_type == "Expand":
            self.matcher.nodes.append(node)
            return self.read(operand(node, 0), frame, depth - 1)
        if node and node.op_type == "Reshape":
            old, new = dims(operand(node, 0)), dims(value)
            if len(old) > 2 and old[-2:] == new[-2:] and new[:-2] == frame[:-2]:
                self.matcher.nodes.append(node)
                return self.read(operand(node, 0), (*old[:-2], *frame[-2:]), depth - 1)
        elif node and not _rounds(node) and product(dims(value)[-3:-1]) != 1:
            self.matcher.nodes.append(node)
            operands = [from_sizes(x) or self.read(x, frame, depth - 1) for x in node.inputs if x is not None]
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
        shape = tuple(
            size if any(each[axis:][:1] not in ((), (1,)) and len(each) >= -axis for each in shapes) else 1
            for axis, size in enumerate(self.shape, -4)
        )
        if isinstance(mask, Load) or shape[1:3] != (1, 1):
            return mask, causal
        key = spelling(mask)  # every layer of a model has the same one
        if key not in builder.masks:
            builder.masks[key] = builder.scratch(node, shape)
            builder.add(Pointwise(nodes=(), output=builder.masks[key], epilogue=mask))
        return Load(builder.masks[key]), causal

    def _constant(self, array: reference.Array, frame: Shape) -> Constant:
        array = array.reshape((1,) * (len(frame) - array.ndim) + array.shape)
        if math.prod(array.shape[:-2]) == 1:
            return compact(array.reshape(1, 1, *array.shape[-2:]))
        table = tables.reshaped(array, frame, (*self.shape[:2], *frame[-2:]))
        if table is None:
            raise Unsupported("a mask that is shared in an unusual way")
        return compact(table)

    def _loaded(self, value: ir.Value, frame: Shape) -> Load:
        shape = (1,) * (len(frame) - len(dims(value))) + dims(value)
        if frame[:-2] == self.shape[:2]:
            leading = shape[:2]
        elif product(shape[:-2]) == 1:
            leading = 1, 1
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
        queries, keys = self.shape[2:]
        if is_free(queries, keys) and queries != keys:
            return None
        # For a free length, a table holds the mask of the longest.
        squares = (x.value.shape[-2:] for x in walk(mask) if isinstance(x, Constant) and x.value.ndim > 1)
        side = min((rows for rows, columns in squares if rows == columns >= upper(keys)), default=2)
        seen = np.tri(*((side, side) if is_free(keys) else all_fixed(self.shape[2:])), dtype=np.bool_)
        triangles = self.matcher.builder.triangles
        if seen.all():
            return None

        def part(where: reference.Array) -> Expression:
            def visit(node: Expression, operands: list[Expression]) -> Expression:
                if isinstance(node, Load) and node.tensor in triangles:
                    return constant(triangles[node.tensor] == where[0, 0])
                if (
                    isinstance(node, Constant)
                    and node.value.shape[-2:] == seen.shape
                    and at_most(keys, seen.shape[1])
                ):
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
    if len(arrays) == len(operands) and tables.line_up(arrays):
        return compact(np.array(reference.OPERATORS[node.operator](*arrays), ndmin=4))
    match node.operator, operands:
        case "Where", [Constant(condition), yes, no] if not condition.ndim:
            return yes if condition else no
        case "Div", [x, Constant(divisor)] if not divisor.ndim and 1 <= abs(divisor) < HUGE:
            return Apply("Mul", (x, constant(1 / divisor)))  # an exact division is slow, once for each score
        case "Add", [Constant(zero), x] | [x, Constant(zero)] if not zero.any():
            return x
        case "Where", [Apply("Min", (Constant(flag), x) | (x, Constant(flag))), yes, no] if not flag.ndim:
            return Apply("Where", (x, yes, no)) if flag else no  # the Min of truth values is their And
    return Apply(node.operator, tuple(operands))
