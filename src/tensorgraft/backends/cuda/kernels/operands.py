"""Layout changes that make a tile in registers the A operand of an MMA. None of them moves data."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Tactic
from tensorgraft.backends.cuda.kernels.tiles import from_lines


@triton.jit
def to_operand(tile: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An accumulator tile as the next GEMM's A operand. In INT8 that permutes its columns."""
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
    """A tile loaded at its `places` as an A operand. The weights must have been packed by `for_lines`."""
    return to_operand(from_lines(line, tactic), line.dtype)


@triton.jit
def side_by_side(tiles: tl.tuple, first: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    """Concatenate a power-of-two number of tiles along K, so that their MMAs share one wait."""
    if count == 1:
        tile = tiles[first]
    else:
        left = side_by_side(tiles, first, count // 2)
        pair = tl.join(left, side_by_side(tiles, first + count // 2, count // 2))
        tile = tl.reshape(tl.permute(pair, (0, 2, 1)), (left.shape[0], 2 * left.shape[1]))
    return tile
