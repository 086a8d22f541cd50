"""A matrix product for Hopper alone, in Gluon. One block stays on each processor and works through tiles.

One warp fetches operands into a ring of shared memory with the copy engine. Two groups of four warps take
tiles in turn, so that one runs its epilogue while the other has the tensor cores. The bytes that pass
through shared memory limit its speed, so weights stay there from tile to tile where they fit.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tensorgraft.backends.cuda.arguments import Copies, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.tiles import await_inputs, finish

# Triton 3.6 has the longer names.
fetch = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
send = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

# A tensor core leaves each thread with pairs of columns. Bytes are converted in such pairs.
ROUND_PAIR = gl.constexpr("""{
    .reg .s32 a, b; .reg .b32 both;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.pack.sat.s8.s32.b32 both, b, a, 0; cvt.u16.u32 $0, both;
}""")
WIDEN_PAIR = gl.constexpr("""{
    .reg .b32 both; .reg .s32 a, b;
    cvt.u32.u16 both, $2; prmt.b32 a, both, 0, 0x8880; prmt.b32 b, both, 0, 0x9991;
    cvt.rn.f32.s32 $0, a; cvt.rn.f32.s32 $1, b;
}""")


@gluon.jit
def narrow_pairs(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    if dtype == gl.int8:
        x = gl.inline_asm_elementwise(ROUND_PAIR, "=h,f,f", [x], gl.int8, is_pure=True, pack=2)
    return x.to(dtype)


@gluon.jit
def widen_pairs(x: gl.tensor) -> gl.tensor:
    if x.dtype == gl.int8:
        x = gl.inline_asm_elementwise(WIDEN_PAIR, "=f,=f,h", [x], gl.float32, is_pure=True, pack=2)
    return x


@gluon.constexpr_function
def product_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def barriers(count: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(made.index(index), count=1)
    return made


@gluon.jit
def buffers(tiles: tma.tensor_descriptor, count: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        tiles.dtype, [count, tiles.block_shape[0], tiles.block_shape[1]], tiles.layout
    )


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
def following(slot: gl.tensor, phase: gl.tensor, tactic: Tactic) -> tuple[gl.tensor, ...]:
    wraps = slot == tactic.stages - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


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
def halves(tiles: gl.tuple) -> gl.tuple:
    """Each tile's left and right half. Only registers are renamed."""
    parts = ()
    for index in gl.static_range(len(tiles)):
        tile = tiles[index]
        parts += gl.split(tile.reshape((tile.shape[0], 2, tile.shape[1] // 2)).permute((0, 2, 1)))
    return parts


@gluon.jit
def fetch_side(
    group: gl.constexpr, copies: Copies, out: Output, shared: gl.tuple, tiles: gl.tuple, turn: gl.tensor,
    tactic: Tactic,
) -> None:  # fmt: skip
    _, sides_in, _, sides, _ = shared
    width: gl.constexpr = out.pointer.block_shape[1]
    pieces: gl.constexpr = tactic.columns // width
    tma.store_wait(0)  # an earlier result is leaving from the same place
    if 2 * turn + group < tiles[2]:
        row, channel = corner(out, tiles, 2 * turn + group, tactic)
        place = group * copies.sides + turn % copies.sides
        mbarrier.expect(sides_in.index(place), pieces * out.side.pointer.block_type.nbytes)
        for piece in gl.static_range(pieces):
            buffer = sides.index(place * pieces + piece)
            fetch(out.side.pointer, [row, channel + piece * width], sides_in.index(place), buffer)


@gluon.jit
def compute(
    group: gl.constexpr, copies: Copies, out: Output, ring: gl.tuple, shared: gl.tuple, rows: gl.tensor,
    tiles: gl.tuple, tactic: Tactic,
) -> None:  # fmt: skip
    turns, sides_in, results, sides, kept = shared
    width: gl.constexpr = out.pointer.block_shape[1]
    pieces: gl.constexpr = tactic.columns // width
    count: gl.constexpr = len(out.epilogue.vectors)
    layout: gl.constexpr = product_layout(width, copies.x.dtype.primitive_bitwidth)
    spread: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    if copies.sides == 2:
        fetch_side(group, copies, out, shared, tiles, 0, tactic)
    for turn in range((tiles[2] + 1 - group) // 2):
        first_row, first_channel = corner(out, tiles, 2 * turn + group, tactic)
        loaded = [
            gl.load(v + first_channel + gl.arange(0, tactic.columns, spread)) for v in out.epilogue.vectors
        ]
        if copies.sides == 1:
            fetch_side(group, copies, out, shared, tiles, turn, tactic)

        mbarrier.wait(turns.index(group), (turn & 1) ^ (1 - group))
        parts = (multiply(copies, ring, (2 * turn + group) * copies.steps, turns.index(1 - group), tactic),)
        for level in gl.static_range(2):
            if 2**level < pieces:
                parts = halves(parts)

        if copies.sides == 2:
            fetch_side(group, copies, out, shared, tiles, turn + 1, tactic)
        if out.side is not None:
            place = group * copies.sides + turn % copies.sides
            mbarrier.wait(sides_in.index(place), turn // copies.sides & 1)
        for index in gl.static_range(count):
            kept.index(group * count + index).store(loaded[index])
        row = first_row + gl.arange(0, tactic.rows, gl.SliceLayout(1, layout))[:, None]
        for piece in gl.static_range(pieces):
            channel = first_channel + piece * width + gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
            vectors = ()  # type: tuple[gl.tensor, ...]
            for index in gl.static_range(count):
                vector = kept.index(group * count + index).slice(piece * width, width)
                vectors += (vector.load(gl.SliceLayout(0, layout))[None, :],)
            side = 0.0 if out.side is None else widen_pairs(sides.index(place * pieces + piece).load(layout))
            result = gl.convert_layout(parts[piece], layout, assert_trivial=True).to(gl.float32)
            value = finish(out, result, side, vectors, row, channel, row < rows, tactic)
            stored = narrow_pairs(value, out.pointer.dtype)
            if out.side is None:  # one buffer serves every piece
                tma.store_wait(0)
            buffer = results.index(group if out.side is None else place * pieces + piece)
            buffer.store(stored)
            hopper.fence_async_shared()
            send(out.pointer, [first_row, first_channel + piece * width], buffer)
    tma.store_wait(0)


@gluon.jit
def product(copies: Copies, out: Output, rows: gl.tensor, tactic: Tactic, run: Run) -> None:
    rows = rows * run.batch
    tiles = share(copies, out, rows, tactic, run)
    stages: gl.constexpr = tactic.stages
    ring = buffers(copies.x, stages), buffers(copies.weights, stages), barriers(stages), barriers(stages)
    pieces: gl.constexpr = (
        2 if out.side is None else 2 * copies.sides * tactic.columns // out.pointer.block_shape[1]
    )
    results = buffers(out.pointer, pieces)
    sides = results  # a result takes the place of a side input of its own type
    if out.side is not None and out.side.pointer.dtype != out.pointer.dtype:
        sides = buffers(out.side.pointer, pieces)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    vectors = gl.allocate_shared_memory(
        gl.float32, [2 * len(out.epilogue.vectors) + 1, tactic.columns], plain
    )
    shared = barriers(2), barriers(4), results, sides, vectors
    hopper.fence_async_shared()
    await_inputs(run)
    gl.warp_specialize(
        [
            (compute, (0, copies, out, ring, shared, rows, tiles, tactic)),
            (compute, (1, copies, out, ring, shared, rows, tiles, tactic)),
            (supply, (copies, out, ring, tiles, tactic)),
        ],
        [4, 1],
        [232, 40],
    )
