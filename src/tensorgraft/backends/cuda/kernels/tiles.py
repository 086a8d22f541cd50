"""What every portable kernel shares: block indices, dependent launch, the epilogue and the store.

An MMA leaves each thread with pairs of adjacent columns, and storing those takes a layout conversion through
shared memory. A `permuted` tactic avoids it: the tile's columns compute the channels in such an order that
each thread ends with 16 adjacent bytes, or fewer in a narrow tile. The bytes of four threads make a *line*.
The reshapes between tiles and lines move no data.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tensorgraft.backends.cuda.arguments import Formula, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.numbers import fma, narrow, real, widen

# An L2 prefetch in chunks of 16 KiB, shared out among the first threads of all blocks.
PREFETCH = tl.constexpr("""{
    .reg .pred done; .reg .u32 thread, blocks, size; .reg .u64 at;
    mov.u32 thread, %tid.x; mov.u32 $0, %ctaid.x; mov.u32 blocks, %nctaid.x; min.u32 $0, $0, 65536;
    shl.b32 $0, $0, 14; setp.ne.u32 done, thread, 0;
    more: setp.ge.or.u32 done, $0, $2, done; @done bra end;
    sub.u32 size, $2, $0; min.u32 size, size, 16384; cvt.u64.u32 at, $0; add.u64 at, at, $1;
    cp.async.bulk.prefetch.L2.global [at], size;
    min.u32 blocks, blocks, 65536; mad.lo.u32 $0, blocks, 16384, $0; bra more;
    end:
}""")


@triton.jit
def await_inputs(run: Run) -> None:
    """Programmatic dependent launch: wait for the previous kernel's writes, before touching any activation.

    The next kernel starts as this one's blocks exit, or from here on if this one `launches_dependents`.
    """
    if run.dependent_launch:
        tl.inline_asm_elementwise(
            PREFETCH, "=&r,l,r", [run.prefetch, run.prefetch_bytes], tl.int32, False, pack=1
        )
        gdc_wait()
        if run.launches_dependents != 0:
            gdc_launch_dependents()


@triton.jit
def await_rows(out: Output, rows: tl.tensor, run: Run) -> tl.tensor:
    """`await_inputs`, and then the rows to compute. Of packed tokens, only the device knows how many."""
    await_inputs(run)
    if out.packing is not None:
        rows = tl.load(out.packing) * out.token_rows
    return rows


@triton.jit
def block_number(run: Run) -> tl.tensor:
    block = tl.where(run.backwards != 0, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0))
    tl.assume(block >= 0)
    return block


@triton.jit
def permute_channels(out: Output, values: tl.tensor, tactic: Tactic) -> tl.tensor:
    """Reorder values for consecutive channels into the order of a tile's columns."""
    if tactic.permuted:
        pairs: tl.constexpr = min(64 // out.pointer.dtype.element_ty.primitive_bitwidth, values.shape[0] // 8)
        split = tl.reshape(values, (values.shape[0] // (8 * pairs), 4, pairs, 2))
        values = tl.reshape(tl.permute(split, (0, 2, 1, 3)), values.shape)
    return values


@triton.jit
def along_line(out: Output, length: tl.constexpr) -> tl.tensor:
    """The channel offsets within one line."""
    place = tl.arange(0, length)
    if length * out.pointer.dtype.element_ty.primitive_bitwidth < 512:
        # The same numbers. Seeing them all consecutive, Triton would give the line to fewer threads.
        place = place // (length // 4) * (length // 4) + place % (length // 4)
    return place[None, :]


@triton.jit
def places(out: Output, width: tl.constexpr, tactic: Tactic) -> tuple[tl.tensor, tl.tensor]:
    """The row and the channel within its tile of each element that is loaded or stored."""
    if tactic.permuted:
        length: tl.constexpr = min(512 // out.pointer.dtype.element_ty.primitive_bitwidth, width)
        lines: tl.constexpr = width // length
        line = tl.arange(0, tactic.rows * lines)
        half = line // (8 * tactic.warps * lines)
        row = half // 2 * (16 * tactic.warps) + line // 8 % tactic.warps * 16 + half % 2 * 8 + line % 8
        channel = (line // (8 * tactic.warps) % lines * length)[:, None] + along_line(out, length)
    else:
        row = tl.arange(0, tactic.rows)
        channel = tl.arange(0, width)[None, :]
    return row[:, None], channel


@triton.jit
def to_lines(out: Output, tile: tl.tensor, tactic: Tactic) -> tl.tensor:
    if tactic.permuted:
        length: tl.constexpr = min(512 // out.pointer.dtype.element_ty.primitive_bitwidth, tile.shape[1])
        bands: tl.constexpr = tactic.rows // (16 * tactic.warps)
        lines: tl.constexpr = tile.shape[1] // length
        tile = tl.reshape(tile, (bands, tactic.warps, 2, 8, lines, length // 8, 4, 2))
        tile = tl.reshape(tl.permute(tile, (0, 2, 4, 1, 3, 6, 5, 7)), (tactic.rows * lines, length))
    return tile


@triton.jit
def from_lines(tile: tl.tensor, tactic: Tactic) -> tl.tensor:
    if tactic.permuted:
        length: tl.constexpr = tile.shape[1]
        bands: tl.constexpr = tactic.rows // (16 * tactic.warps)
        lines: tl.constexpr = tile.shape[0] // tactic.rows
        tile = tl.reshape(tile, (bands, 2, lines, tactic.warps, 8, 4, length // 8, 2))
        tile = tl.reshape(tl.permute(tile, (0, 3, 1, 4, 2, 6, 5, 7)), (tactic.rows, lines * length))
    return tile


@triton.jit
def load_vector(out: Output, vector: tl.tensor, channel: tl.tensor) -> tl.tensor:
    at = vector + channel
    return tl.load(at, channel < out.channels, 0.0) if out.epilogue.supplied else tl.load(at)


@triton.jit
def load_vectors(out: Output, channel: tl.tensor, tactic: Tactic) -> tl.tuple:
    """The epilogue's vectors for consecutive channels."""
    return [
        permute_channels(out, load_vector(out, vector, channel), tactic)[None, :]
        for vector in out.epilogue.vectors
    ]


@triton.jit
def load_side(
    out: Output, row: tl.tensor, channel: tl.tensor, exists: tl.tensor, ragged: tl.constexpr
) -> tl.tensor:
    """The side input at the given `places`. A ragged tile may reach past the last channel."""
    side = 0.0
    if out.side is not None:
        at = out.side.pointer + (row * out.side.pitch + channel)
        side = tl.load(at, exists & (channel < out.side.width) if ragged else exists, 0.0)
    return side


@triton.jit
def evaluate(
    formula: Formula, result: tl.tensor, side: tl.tensor, vectors: tl.tuple, row: tl.tensor,
    channel: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    return formula.function(result, side, vectors, formula.operands, row, channel, mask, mask)


@triton.jit
def finish(
    out: Output,
    result: tl.tensor,
    side: tl.tensor,
    vectors: tl.tuple,
    row: tl.tensor,
    channel: tl.tensor,
    exists: tl.tensor,
    tactic: Tactic,
) -> tl.tensor:
    """Apply the epilogue."""
    if out.side is not None:
        side = from_lines(widen(side), tactic)
    # Triton would turn `product + bias` into a sum that starts from the bias, in some tactics and not others.
    # This changes no value and compiles to nothing, but keeps the two apart.
    result = fma(result, real(1.0), tl.cast(-(2**31), tl.int32).to(tl.float32, bitcast=True))
    mask = exists & (channel < out.channels)
    value = out.epilogue.function(result, side, vectors, out.epilogue.operands, row, channel, mask, exists)
    value, _ = tl.broadcast(value, result)
    if out.zero_fill:
        value = tl.where(channel < out.channels, value, 0.0)
    return value


@triton.jit
def store(
    out: Output, tile: tl.tensor, row: tl.tensor, channel: tl.tensor, inside: tl.tensor, tactic: Tactic
) -> tl.tensor:
    """Round a finished tile, write it at the given `places`, and return it as it was written."""
    stored = narrow(to_lines(out, tile, tactic), out.pointer.dtype.element_ty, out.tf32)
    tl.store(out.pointer + (row * out.pitch + channel), stored, inside)
    return from_lines(stored, tactic)


@triton.jit
def first_row(out: Output, tactic: Tactic, run: Run) -> tl.tensor:
    return block_number(run) // ((out.width + tactic.columns - 1) // tactic.columns) * tactic.rows


@triton.jit
def block_places(out: Output, rows: tl.tensor, tactic: Tactic, run: Run) -> tuple[tl.tensor, ...]:
    """This block's rows, its channels and which rows exist, where blocks simply tile the output."""
    row = first_row(out, tactic, run) + tl.arange(0, tactic.rows)[:, None]
    first_channel = block_number(run) % ((out.width + tactic.columns - 1) // tactic.columns) * tactic.columns
    return row, first_channel + tl.arange(0, tactic.columns), row < rows * run.batch


@triton.jit
def write(
    out: Output, result: tl.tensor, vectors: tl.tuple, row: tl.tensor, channel: tl.tensor, exists: tl.tensor,
    tactic: Tactic,
) -> tl.tensor:  # fmt: skip
    """Apply the epilogue to an unpermuted tile, store it, and return it as it was stored."""
    tile = finish(
        out, result, load_side(out, row, channel, exists, True), vectors, row, channel, exists, tactic
    )
    return store(out, tile, row, channel, exists & (channel < out.width), tactic)
