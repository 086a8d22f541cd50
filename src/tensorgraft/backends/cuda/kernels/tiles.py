"""Moving tiles of results to memory, through the epilogue.

A tensor core leaves each thread with pairs of adjacent columns, and storing those takes a trip through
shared memory. A *dealt* tile avoids the trip: its columns compute channels in such an order that each
thread ends with 16 adjacent bytes. Four threads make a *line*. The reshapes between tiles and lines only
rename registers.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tensorgraft.backends.cuda.arguments import Output, Tactic
from tensorgraft.backends.cuda.kernels.numbers import narrow, widen


@triton.jit
def await_inputs(overlap: tl.constexpr) -> None:
    """Let the next kernel start, and wait for the last one's end. No tensor may be touched before this."""
    if overlap:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def tile_channels(out: Output, width: tl.constexpr, dealt: tl.constexpr) -> tl.tensor:
    """The channel that each column of a tile computes, counted from the tile's first."""
    column = tl.arange(0, width)
    if dealt:
        run: tl.constexpr = 128 // out.pointer.dtype.element_ty.primitive_bitwidth
        line_start = column // (4 * run) * (4 * run)
        column = line_start + column // 2 % 4 * run + column // 8 % (run // 2) * 2 + column % 2
    return column


@triton.jit
def places(out: Output, width: tl.constexpr, tactic: Tactic) -> tuple[tl.tensor, tl.tensor]:
    """The row and the channel within its tile of each element that is loaded or stored."""
    if tactic.dealt:
        length: tl.constexpr = 512 // out.pointer.dtype.element_ty.primitive_bitwidth
        lines: tl.constexpr = width // length
        line = tl.arange(0, tactic.rows * lines)
        half = line // (8 * tactic.warps * lines)
        row = half // 2 * (16 * tactic.warps) + line // 8 % tactic.warps * 16 + half % 2 * 8 + line % 8
        channel = (line // (8 * tactic.warps) % lines * length)[:, None] + tl.arange(0, length)[None, :]
    else:
        row = tl.arange(0, tactic.rows)
        channel = tl.arange(0, width)[None, :]
    return row[:, None], channel


@triton.jit
def to_lines(tile: tl.tensor, tactic: Tactic) -> tl.tensor:
    length: tl.constexpr = 512 // tile.dtype.primitive_bitwidth
    bands: tl.constexpr = tactic.rows // (16 * tactic.warps)
    lines: tl.constexpr = tile.shape[1] // length
    tile = tl.reshape(tile, (bands, tactic.warps, 2, 8, lines, length // 8, 4, 2))
    return tl.reshape(tl.permute(tile, (0, 2, 4, 1, 3, 6, 5, 7)), (tactic.rows * lines, length))


@triton.jit
def from_lines(tile: tl.tensor, tactic: Tactic) -> tl.tensor:
    length: tl.constexpr = tile.shape[1]
    bands: tl.constexpr = tactic.rows // (16 * tactic.warps)
    lines: tl.constexpr = tile.shape[0] // tactic.rows
    tile = tl.reshape(tile, (bands, 2, lines, tactic.warps, 8, 4, length // 8, 2))
    return tl.reshape(tl.permute(tile, (0, 3, 1, 4, 2, 6, 5, 7)), (tactic.rows, lines * length))


@triton.jit
def load_vectors(out: Output, channel: tl.tensor) -> tl.tuple:
    return [tl.load(vector + channel)[None, :] for vector in out.vectors]


@triton.jit
def load_side(
    out: Output, row: tl.tensor, channel: tl.tensor, rows: tl.tensor, ragged: tl.constexpr
) -> tl.tensor:
    """The side input at the given `places`. A ragged tile may reach past the last channel."""
    side = 0.0
    if out.side is not None:
        at = out.side.pointer + (tl.minimum(row, rows - 1) * out.side.pitch + channel)
        side = tl.load(at, channel < out.side.pitch, 0.0) if ragged else tl.load(at)
    return side


@triton.jit
def finish(
    out: Output,
    result: tl.tensor,
    side: tl.tensor,
    vectors: tl.tuple,
    row: tl.tensor,
    channel: tl.tensor,
    tactic: Tactic,
) -> tl.tensor:
    """Apply the epilogue and round to the output's type. Every `row` must exist."""
    if out.side is not None:
        side = widen(from_lines(side, tactic) if tactic.dealt else side)
    value = out.finish(result, side, vectors, out.operands, row, channel, channel < out.channels)
    value, _ = tl.broadcast(value, result)
    if out.zero_fill:
        value = tl.where(channel < out.channels, value, 0.0)
    return narrow(value, out.pointer.dtype.element_ty, out.tf32)


@triton.jit
def store(
    out: Output, tile: tl.tensor, row: tl.tensor, channel: tl.tensor, inside: tl.tensor, tactic: Tactic
) -> None:
    """Write a finished tile at the given `places`."""
    if tactic.dealt:
        tile = to_lines(tile, tactic)
    tl.store(out.pointer + (row * out.pitch + channel), tile, inside)


@triton.jit
def block_places(out: Output, tactic: Tactic) -> tuple[tl.tensor, tl.tensor]:
    """This block's rows and channels, where blocks simply tile the output."""
    across = (out.pitch + tactic.columns - 1) // tactic.columns
    block = tl.program_id(0)
    row = block // across * tactic.rows + tl.arange(0, tactic.rows)
    return row[:, None], block % across * tactic.columns + tl.arange(0, tactic.columns)


@triton.jit
def write(
    out: Output, result: tl.tensor, row: tl.tensor, channel: tl.tensor, rows: tl.tensor, tactic: Tactic
) -> None:
    """Finish and store the result for `block_places`."""
    vectors = load_vectors(out, channel)
    channel = channel[None, :]
    side = load_side(out, row, channel, rows, True)
    tile = finish(out, result, side, vectors, tl.minimum(row, rows - 1), channel, tactic)
    store(out, tile, row, channel, (row < rows) & (channel < out.pitch), tactic)
