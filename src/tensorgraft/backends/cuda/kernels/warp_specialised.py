"""The persistent, warp-specialised INT8 convolution for Hopper (sm_90), in Gluon.

It fuses up to two 1x1 convolutions after the first. One block runs on each SM. Each consumer warpgroup takes
64 rows of a tile through all the layers in registers (`fragments`), and gathers its own input (`im2col`).
One producer warp streams the weights for all of them by TMA (`weight_stream`).

A chain's widest tensor moves by TMA, since ordinary stores that wait for DRAM stall every load behind them.
A staging buffer holds the side input of a pair of its fragments, and then their result.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tensorgraft.backends.cuda.arguments import (
    STAGING_BUFFERS,
    WARPGROUP_REGISTERS,
    ConvChain,
    Im2col,
    Output,
    Rows,
    Run,
    Tactic,
    WeightStream,
)
from tensorgraft.backends.cuda.kernels.chains import is_sampled
from tensorgraft.backends.cuda.kernels.fragments import (
    FRAGMENT,
    await_wgmma,
    each_row,
    finish_fragment,
    load_sides,
    multiply,
    store_fragment,
    to_operand,
    write_fragments,
    zeros,
)
from tensorgraft.backends.cuda.kernels.im2col import (
    divide,
    load_step,
    locate,
    operands_of,
    prefetch,
)
from tensorgraft.backends.cuda.kernels.shared_memory import await_tma_stores, barriers
from tensorgraft.backends.cuda.kernels.tiles import await_inputs
from tensorgraft.backends.cuda.kernels.triton_internals import tma_load, tma_store
from tensorgraft.backends.cuda.kernels.weight_stream import (
    Ring,
    Tiles,
    acquire,
    await_vectors,
    make_ring,
    produce,
    release,
    tile_corner,
)

BUFFERS = gl.constexpr(STAGING_BUFFERS)
REGISTERS = gl.constexpr(WARPGROUP_REGISTERS)


class Staging(NamedTuple):
    """Each warpgroup cycles through `STAGING_BUFFERS` buffers, each with an mbarrier for its TMA load."""

    pairs: Any
    arrivals: Any


@gluon.jit
def open_windows(x: Im2col, first_row: gl.tensor, rows: gl.tensor, tactic: Tactic) -> gl.tuple:
    """Locate a tile's windows, and issue the loads of their first K step."""
    corners = locate(x, first_row, rows)
    return corners, load_step(x, corners, gl.to_tensor(0), tactic.depth // 64)


@gluon.jit
def implicit_gemm(x: Im2col, windows: gl.tuple, ring: Ring, state: gl.tuple, tactic: Tactic) -> gl.tuple:
    """The first convolution's main loop. Each K step's fragments load during the previous step's wgmma."""
    count: gl.constexpr = tactic.depth // 64
    corners, loaded = windows
    accumulators = zeros(tactic.columns // 64)
    for step in range(1, x.fragments // count):
        operands = operands_of(x, loaded)
        loaded = load_step(x, corners, step, count)
        accumulators = await_wgmma(
            multiply(accumulators, operands, ring.blocks, acquire(ring, state, tactic))
        )
        state = release(ring, state, tactic)
    accumulators = await_wgmma(
        multiply(accumulators, operands_of(x, loaded), ring.blocks, acquire(ring, state, tactic))
    )
    return accumulators, release(ring, state, tactic)


@gluon.jit
def load_side_async(
    group: gl.constexpr, side: Rows, staging: Staging, tiles: Tiles, count: gl.tensor, tactic: Tactic
) -> None:
    """Issue the TMA load of this warpgroup's residual tile number `count` into its staging buffer."""
    tile, pair = divide(count, side.width // 128)
    number, buffer = gl.program_id(0) + tile * gl.num_programs(0), group * BUFFERS + divide(count, BUFFERS)[1]
    if number < tiles.total:
        start = [tile_corner(tiles, number, tactic)[0] + 64 * group, 128 * pair]
        mbarrier.expect(staging.arrivals.index(buffer), side.pointer.block_type.nbytes)
        tma_load(side.pointer, start, staging.arrivals.index(buffer), staging.pairs.index(buffer))


@gluon.jit
def pointwise_convolutions(
    group: gl.constexpr, links: ConvChain, out: Output, accumulators: gl.tuple, ring: Ring, state: gl.tuple,
    staging: Staging, tiles: Tiles, done: gl.tensor, first_row: gl.tensor, tactic: Tactic,
) -> gl.tuple:  # fmt: skip
    """The fused 1x1 convolutions: store the second's output `out`, and return the third's accumulators.

    `done` counts the tiles that this block has finished.
    """
    rows, pixels = tiles.rows, ()
    operands = ()  # type: tuple[gl.tensor, ...]
    if links.shortcut:
        pixels = load_step(links.y, locate(links.y, first_row, rows), gl.to_tensor(0), links.y.fragments)
    for column in gl.static_range(len(accumulators)):
        fragment = finish_fragment(
            links.first, ring.table, accumulators[column], 0.0, first_row, column * 64, rows, tactic
        )
        operands += (to_operand(fragment),)
    if links.shortcut:
        pixels = operands_of(links.y, pixels)
    if len(links.sampled) > 0:
        row = first_row + each_row(FRAGMENT)
        wanted = (row < rows) & is_sampled(row, *links.sampled)

    endings = zeros(links.third.width // 64 if links.length == 3 else 0)
    for pair in range(out.width // 128):
        count = done * (out.width // 128) + pair
        phase, number = divide(count, BUFFERS)
        buffer = staging.pairs.index(group * BUFFERS + number)
        if links.fetches:
            mbarrier.wait(staging.arrivals.index(group * BUFFERS + number), phase & 1)
        for half in range(2):  # unrolled, the warpgroups' code would outgrow the instruction cache
            start, block, side = pair * 128 + half * 64, acquire(ring, state, tactic), 0.0
            if links.shortcut:
                total = await_wgmma(multiply(zeros(1), pixels, ring.blocks, block))[0]
                side = finish_fragment(links.bypassed, ring.table, total, 0.0, first_row, start, rows, tactic)
            running = multiply(zeros(1), operands, ring.blocks, block + len(pixels))
            if links.fetches:
                side = (
                    buffer.slice(0, 64, 1).load(FRAGMENT)
                    if half == 0
                    else buffer.slice(64, 64, 1).load(FRAGMENT)
                )
            stored = finish_fragment(
                out, ring.table, await_wgmma(running)[0], side, first_row, start, rows, tactic
            )
            if links.length == 3:
                block += len(pixels) + len(operands)
                running = multiply(endings, (to_operand(stored),), ring.blocks, block)
            if len(links.sampled) > 0:
                store_fragment(out, stored, row, start, wanted, False)
            elif half == 0:
                buffer.slice(0, 64, 1).store(stored)
            else:
                buffer.slice(64, 64, 1).store(stored)
            if links.length == 3:
                endings = await_wgmma(running)
            state = release(ring, state, tactic)
        if len(links.sampled) == 0:
            hopper.fence_async_shared()
            tma_store(out.pointer, [first_row, pair * 128], buffer)
            tma.store_wait(1)  # which frees the previous staging buffer
        if links.fetches:
            load_side_async(group, out.side, staging, tiles, count + (BUFFERS - 1), tactic)
    return endings, state


@gluon.jit
def consume(
    group: gl.constexpr,
    links: ConvChain,
    ring: Ring,
    staging: Staging,
    tiles: Tiles,
    tactic: Tactic,
    run: Run,
) -> None:
    """A consumer warpgroup. The next tile's im2col loads are issued before this tile's last epilogue."""
    rows, state, done = tiles.rows, (gl.to_tensor(0), gl.to_tensor(0)), 0
    opening_row = tile_corner(tiles, gl.program_id(0), tactic)[0] + 64 * group
    await_inputs(run)
    windows = open_windows(links.x, opening_row, rows, tactic)
    if links.fetches:
        for count in range(BUFFERS - 1):
            load_side_async(group, links.second.side, staging, tiles, count, tactic)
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
        accumulators, state = implicit_gemm(links.x, windows, ring, state, tactic)
        if tactic.columns > 128:  # there were no registers to hold them in
            sides = load_sides(links.first, row, channel, rows, tactic.columns // 64)
        if links.length > 1:
            accumulators, state = pointwise_convolutions(
                group, links, links.second, accumulators, ring, state, staging, tiles, done, row, tactic
            )
            done += 1
        windows = open_windows(links.x, next_row, rows, tactic)
        if links.length == 1:
            write_fragments(links.first, ring.table, accumulators, sides, row, channel, rows, tactic)
        elif links.length == 3:
            write_fragments(links.third, ring.table, accumulators, (), row, 0, rows, tactic)
    if links.length > 1:
        await_tma_stores()


@gluon.jit
def warp_specialised_conv(
    stream: WeightStream, links: ConvChain, rows: gl.tensor, tactic: Tactic, run: Run
) -> None:
    groups: gl.constexpr = tactic.rows // 64
    across: gl.constexpr = (links.first.width + tactic.columns - 1) // tactic.columns
    rows = rows * run.batch
    tiles = Tiles((rows + tactic.rows - 1) // tactic.rows * across, across, run.backwards, rows)
    ring, staging = make_ring(stream, tactic), Staging(0, 0)
    if links.length > 1:
        pairs = gl.allocate_shared_memory(
            gl.int8, [groups * BUFFERS, 64, 128], gl.NVMMASharedLayout(128, 8, 2)
        )
        staging = Staging(pairs, barriers(groups * BUFFERS) if links.fetches else 0)
    hopper.fence_async_shared()
    registers: gl.constexpr = REGISTERS.value[groups - 1]
    gl.warp_specialize(
        [
            (consume, (part, links, ring, staging, tiles, tactic, run))
            if part < groups
            else (produce, (stream, links.x.fragments, ring, tiles, tactic))
            for part in (0, 1, 2, 3, 4)[: groups + 1]
        ],
        (4, 4, 4, 1)[4 - groups :],  # warps and registers of all but the first
        (registers, registers, registers, 24)[4 - groups :],
    )
