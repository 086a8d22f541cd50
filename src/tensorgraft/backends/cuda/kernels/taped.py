"""An int8 convolution, and up to two 1x1 convolutions after it, for Hopper alone. In Gluon.

One block stays on each processor. Each of its groups of four warps takes 64 rows of a tile through all the
layers in registers, as `pieces`. The groups read their own `patches`, and share a `tape` of weights.

A chain's widest tensor moves by the copy engine, since ordinary stores that wait for memory hold up every
load behind them. A *room* holds the side input of a pair of its pieces, and then their result.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tensorgraft.backends.cuda.arguments import (
    GROUP_REGISTERS,
    ROOMS,
    Links,
    Output,
    Patches,
    Rows,
    Run,
    Tactic,
    Tape,
)
from tensorgraft.backends.cuda.kernels.chains import is_sampled
from tensorgraft.backends.cuda.kernels.patches import (
    divide,
    load_step,
    locate,
    operands_of,
    prefetch,
)
from tensorgraft.backends.cuda.kernels.pieces import (
    PIECE,
    each_row,
    finish_piece,
    load_sides,
    multiply,
    settle,
    store_piece,
    to_operand,
    write_pieces,
    zeros,
)
from tensorgraft.backends.cuda.kernels.shared import barriers, drain, fetch, send
from tensorgraft.backends.cuda.kernels.tape import (
    Ring,
    Tiles,
    await_vectors,
    make_ring,
    play,
    release,
    take,
    tile_corner,
)
from tensorgraft.backends.cuda.kernels.tiles import await_inputs

EACH = gl.constexpr(ROOMS)
REGISTERS = gl.constexpr(GROUP_REGISTERS)


class Rooms(NamedTuple):
    """Each group has `ROOMS` of them, and uses them in turn."""

    pairs: Any
    arrivals: Any


@gluon.jit
def open_windows(x: Patches, first_row: gl.tensor, rows: gl.tensor, tactic: Tactic) -> gl.tuple:
    """The corners of a tile's windows, and their first step."""
    corners = locate(x, first_row, rows)
    return corners, load_step(x, corners, gl.to_tensor(0), tactic.depth // 64)


@gluon.jit
def correlate(x: Patches, windows: gl.tuple, ring: Ring, turn: gl.tuple, tactic: Tactic) -> gl.tuple:
    """The first convolution's totals. Each step's pieces load while the step before is multiplied."""
    count: gl.constexpr = tactic.depth // 64
    corners, loaded = windows
    totals = zeros(tactic.columns // 64)
    for step in range(1, x.pieces // count):
        operands = operands_of(x, loaded)
        loaded = load_step(x, corners, step, count)
        totals = settle(multiply(totals, operands, ring.blocks, take(ring, turn, tactic)))
        turn = release(ring, turn, tactic)
    totals = settle(multiply(totals, operands_of(x, loaded), ring.blocks, take(ring, turn, tactic)))
    return totals, release(ring, turn, tactic)


@gluon.jit
def fetch_side(
    group: gl.constexpr, side: Rows, rooms: Rooms, tiles: Tiles, count: gl.tensor, tactic: Tactic
) -> None:
    """Start the side input of a group's so-manyth pair on the way to its room."""
    tile, pair = divide(count, side.width // 128)
    number, room = gl.program_id(0) + tile * gl.num_programs(0), group * EACH + divide(count, EACH)[1]
    if number < tiles.total:
        start = [tile_corner(tiles, number, tactic)[0] + 64 * group, 128 * pair]
        mbarrier.expect(rooms.arrivals.index(room), side.pointer.block_type.nbytes)
        fetch(side.pointer, start, rooms.arrivals.index(room), rooms.pairs.index(room))


@gluon.jit
def follow_on(
    group: gl.constexpr, links: Links, out: Output, totals: gl.tuple, ring: Ring, turn: gl.tuple,
    rooms: Rooms, tiles: Tiles, done: gl.tensor, first_row: gl.tensor, tactic: Tactic,
) -> gl.tuple:  # fmt: skip
    """From the first convolution's totals to the third's, after `done` tiles. `out` is the second's."""
    rows, pixels = tiles.rows, ()
    operands = ()  # type: tuple[gl.tensor, ...]
    if links.shortcut:
        pixels = load_step(links.y, locate(links.y, first_row, rows), gl.to_tensor(0), links.y.pieces)
    for column in gl.static_range(len(totals)):
        piece = finish_piece(
            links.first, ring.table, totals[column], 0.0, first_row, column * 64, rows, tactic
        )
        operands += (to_operand(piece),)
    if links.shortcut:
        pixels = operands_of(links.y, pixels)
    if len(links.sampled) > 0:
        row = first_row + each_row(PIECE)
        wanted = (row < rows) & is_sampled(row, *links.sampled)

    endings = zeros(links.third.width // 64 if links.length == 3 else 0)
    for pair in range(out.width // 128):
        count = done * (out.width // 128) + pair
        phase, number = divide(count, EACH)
        room = rooms.pairs.index(group * EACH + number)
        if links.fetches:
            mbarrier.wait(rooms.arrivals.index(group * EACH + number), phase & 1)
        for half in range(2):  # unrolled, the groups' code would outgrow the instruction cache
            start, block, side = pair * 128 + half * 64, take(ring, turn, tactic), 0.0
            if links.shortcut:
                total = settle(multiply(zeros(1), pixels, ring.blocks, block))[0]
                side = finish_piece(links.bypassed, ring.table, total, 0.0, first_row, start, rows, tactic)
            running = multiply(zeros(1), operands, ring.blocks, block + len(pixels))
            if links.fetches:
                side = room.slice(0, 64, 1).load(PIECE) if half == 0 else room.slice(64, 64, 1).load(PIECE)
            stored = finish_piece(out, ring.table, settle(running)[0], side, first_row, start, rows, tactic)
            if links.length == 3:
                block += len(pixels) + len(operands)
                running = multiply(endings, (to_operand(stored),), ring.blocks, block)
            if len(links.sampled) > 0:
                store_piece(out, stored, row, start, wanted, False)
            elif half == 0:
                room.slice(0, 64, 1).store(stored)
            else:
                room.slice(64, 64, 1).store(stored)
            if links.length == 3:
                endings = settle(running)
            turn = release(ring, turn, tactic)
        if len(links.sampled) == 0:
            hopper.fence_async_shared()
            send(out.pointer, [first_row, pair * 128], room)
            tma.store_wait(1)  # which frees the room before this one
        if links.fetches:
            fetch_side(group, out.side, rooms, tiles, count + (EACH - 1), tactic)
    return endings, turn


@gluon.jit
def compute(
    group: gl.constexpr, links: Links, ring: Ring, rooms: Rooms, tiles: Tiles, tactic: Tactic, run: Run
) -> None:
    """Each tile's windows start loading before the last epilogue of the tile before."""
    rows, turn, done = tiles.rows, (gl.to_tensor(0), gl.to_tensor(0)), 0
    opening_row = tile_corner(tiles, gl.program_id(0), tactic)[0] + 64 * group
    await_inputs(run)
    windows = open_windows(links.x, opening_row, rows, tactic)
    if links.fetches:
        for count in range(EACH - 1):
            fetch_side(group, links.second.side, rooms, tiles, count, tactic)
    await_vectors(ring, tactic)
    for number in range(gl.program_id(0), tiles.total, gl.num_programs(0)):
        row, channel = tile_corner(tiles, number, tactic)
        row += 64 * group
        next_row = tile_corner(tiles, number + gl.num_programs(0), tactic)[0] + 64 * group
        prefetch(links.x, next_row, rows)
        if links.shortcut:
            prefetch(links.y, next_row, rows)
        if tactic.columns <= 128:
            sides = load_sides(links.first, row, channel, rows, tactic.columns // 64)
        totals, turn = correlate(links.x, windows, ring, turn, tactic)
        if tactic.columns > 128:  # there were no registers to hold them in
            sides = load_sides(links.first, row, channel, rows, tactic.columns // 64)
        if links.length > 1:
            totals, turn = follow_on(
                group, links, links.second, totals, ring, turn, rooms, tiles, done, row, tactic
            )
            done += 1
        windows = open_windows(links.x, next_row, rows, tactic)
        if links.length == 1:
            write_pieces(links.first, ring.table, totals, sides, row, channel, rows, tactic)
        elif links.length == 3:
            write_pieces(links.third, ring.table, totals, (), row, 0, rows, tactic)
    if links.length > 1:
        drain()


@gluon.jit
def convolutions(tape: Tape, links: Links, rows: gl.tensor, tactic: Tactic, run: Run) -> None:
    groups: gl.constexpr = tactic.rows // 64
    across: gl.constexpr = (links.first.width + tactic.columns - 1) // tactic.columns
    rows = rows * run.batch
    tiles = Tiles((rows + tactic.rows - 1) // tactic.rows * across, across, run.backwards, rows)
    ring, rooms = make_ring(tape, tactic), Rooms(0, 0)
    if links.length > 1:
        pairs = gl.allocate_shared_memory(gl.int8, [groups * EACH, 64, 128], gl.NVMMASharedLayout(128, 8, 2))
        rooms = Rooms(pairs, barriers(groups * EACH))
    hopper.fence_async_shared()
    registers: gl.constexpr = REGISTERS.value[groups - 1]
    gl.warp_specialize(
        [
            (compute, (part, links, ring, rooms, tiles, tactic, run))
            if part < groups
            else (play, (tape, links.x.pieces, ring, tiles, tactic))
            for part in (0, 1, 2, 3, 4)[: groups + 1]
        ],
        (4, 4, 4, 1)[4 - groups :],  # warps and registers of all but the first
        (registers, registers, registers, 24)[4 - groups :],
    )
