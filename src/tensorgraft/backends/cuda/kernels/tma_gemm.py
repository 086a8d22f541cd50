"""The persistent, warp-specialised TMA GEMM for Hopper (sm_90), in Gluon. One block runs on each SM.

A producer warp loads operands with TMA into a ring buffer of shared memory, guarded by `full` and `empty`
mbarriers. In the ping-pong schedule two consumer warpgroups take alternate tiles, so one runs its epilogue
while the other issues wgmma. In the cooperative one, two or three take adjacent row tiles together and share
the weights, which saves L2 bandwidth. Weights stay in the ring between tiles where they fit.

Gluon's tensors have powers of two as sizes, so a tile of 96, 160 or 192 columns has two accumulators.

For a gated linear unit, the left half of each tile computes the gate of the right half.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tensorgraft.backends.cuda.arguments import GemmOperands, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.boxes import at_step, box_count, locate, padding_sums
from tensorgraft.backends.cuda.kernels.shared_memory import (
    as_matrix,
    await_tma_stores,
    barriers,
    buffers,
    next_stage,
)
from tensorgraft.backends.cuda.kernels.staging import (
    accumulator_layout,
    keep_vectors,
    load_side_async,
    load_vectors,
    stage,
    write_tile,
)
from tensorgraft.backends.cuda.kernels.tiles import await_rows
from tensorgraft.backends.cuda.kernels.triton_internals import tma_load


@gluon.jit
def schedule_tiles(
    operands: GemmOperands, rows: gl.tensor, tactic: Tactic, run: Run
) -> tuple[gl.tensor, ...]:
    """This block's first tile, the stride to its next, their count, and whether they share their weights.

    If the ring holds a whole number of tiles, as many blocks as possible keep to one column of tiles. The
    others take the last rows.
    """
    across: gl.constexpr = operands.across * operands.phases
    tiles = (box_count(operands, rows) + operands.row_tiles - 1) // operands.row_tiles * across
    block, blocks = gl.program_id(0), gl.num_programs(0)
    staying = blocks // across * across if tactic.stages % operands.steps == 0 else 0
    stays = block < staying
    covered = gl.minimum((tiles + blocks - 1) // blocks * staying, tiles)
    first, stride = (
        gl.where(stays, block, covered + block - staying),
        gl.where(stays, staying, blocks - staying),
    )
    count = gl.maximum(gl.where(stays, covered, tiles) - first + stride - 1, 0) // stride
    backwards = run.backwards != 0
    return gl.where(backwards, tiles - 1 - first, first), gl.where(backwards, -stride, stride), count, stays


@gluon.jit
def corner(
    operands: GemmOperands, tiles: gl.tuple, number: gl.tensor, group: gl.constexpr, tactic: Tactic
) -> gl.tuple:
    """`locate` for a warpgroup's part of this block's tile number `number`."""
    across: gl.constexpr = operands.across * operands.phases
    tile = tiles[0] + number * tiles[1]
    box = tile // across * operands.row_tiles + group % operands.row_tiles
    return locate(operands, box, tile % across, tactic)


@gluon.jit
def produce(operands: GemmOperands, ring: gl.tuple, tiles: gl.tuple, tactic: Tactic) -> None:
    """The producer warp: issue the TMA loads of each K step as its stage of the ring becomes empty."""
    left, rights, full, empty = ring
    count, stays = tiles[2], tiles[3]
    step_bytes: gl.constexpr = operands.x.block_type.nbytes // tactic.rows
    x_bytes: gl.constexpr = step_bytes * operands.pixels * operands.row_tiles
    slot, phase = 0, 1  # a new barrier counts as having ended phase 1
    for number in range(count):
        channel = corner(operands, tiles, number, 0, tactic)[2]
        sources = ()  # type: gl.tuple
        for group in gl.static_range(operands.row_tiles):
            sources += (corner(operands, tiles, number, group, tactic)[0],)
        for step in range(operands.steps):
            column = at_step(operands, sources[0], step, tactic)[1]
            mbarrier.wait(empty.index(slot), phase)
            arrival = full.index(slot)
            if stays & (number * operands.steps >= tactic.stages):  # the slot still holds these weights
                mbarrier.expect(arrival, x_bytes)
            else:
                mbarrier.expect(arrival, x_bytes + step_bytes * tactic.columns)
                for part in gl.static_range(len(rights)):
                    at = [channel + part * rights[0].shape[1], column]
                    tma_load(operands.weights[part], at, arrival, rights[part].index(slot))
            for group in gl.static_range(operands.row_tiles):
                box = at_step(operands, sources[group], step, tactic)[0]
                tma_load(operands.x, box, arrival, left.index(slot * operands.row_tiles + group))
            slot, phase = next_stage(slot, phase, tactic)


@gluon.jit
def start_sum(
    operands: GemmOperands, source: gl.tuple, first: gl.tensor, columns: gl.constexpr, tactic: Tactic
) -> gl.tensor:
    """An accumulator whose weights start at row `first`."""
    layout: gl.constexpr = accumulator_layout(columns, operands.x.dtype.primitive_bitwidth)
    start = gl.zeros((tactic.rows, columns), gl.int32 if operands.x.dtype == gl.int8 else gl.float32, layout)
    return start if operands.border is None else padding_sums(operands, source, first, start)


@gluon.jit
def issue(
    group: gl.constexpr, operands: GemmOperands, ring: gl.tuple, state: gl.tuple, totals: gl.tuple,
    adds: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Issue one K step's wgmma, once its stage is full. Each accumulator's is a group of its own."""
    left, rights, full, _ = ring
    slot, phase = state
    mbarrier.wait(full.index(slot), phase)
    x = as_matrix(left, operands.row_tiles * slot + group % operands.row_tiles)
    issued = ()  # type: gl.tuple
    for part in gl.static_range(len(rights)):
        weights = rights[part].index(slot).permute((1, 0))
        issued += (hopper.warpgroup_mma(x, weights, totals[part], use_acc=adds, is_async=True),)
    return issued


@gluon.jit
def await_wgmma(totals: gl.tuple, steps: gl.constexpr) -> gl.tuple:
    """Wait for all but the latest so many K steps."""
    done = hopper.warpgroup_mma_wait(steps * len(totals), deps=totals)
    return (done,) if len(totals) == 1 else done


@gluon.jit
def multiply(
    group: gl.constexpr, operands: GemmOperands, ring: gl.tuple, start: gl.tuple, first_step: gl.tensor,
    turns: gl.shared_memory_descriptor, tactic: Tactic,
) -> gl.tuple:  # fmt: skip
    """One tile's main loop. In ping-pong, the other warpgroup has its turn once the last wgmma is issued."""
    empty = ring[3]
    slot, phase = first_step % tactic.stages, first_step // tactic.stages & 1
    totals = issue(group, operands, ring, (slot, phase), start, operands.border is not None)
    for _ in range(operands.steps - 1):
        previous = slot
        slot, phase = next_stage(slot, phase, tactic)
        issued = issue(group, operands, ring, (slot, phase), totals, True)
        totals = [hopper.warpgroup_mma_init(total) for total in await_wgmma(issued, 1)]
        mbarrier.arrive(empty.index(previous))
    if operands.row_tiles == 1:
        mbarrier.arrive(turns.index(1 - group))
    results = await_wgmma(totals, 0)
    mbarrier.arrive(empty.index(slot))
    return results


@gluon.jit
def consume(
    group: gl.constexpr, operands: GemmOperands, out: Output, ring: gl.tuple,
    turns: gl.shared_memory_descriptor, staged: gl.tuple, rows: gl.tensor, tiles: gl.tuple, tactic: Tactic,
) -> None:  # fmt: skip
    """A consumer warpgroup: the main loop and the epilogue of its rows of each tile, or of every second."""
    _, _, count, _ = tiles
    first: gl.constexpr = group // operands.row_tiles
    stride: gl.constexpr = operands.consumers // operands.row_tiles
    if operands.sides == 2:
        upcoming = corner(operands, tiles, first, group, tactic)[1]
        load_side_async(operands, out, staged, 2 * group, upcoming, first < count)
    held = -1  # the channel whose vectors are in shared memory
    for turn in range((count - first + stride - 1) // stride):
        number = stride * turn + first
        source, place, weights = corner(operands, tiles, number, group, tactic)
        start = ()  # type: gl.tuple
        for part in gl.static_range(len(ring[1])):
            row = weights + part * ring[1][0].shape[1]
            start += (start_sum(operands, source, row, ring[1][part].shape[1], tactic),)
        buffer = 2 * group + turn % 2 if operands.sides == 2 else group
        channel = place[len(place) - 1]
        vectors = load_vectors(operands, out, channel)
        if operands.sides == 1:
            load_side_async(operands, out, staged, buffer, place, True)
        if operands.row_tiles == 1:
            mbarrier.wait(turns.index(group), (turn & 1) ^ (1 - group))
        totals = multiply(group, operands, ring, start, number * operands.steps, turns, tactic)
        if operands.sides == 2:
            upcoming = corner(operands, tiles, number + stride, group, tactic)[1]
            load_side_async(operands, out, staged, buffer ^ 1, upcoming, number + stride < count)
        if out.side is not None:
            mbarrier.wait(staged[0].index(buffer), turn // operands.sides & 1)
        if channel != held:
            keep_vectors(group, staged, vectors)
        held = channel
        write_tile(group, operands, out, staged, turn, totals, place, rows, tactic)
    await_tma_stores()


@gluon.jit
def tma_gemm(operands: GemmOperands, out: Output, rows: gl.tensor, tactic: Tactic, run: Run) -> None:
    """`rows` counts images if the operands have spatial axes."""
    rows = rows * run.batch
    tiles = schedule_tiles(operands, rows, tactic, run)
    stages: gl.constexpr = tactic.stages
    left = buffers(operands.x, operands.row_tiles * stages)
    rights = [buffers(part, stages) for part in operands.weights]
    ring = left, rights, barriers(stages), barriers(stages, operands.row_tiles)
    turns, staged = barriers(2) if operands.row_tiles == 1 else 0, stage(operands, out)
    hopper.fence_async_shared()
    rows = await_rows(out, rows, run)
    if out.packing is not None:
        tiles = schedule_tiles(operands, rows, tactic, run)
    if operands.consumers == 2:
        gl.warp_specialize(
            [
                (consume, (0, operands, out, ring, turns, staged, rows, tiles, tactic)),
                (consume, (1, operands, out, ring, turns, staged, rows, tiles, tactic)),
                (produce, (operands, ring, tiles, tactic)),
            ],
            [4, 1],  # warps and registers of all but the first
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (0, operands, out, ring, turns, staged, rows, tiles, tactic)),
                (consume, (1, operands, out, ring, turns, staged, rows, tiles, tactic)),
                (consume, (2, operands, out, ring, turns, staged, rows, tiles, tactic)),
                (produce, (operands, ring, tiles, tactic)),
            ],
            [4, 4, 1],
            [152, 152, 56],
        )
