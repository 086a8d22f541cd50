"""The epilogue of the TMA GEMM. Side inputs arrive and results leave by TMA, through shared memory.

A staging buffer holds one tile's side input, and then its result. A tile passes in pieces of equal width.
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
def piece_width(tile: list[int]) -> int:
    return tile[-1]


@gluon.jit
def shifted(place: gl.tuple, channels: gl.tensor) -> gl.tuple:
    return place[: len(place) - 1] + (place[len(place) - 1] + channels,)  # noqa: RUF005


@gluon.jit
def stage(operands: GemmOperands, out: Output) -> gl.tuple:
    """Allocate the side input's mbarriers, its staging buffers, the results', and room for the vectors."""
    results = buffers(out.pointer, operands.consumers * operands.slots)
    sides = results
    if out.side is not None and out.side.pointer.dtype != out.pointer.dtype:
        sides = buffers(out.side.pointer, operands.consumers * operands.slots)
    count: gl.constexpr = len(out.epilogue.vectors)
    each: gl.constexpr = (
        count + len(operands.gate.epilogue.vectors) if operands.gated else count * operands.pieces
    )
    shape: gl.constexpr = operands.consumers * each + 1, piece_width(out.pointer.block_shape)
    vectors = gl.allocate_shared_memory(gl.float32, shape, gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return 0 if out.side is None else barriers(2 * operands.consumers), sides, results, vectors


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
        width: gl.constexpr = piece_width(out.pointer.block_shape)
        row_bytes: gl.constexpr = operands.pieces * width * out.side.pointer.dtype.primitive_bitwidth // 8
        mbarrier.expect(arrivals.index(buffer), operands.pixels * row_bytes)
        for piece in gl.static_range(operands.pieces):
            start, slot = shifted(place, piece * width), operands.pieces * buffer + piece
            tma_load(out.side.pointer, start, arrivals.index(buffer), sides.index(slot))


@gluon.jit
def load_piece(out: Output, channel: gl.tensor, width: gl.constexpr) -> gl.tuple:
    lane = channel + gl.arange(0, width, gl.BlockedLayout([1], [32], [4], [0]))
    return [load_vector(out, vector, lane) for vector in out.epilogue.vectors]


@gluon.jit
def load_vectors(operands: GemmOperands, out: Output, channel: gl.tensor) -> gl.tuple:
    """The vectors of each piece of a tile in turn, one value to a thread."""
    width: gl.constexpr = piece_width(out.pointer.block_shape)
    if not operands.gated:
        loaded = ()  # type: gl.tuple
        for piece in gl.static_range(operands.pieces):
            loaded += load_piece(out, channel + piece * width, width)
    else:
        loaded = load_piece(operands.gate, channel, width) + load_piece(out, channel, width)
    return loaded


@gluon.jit
def keep_vectors(group: gl.constexpr, staged: gl.tuple, loaded: gl.tuple) -> None:
    for index in gl.static_range(len(loaded)):
        staged[3].index(group * len(loaded) + index).store(loaded[index].to(gl.float32))


@gluon.jit
def finish_piece(
    out: Output, staged: gl.tuple, first_vector: gl.tensor, result: gl.tensor, side: gl.tensor,
    where: gl.tuple, tactic: Tactic,
) -> gl.tensor:  # fmt: skip
    """Apply the epilogue to a piece. `where` is its rows, whether they exist, and its first channel."""
    row, exists, first = where
    across: gl.constexpr = gl.SliceLayout(0, result.type.layout)
    channel = first + gl.arange(0, result.shape[1], across)[None, :]
    vectors = ()  # type: tuple[gl.tensor, ...]
    for index in gl.static_range(len(out.epilogue.vectors)):
        vectors += (staged[3].index(first_vector + index).load(across)[None, :],)
    return finish(out, result.to(gl.float32), side, vectors, row, channel, exists, tactic)


@gluon.jit
def store_piece(
    operands: GemmOperands, out: Output, staged: gl.tuple, slot: gl.tensor, value: gl.tensor, start: gl.tuple
) -> None:
    stored = narrow_pairs(value, out.pointer.dtype)
    if out.side is None:
        await_tma_stores(operands.slots - 1)
    as_matrix(staged[2], slot).store(stored)
    hopper.fence_async_shared()
    tma_store(out.pointer, start, staged[2].index(slot))


@gluon.jit
def in_pieces(total: gl.tensor, width: gl.constexpr) -> gl.tuple:
    """An accumulator's columns, so many at a time. No data moves."""
    if total.shape[1] == width:
        pieces = (total,)
    else:
        half: gl.constexpr = total.shape[1] // 2
        layout: gl.constexpr = accumulator_layout(half, 256 // total.type.layout.instr_shape[2])
        left, right = gl.split(total.reshape((total.shape[0], 2, half)).permute((0, 2, 1)))
        pieces = in_pieces(gl.convert_layout(left, layout, assert_trivial=True), width)
        pieces += in_pieces(gl.convert_layout(right, layout, assert_trivial=True), width)
    return pieces


@gluon.jit
def write_piece(
    group: gl.constexpr, operands: GemmOperands, out: Output, staged: gl.tuple, turn: gl.tensor,
    piece: gl.tensor, result: gl.tensor, place: gl.tuple, rows: gl.tuple, tactic: Tactic,
) -> None:  # fmt: skip
    """A warpgroup's pieces take its staging buffers in rotation."""
    start = shifted(place, piece * result.shape[1])
    slot = group * operands.slots + piece % operands.slots
    if operands.pieces % operands.slots != 0:
        slot = group * operands.slots + (turn * operands.pieces + piece) % operands.slots
    side = 0.0 if out.side is None else widen_pairs(as_matrix(staged[1], slot).load(result.type.layout))
    first = (group * operands.pieces + piece) * len(out.epilogue.vectors)
    value = finish_piece(out, staged, first, result, side, (rows[0], rows[1], start[len(start) - 1]), tactic)
    store_piece(operands, out, staged, slot, value, start)


@gluon.jit
def write_tile(
    group: gl.constexpr, operands: GemmOperands, out: Output, staged: gl.tuple, turn: gl.tensor,
    totals: gl.tuple, place: gl.tuple, leading: gl.tensor, tactic: Tactic,
) -> None:  # fmt: skip
    """Apply the epilogue to the accumulators of a warpgroup's tile number `turn`, and store them by TMA."""
    pieces = ()  # type: gl.tuple
    for part in gl.static_range(len(totals)):
        pieces += in_pieces(totals[part], piece_width(out.pointer.block_shape))
    result = pieces[0]
    lane = gl.arange(0, tactic.rows, gl.SliceLayout(1, result.type.layout))[:, None]
    rows = output_rows(operands, place, lane, leading)
    if operands.gated:
        vectors: gl.constexpr = staged[3].shape[0] // operands.consumers
        where = rows[0], rows[1], place[len(place) - 1]
        gate = finish_piece(operands.gate, staged, group * vectors, result, 0.0, where, tactic)
        gate = widen_pairs(narrow_pairs(gate, operands.gate.pointer.dtype.element_ty)).to(gl.float32)
        first = (group + 1) * vectors - len(out.epilogue.vectors)
        value = finish_piece(out, staged, first, pieces[1], gate, where, tactic)
        store_piece(operands, out, staged, group, value, place)
    elif len(pieces) == 2:
        for half in range(2):  # unrolled, large tiles' code would outgrow the instruction cache
            write_piece(group, operands, out, staged, turn, half, result, place, rows, tactic)
            result = pieces[1]
    else:
        for piece in gl.static_range(len(pieces)):
            write_piece(group, operands, out, staged, turn, piece, pieces[piece], place, rows, tactic)
