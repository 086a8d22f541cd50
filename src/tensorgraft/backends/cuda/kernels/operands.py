"""The left side of a product, kept in registers. Each function here only renames them."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Tactic
from tensorgraft.backends.cuda.kernels.tiles import from_lines


@triton.jit
def to_operand(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A tile as the left side of the next product, in the same registers. In 8 bits its columns move."""
    if dtype == tl.int8:
        split = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 16, 2, 4, 2))
        tile = tl.reshape(tl.permute(split, (0, 1, 3, 2, 4)), tile.shape)
    return tile


@triton.jit
def before_operand(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Values for consecutive channels, in the order that `to_operand` undoes."""
    if dtype == tl.int8:
        split = tl.reshape(values, (values.shape[0] // 16, 4, 2, 2))
        values = tl.reshape(tl.permute(split, (0, 2, 1, 3)), values.shape)
    return values


@triton.jit
def line_to_operand(line: tl.tensor, tactic: Tactic) -> tl.tensor:
    """One line for each row, as loaded at its `places`. The weights must have been packed `for_lines`."""
    return to_operand(from_lines(line, tactic), line.dtype)


@triton.jit
def side_by_side(tiles: tl.tuple, first: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    """A power of two of tiles as one, whose product needs one wait instead of many."""
    if count == 1:
        tile = tiles[first]
    else:
        left = side_by_side(tiles, first, count // 2)
        pair = tl.join(left, side_by_side(tiles, first + count // 2, count // 2))
        tile = tl.reshape(tl.permute(pair, (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))
    return tile
