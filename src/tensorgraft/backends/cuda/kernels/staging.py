"""The epilogue of the TMA GEMM. Side inputs arrive and results leave by TMA, through shared memory.

A staging buffer holds one tile's side input, and then its result. A tile passes in two column halves.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tensorgraft.backends.cuda.arguments import GemmOperands, Output, Tactic
from tensorgraft.backends.cuda.kernels.boxes import output_rows
from tensorgraft.backends.cuda.kernels.shared_memory import as_matrix, await_tma_stores, barriers, buffers
from tensorgraft.backends.cuda.kernels.tiles import finish, load_vector
from tensorgraft.backends.cuda.kernels.triton_internals import tma_load, tma_store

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
def accumulator_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def half_width(tile: list[int]) -> int:
    return tile[-1]


@gluon.jit
def shifted(place: gl.tuple, channels: gl.tensor) -> gl.tuple:
    return place[: len(place) - 1] + (place[len(place) - 1] + channels,)  # noqa: RUF005


@gluon.jit
def stage(operands: GemmOperands, out: Output) -> gl.tuple:
    """Allocate the staging buffers. With no side input, each of the two warpgroups gets half a tile."""
    results = buffers(out.pointer, 4 * operands.sides if operands.sides > 0 else 2)
    sides = results
    if out.side is not None and out.side.pointer.dtype != out.pointer.dtype:
        sides = buffers(out.side.pointer, 4 * operands.sides)
    count: gl.constexpr = len(out.epilogue.vectors)
    left: gl.constexpr = len(operands.gate.epilogue.vectors) if operands.gated else count
    shape: gl.constexpr = 2 * (left + count) + 1, half_width(out.pointer.block_shape)
    vectors = gl.allocate_shared_memory(gl.float32, shape, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return 0 if out.side is None else barriers(4), sides, results, vectors


@gluon.jit
def load_side_async(
    operands: GemmOperands,
    out: Output,
    staged: gl.tuple,
    buffer: gl.tensor,
    place: gl.tuple,
    exists: gl.tensor,
) -> None:
    """Issue the TMA load of a tile's side input into a staging buffer, once its last store has left."""
    arrivals, sides, _, _ = staged
    await_tma_stores()
    if out.side is not None and exists:
        width: gl.constexpr = half_width(out.pointer.block_shape)
        row_bytes: gl.constexpr = 2 * width * out.side.pointer.dtype.primitive_bitwidth // 8
        mbarrier.expect(arrivals.index(buffer), operands.pixels * row_bytes)
        for half in gl.static_range(2):
            start = shifted(place, half * width)
            tma_load(out.side.pointer, start, arrivals.index(buffer), sides.index(2 * buffer + half))


@gluon.jit
def load_half(out: Output, channel: gl.tensor, width: gl.constexpr) -> gl.tuple:
    lane = channel + gl.arange(0, width, gl.BlockedLayout([1], [32], [4], [0]))
    loaded = ()  # type: tuple[gl.tensor, ...]
    for index in gl.static_range(len(out.epilogue.vectors)):
        loaded += (load_vector(out, out.epilogue.vectors[index], lane),)
    return loaded


@gluon.jit
def load_vectors(operands: GemmOperands, out: Output, channel: gl.tensor) -> gl.tuple:
    """The vectors of a tile's left half and then of its right, one value to a thread."""
    width: gl.constexpr = half_width(out.pointer.block_shape)
    if not operands.gated:
        loaded = load_half(out, channel, width) + load_half(out, channel + width, width)
    else:
        loaded = load_half(operands.gate, channel, width) + load_half(out, channel, width)
    return loaded


@gluon.jit
def keep_vectors(group: gl.constexpr, staged: gl.tuple, loaded: gl.tuple) -> None:
    for index in gl.static_range(len(loaded)):
        staged[3].index(group * len(loaded) + index).store(loaded[index].to(gl.float32))


@gluon.jit
def finish_half(
    out: Output, staged: gl.tuple, first_vector: gl.tensor, result: gl.tensor, side: gl.tensor,
    where: gl.tuple, tactic: Tactic,
) -> gl.tensor:  # fmt: skip
    """Apply the epilogue to half a tile. `where` is its rows, whether they exist, and its first channel."""
    row, exists, first = where
    across: gl.constexpr = gl.SliceLayout(0, result.type.layout)
    channel = first + gl.arange(0, result.shape[1], across)[None, :]
    vectors = ()  # type: tuple[gl.tensor, ...]
    for index in gl.static_range(len(out.epilogue.vectors)):
        vectors += (staged[3].index(first_vector + index).load(across)[None, :],)
    return finish(out, result.to(gl.float32), side, vectors, row, channel, exists, tactic)


@gluon.jit
def store_half(out: Output, staged: gl.tuple, slot: gl.tensor, value: gl.tensor, start: gl.tuple) -> None:
    stored = narrow_pairs(value, out.pointer.dtype)
    if out.side is None:
        await_tma_stores()
    as_matrix(staged[2], slot).store(stored)
    hopper.fence_async_shared()
    tma_store(out.pointer, start, staged[2].index(slot))


@gluon.jit
def write_tile(
    group: gl.constexpr, operands: GemmOperands, out: Output, staged: gl.tuple, buffer: gl.tensor,
    phase: gl.tensor, total: gl.tensor, place: gl.tuple, rows: gl.tensor, tactic: Tactic,
) -> None:  # fmt: skip
    """Apply the epilogue to an accumulator, and store it by TMA from its staging buffer."""
    arrivals, sides, _, kept = staged
    width: gl.constexpr = half_width(out.pointer.block_shape)
    vectors: gl.constexpr = kept.shape[0] // 2  # of one warpgroup
    layout: gl.constexpr = accumulator_layout(width, 256 // total.type.layout.instr_shape[2])
    if out.side is not None:
        mbarrier.wait(arrivals.index(buffer), phase)
    left, right = gl.split(total.reshape((tactic.rows, 2, width)).permute((0, 2, 1)))
    result, right = (
        gl.convert_layout(left, layout, assert_trivial=True),
        gl.convert_layout(right, layout, assert_trivial=True),
    )
    row, exists = output_rows(
        operands, place, gl.arange(0, tactic.rows, gl.SliceLayout(1, layout))[:, None], rows
    )
    if not operands.gated:
        for half in range(2):  # unrolled, the two warpgroups' code would outgrow the instruction cache
            start = shifted(place, half * width)
            slot = group if out.side is None else 2 * buffer + half
            side = 0.0 if out.side is None else widen_pairs(as_matrix(sides, slot).load(layout))
            first, where = group * vectors + half * (vectors // 2), (row, exists, start[len(start) - 1])
            store_half(out, staged, slot, finish_half(out, staged, first, result, side, where, tactic), start)
            result = right
    else:
        where = row, exists, place[len(place) - 1]
        gate = finish_half(operands.gate, staged, group * vectors, result, 0.0, where, tactic)
        gate = widen_pairs(narrow_pairs(gate, operands.gate.pointer.dtype.element_ty)).to(gl.float32)
        first = (group + 1) * vectors - len(out.epilogue.vectors)
        store_half(out, staged, group, finish_half(out, staged, first, right, gate, where, tactic), place)
