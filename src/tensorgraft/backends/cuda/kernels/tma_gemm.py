"""The persistent, warp-specialised TMA GEMM for Hopper (sm_90), in Gluon. One block runs on each SM.

A producer warp loads operands with TMA into a ring buffer of shared memory, guarded by `full` and `empty`
mbarriers. Two consumer warpgroups take alternate tiles (ping-pong), so one runs its epilogue while the other
issues wgmma. Shared-memory bandwidth limits it, so weights stay in the ring between tiles where they fit.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tensorgraft.backends.cuda.arguments import GemmOperands, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.shared_memory import await_tma_stores, barriers, buffers, next_stage
from tensorgraft.backends.cuda.kernels.staging import (
    accumulator_layout,
    load_side_async,
    load_vectors,
    stage,
    write_tile,
)
from tensorgraft.backends.cuda.kernels.tiles import await_rows
from tensorgraft.backends.cuda.kernels.triton_internals import tma_load


@gluon.jit
def schedule_tiles(
    operands: GemmOperands, out: Output, rows: gl.tensor, tactic: Tactic, run: Run
) -> tuple[gl.tensor, ...]:
    """This block's first tile, the stride to its next, their count, and whether they share their weights.

    If the ring holds a whole number of tiles, as many blocks as possible keep to one column of tiles. The
    others take the last rows.
    """
    across: gl.constexpr = (out.width + tactic.columns - 1) // tactic.columns
    tiles, block, blocks = (
        (rows + tactic.rows - 1) // tactic.rows * across,
        gl.program_id(0),
        gl.num_programs(0),
    )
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
def corner(out: Output, tiles: gl.tuple, number: gl.tensor, tactic: Tactic) -> tuple[gl.tensor, ...]:
    """The first row and channel of this block's tile number `number`."""
    across: gl.constexpr = (out.width + tactic.columns - 1) // tactic.columns
    tile = tiles[0] + number * tiles[1]
    return tile // across * tactic.rows, tile % across * tactic.columns


@gluon.jit
def produce(operands: GemmOperands, out: Output, ring: gl.tuple, tiles: gl.tuple, tactic: Tactic) -> None:
    """The producer warp: issue the TMA loads of each K step as its stage of the ring becomes empty."""
    left, right, full, empty = ring
    _, _, count, stays = tiles
    slot, phase = 0, 1  # a new barrier counts as having ended phase 1
    for number in range(count):
        row, channel = corner(out, tiles, number, tactic)
        for step in range(operands.steps):
            mbarrier.wait(empty.index(slot), phase)
            arrival = full.index(slot)
            if stays & (number * operands.steps >= tactic.stages):  # the slot still holds these weights
                mbarrier.expect(arrival, operands.x.block_type.nbytes)
            else:
                mbarrier.expect(arrival, operands.x.block_type.nbytes + operands.weights.block_type.nbytes)
                tma_load(operands.weights, [channel, step * tactic.depth], arrival, right.index(slot))
            tma_load(operands.x, [row, step * tactic.depth], arrival, left.index(slot))
            slot, phase = next_stage(slot, phase, tactic)


@gluon.jit
def previous_stage(slot: gl.tensor, tactic: Tactic) -> gl.tensor:
    return gl.where(slot == 0, tactic.stages, slot) - 1


@gluon.jit
def multiply(
    operands: GemmOperands,
    ring: gl.tuple,
    first_step: gl.tensor,
    next_turn: gl.shared_memory_descriptor,
    tactic: Tactic,
) -> gl.tensor:
    """One tile's main loop. The other warpgroup gets the tensor cores once the last wgmma is issued."""
    left, right, full, empty = ring
    layout: gl.constexpr = accumulator_layout(tactic.columns, operands.x.dtype.primitive_bitwidth)
    dtype: gl.constexpr = gl.int32 if operands.x.dtype == gl.int8 else gl.float32
    total = hopper.warpgroup_mma_init(gl.zeros((tactic.rows, tactic.columns), dtype, layout))
    slot, phase = first_step % tactic.stages, first_step // tactic.stages & 1
    for step in range(operands.steps):
        mbarrier.wait(full.index(slot), phase)
        weights = right.index(slot).permute((1, 0))
        total = hopper.warpgroup_mma(left.index(slot), weights, total, use_acc=step > 0, is_async=True)
        mbarrier.arrive(next_turn, pred=step == operands.steps - 1)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(total,)))
        mbarrier.arrive(empty.index(previous_stage(slot, tactic)), pred=step > 0)
        slot, phase = next_stage(slot, phase, tactic)
    result = hopper.warpgroup_mma_wait(0, deps=(total,))
    mbarrier.arrive(empty.index(previous_stage(slot, tactic)))
    return result


@gluon.jit
def consume(
    group: gl.constexpr, operands: GemmOperands, out: Output, ring: gl.tuple,
    turns: gl.shared_memory_descriptor, staged: gl.tuple, rows: gl.tensor, tiles: gl.tuple, tactic: Tactic,
) -> None:  # fmt: skip
    """A consumer warpgroup: the main loop and the epilogue of every second tile."""
    _, _, count, _ = tiles
    if operands.sides == 2:
        load_side_async(out, staged, 2 * group, corner(out, tiles, group, tactic), group < count)
    for turn in range((count + 1 - group) // 2):
        number = 2 * turn + group
        place = corner(out, tiles, number, tactic)
        buffer = 2 * group + turn % 2 if operands.sides == 2 else group
        vectors = load_vectors(out, place[1])
        if operands.sides == 1:
            load_side_async(out, staged, buffer, place, True)
        mbarrier.wait(turns.index(group), (turn & 1) ^ (1 - group))
        total = multiply(operands, ring, number * operands.steps, turns.index(1 - group), tactic)
        if operands.sides == 2:
            load_side_async(
                out, staged, buffer ^ 1, corner(out, tiles, number + 2, tactic), number + 2 < count
            )
        phase = (turn // 2 if operands.sides == 2 else turn) & 1
        write_tile(group, out, staged, buffer, phase, total, vectors, place, rows, tactic)
    await_tma_stores()


@gluon.jit
def tma_gemm(operands: GemmOperands, out: Output, rows: gl.tensor, tactic: Tactic, run: Run) -> None:
    rows = rows * run.batch
    tiles = schedule_tiles(operands, out, rows, tactic, run)
    stages: gl.constexpr = tactic.stages
    ring = buffers(operands.x, stages), buffers(operands.weights, stages), barriers(stages), barriers(stages)
    turns, staged = barriers(2), stage(out, 2 * operands.sides)
    hopper.fence_async_shared()
    rows = await_rows(out, rows, run)
    if out.packing is not None:
        tiles = schedule_tiles(operands, out, rows, tactic, run)
    gl.warp_specialize(
        [
            (consume, (0, operands, out, ring, turns, staged, rows, tiles, tactic)),
            (consume, (1, operands, out, ring, turns, staged, rows, tiles, tactic)),
            (produce, (operands, out, ring, tiles, tactic)),
        ],
        [4, 1],  # warps and registers of all but the first
        [232, 40],
    )
