"""A matrix product for Hopper alone, in Gluon. One block stays on each processor and works through tiles.

One warp fetches operands into a ring of shared memory with the copy engine. Two groups of four warps take
tiles in turn, so that one runs its epilogue while the other has the tensor cores. The bytes that pass
through shared memory limit its speed, so weights stay there from tile to tile where they fit.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tensorgraft.backends.cuda.arguments import Copies, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.shared import barriers, buffers, drain, fetch, following
from tensorgraft.backends.cuda.kernels.staging import (
    fetch_side,
    load_vectors,
    product_layout,
    stage,
    write_tile,
)
from tensorgraft.backends.cuda.kernels.tiles import await_inputs


@gluon.jit
def share(copies: Copies, out: Output, rows: gl.tensor, tactic: Tactic, run: Run) -> tuple[gl.tensor, ...]:
    """This block's first tile, the stride to its next, how many it has, and whether they share their weights.

    If the ring holds whole tiles, as many blocks as can stay in one column. The rest take the last rows.
    """
    across: gl.constexpr = (out.width + tactic.columns - 1) // tactic.columns
    tiles, block, blocks = (
        (rows + tactic.rows - 1) // tactic.rows * across,
        gl.program_id(0),
        gl.num_programs(0),
    )
    staying = blocks // across * across if tactic.stages % copies.steps == 0 else 0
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
    across: gl.constexpr = (out.width + tactic.columns - 1) // tactic.columns
    tile = tiles[0] + number * tiles[1]
    return tile // across * tactic.rows, tile % across * tactic.columns


@gluon.jit
def supply(copies: Copies, out: Output, ring: gl.tuple, tiles: gl.tuple, tactic: Tactic) -> None:
    left, right, filled, emptied = ring
    _, _, count, stays = tiles
    slot, phase = 0, 1  # a new barrier counts as having ended phase 1
    for number in range(count):
        row, channel = corner(out, tiles, number, tactic)
        for step in range(copies.steps):
            mbarrier.wait(emptied.index(slot), phase)
            arrival = filled.index(slot)
            if stays & (number * copies.steps >= tactic.stages):  # the slot still holds these weights
                mbarrier.expect(arrival, copies.x.block_type.nbytes)
            else:
                mbarrier.expect(arrival, copies.x.block_type.nbytes + copies.weights.block_type.nbytes)
                fetch(copies.weights, [channel, step * tactic.depth], arrival, right.index(slot))
            fetch(copies.x, [row, step * tactic.depth], arrival, left.index(slot))
            slot, phase = following(slot, phase, tactic)


@gluon.jit
def preceding(slot: gl.tensor, tactic: Tactic) -> gl.tensor:
    return gl.where(slot == 0, tactic.stages, slot) - 1


@gluon.jit
def multiply(
    copies: Copies,
    ring: gl.tuple,
    first_step: gl.tensor,
    next_turn: gl.shared_memory_descriptor,
    tactic: Tactic,
) -> gl.tensor:
    left, right, filled, emptied = ring
    layout: gl.constexpr = product_layout(tactic.columns, copies.x.dtype.primitive_bitwidth)
    dtype: gl.constexpr = gl.int32 if copies.x.dtype == gl.int8 else gl.float32
    total = hopper.warpgroup_mma_init(gl.zeros((tactic.rows, tactic.columns), dtype, layout))
    slot, phase = first_step % tactic.stages, first_step // tactic.stages & 1
    for step in range(copies.steps):
        mbarrier.wait(filled.index(slot), phase)
        weights = right.index(slot).permute((1, 0))
        total = hopper.warpgroup_mma(left.index(slot), weights, total, use_acc=step > 0, is_async=True)
        mbarrier.arrive(next_turn, pred=step == copies.steps - 1)
        total = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=(total,)))
        mbarrier.arrive(emptied.index(preceding(slot, tactic)), pred=step > 0)
        slot, phase = following(slot, phase, tactic)
    result = hopper.warpgroup_mma_wait(0, deps=(total,))
    mbarrier.arrive(emptied.index(preceding(slot, tactic)))
    return result


@gluon.jit
def compute(
    group: gl.constexpr, copies: Copies, out: Output, ring: gl.tuple, turns: gl.shared_memory_descriptor,
    staged: gl.tuple, rows: gl.tensor, tiles: gl.tuple, tactic: Tactic,
) -> None:  # fmt: skip
    _, _, count, _ = tiles
    if copies.sides == 2:
        fetch_side(out, staged, 2 * group, corner(out, tiles, group, tactic), group < count)
    for turn in range((count + 1 - group) // 2):
        number = 2 * turn + group
        place = corner(out, tiles, number, tactic)
        room = 2 * group + turn % 2 if copies.sides == 2 else group
        vectors = load_vectors(out, place[1])
        if copies.sides == 1:
            fetch_side(out, staged, room, place, True)
        mbarrier.wait(turns.index(group), (turn & 1) ^ (1 - group))
        total = multiply(copies, ring, number * copies.steps, turns.index(1 - group), tactic)
        if copies.sides == 2:
            fetch_side(out, staged, room ^ 1, corner(out, tiles, number + 2, tactic), number + 2 < count)
        phase = (turn // 2 if copies.sides == 2 else turn) & 1
        write_tile(group, out, staged, room, phase, total, vectors, place, rows, tactic)
    drain()


@gluon.jit
def product(copies: Copies, out: Output, rows: gl.tensor, tactic: Tactic, run: Run) -> None:
    rows = rows * run.batch
    tiles = share(copies, out, rows, tactic, run)
    stages: gl.constexpr = tactic.stages
    ring = buffers(copies.x, stages), buffers(copies.weights, stages), barriers(stages), barriers(stages)
    turns, staged = barriers(2), stage(out, 2 * copies.sides)
    hopper.fence_async_shared()
    await_inputs(run)
    gl.warp_specialize(
        [
            (compute, (0, copies, out, ring, turns, staged, rows, tiles, tactic)),
            (compute, (1, copies, out, ring, turns, staged, rows, tiles, tactic)),
            (supply, (copies, out, ring, tiles, tactic)),
        ],
        [4, 1],  # warps and registers of all but the first
        [232, 40],
    )
