"""Turns masks that only show or hide keys into bit masks, with which attention skips hidden blocks.

One kernel evaluates such a mask for all the layers and heads that share it. The values decide what is
skipped, so causal, sliding-window and padding masks are served alike. `kernels/bit_masks.py` has the layout.
"""

from dataclasses import dataclass, fields, replace

import numpy as np

from tensorgraft.backends.cuda.arguments import MASK_BLOCK, MASK_HEADER
from tensorgraft.ir import reference
from tensorgraft.ir.expression import Apply, Constant, Expression, Load, fold, loads, spelling, walk
from tensorgraft.ir.layer import Attention, Layer, Pointwise
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import Tensor, unused_name
from tensorgraft.ir.terms import BOOL, INT32
from tensorgraft.shapes.dim import Dim, Dims, ceil_divide, usual

FEWEST_KEYS = 256  # with fewer, the extra launch costs more than it saves
_MOST_VALUES = 4
# Added to a score, a number below this swallows it. The kernels add a power of two in its place, which they
# can scale without rounding.
_SWALLOWING, _EXACT_FILL = -1e9, -(2.0**100)
_MODERATE = -1e5, -1e4  # these hide a key beside a visible one, and leave the differences between scores


@dataclass(frozen=True, eq=False, kw_only=True)
class BitMask(Layer):
    """Whether `mask` is 0 for each sequence, query and key, as bits."""

    mask: Expression
    shape: Dims  # sequences, queries and keys; the first two are 1 where the mask does not vary
    finite: bool  # whether a query with no visible key attends to all of them, and not to none

    @property
    def reads(self) -> tuple[str, ...]:
        return loads(self.mask)


@dataclass(frozen=True, eq=False, kw_only=True)
class BitMaskedAttention(Attention):
    bits: str
    fill: float  # what is added to a hidden score before it is scaled

    @property
    def reads(self) -> tuple[str, ...]:
        return *super().reads, self.bits


def with_bit_masks(program: Program, packed: frozenset[str]) -> Program:
    """Attention over `packed` keys has no padding to skip, and keeps its mask."""
    tensors, layers, made = dict(program.tensors), list[Layer](), dict[object, str]()
    for layer in program.layers:
        if isinstance(layer, Attention) and layer.mask and layer.key not in packed and layer.scale > 0:
            sequences, keys, _ = tensors[layer.key].shape
            varying = [varies(program, layer.mask, axis) for axis in range(3)]
            fill = None if varying[1] or usual(keys) < FEWEST_KEYS else _fill(program, layer.mask)
            if fill is not None:
                shape = (
                    sequences if varying[0] else 1,
                    tensors[layer.query].shape[1] if varying[2] else 1,
                    keys,
                )
                if (key := (spelling(layer.mask), shape)) not in made:
                    name = made[key] = unused_name("bit mask", tensors)
                    tensors[name] = Tensor((*shape[:2], MASK_HEADER + _words(keys)), INT32, None)
                    layers.append(
                        BitMask(nodes=(), output=name, mask=layer.mask, shape=shape, finite=fill > -np.inf)
                    )
                fill = _EXACT_FILL if -np.inf < fill <= _SWALLOWING else fill / layer.scale
                unmasked = {
                    each.name: getattr(replace(layer, mask=None), each.name) for each in fields(layer)
                }
                layer = BitMaskedAttention(**unmasked, bits=made[key], fill=fill)
        layers.append(layer)
    return replace(program, tensors=tensors, layers=tuple(layers)) if made else program


def varies(program: Program, mask: Expression, axis: int) -> bool:
    """Whether a mask may differ along this axis of the scores."""
    shapes = (
        program.tensors[leaf.tensor].shape if isinstance(leaf, Load) else leaf.value.shape
        for leaf in walk(mask)
        if isinstance(leaf, Load | Constant)
    )
    return any(len(shape) > 1 and shape[axis] != 1 for shape in shapes)


def _words(keys: Dim) -> Dim:
    return ceil_divide(keys, MASK_BLOCK[1]) * (MASK_BLOCK[1] // 32)


def _fill(program: Program, mask: Expression) -> float | None:
    """The one value besides 0 that the mask can take, if that hides a key."""
    values = _values(program, mask)
    if values is None or len(others := values[values != 0]) != 1:
        return None
    fill = float(others[0])
    return fill if fill <= _SWALLOWING or _MODERATE[0] <= fill <= _MODERATE[1] else None


@np.errstate(all="ignore")
def _values(program: Program, expression: Expression) -> reference.Array | None:
    """All the values that an expression can take, if they are known and few."""

    def visit(node: Expression, operands: list[reference.Array | None]) -> reference.Array | None:
        known = [each for each in operands if each is not None]
        found: reference.Array | None = None
        match node:
            case Constant():
                found = node.value
            case Load(name) if program.tensors[name].dtype == BOOL:
                found = np.array([0, 1])
            case Load(name) if isinstance(writer := program.writer.get(name), Pointwise):
                found = _values(program, writer.epilogue)
                found = None if found is None else found.astype(program.tensors[name].dtype)
            case Apply("Less" | "LessOrEqual" | "Equal"):
                found = np.array([0, 1])
            case Apply("Where") if operands[1] is not None and operands[2] is not None:
                found = np.concatenate(known[-2:])
            case Apply() if len(known) == len(operands):
                found = reference.OPERATORS[node.operator](*np.meshgrid(*known))
        found = None if found is None else np.unique(found.astype(np.float32))
        return found if found is not None and len(found) <= _MOST_VALUES else None

    return fold(expression, visit)
