"""Fragments: INT8 tiles of 64 rows by 64 channels in the registers of one warpgroup. For Gluon.

Each thread holds 16 adjacent channels of two rows, which it loads and stores as 128-bit vectors. With the
weights packed in a matching order, the same registers are a wgmma A operand, and the accumulator is again a
fragment. Until it is used, a fragment is held as 32-bit words: the compiler would give each byte a register.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper

from tensorgraft.backends.cuda.arguments import Output, Tactic
from tensorgraft.backends.cuda.kernels.numbers import narrow
from tensorgraft.backends.cuda.kernels.tiles import finish
from tensorgraft.backends.cuda.kernels.triton_internals import reinterpret

FRAGMENT = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
ACCUMULATOR = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32]))
BLOCK = gl.constexpr(gl.NVMMASharedLayout(64, 8, 2))
OPERAND = gl.constexpr(gl.DotOperandLayout(0, ACCUMULATOR.value, 4))


@gluon.jit
def each_row(layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]


@gluon.jit
def each_channel() -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(0, FRAGMENT))[None, :]


@gluon.jit
def each_word() -> gl.tensor:
    return gl.arange(0, 16, gl.SliceLayout(0, WORDS))[None, :]


@gluon.jit
def from_words(words: gl.tensor) -> gl.tensor:
    pairs = gl.join(words, words)
    copies = gl.convert_layout(gl.join(pairs, pairs).reshape((64, 64)), FRAGMENT, assert_trivial=True)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [copies], gl.int8, True, pack=4)


@gluon.jit
def to_operand(fragment: gl.tensor) -> gl.tensor:
    renamed = fragment.reshape((2, 4, 8, 4, 4, 4)).permute((1, 0, 2, 4, 3, 5)).reshape((64, 64))
    return gl.convert_layout(renamed, OPERAND, assert_trivial=True)


@gluon.jit
def zeros(count: gl.constexpr) -> gl.tuple:
    accumulators = ()  # type: tuple[gl.tensor, ...]
    for _ in gl.static_range(count):
        accumulators += (gl.zeros((64, 64), gl.int32, ACCUMULATOR),)
    return accumulators


@gluon.jit
def multiply(
    accumulators: gl.tuple, operands: gl.tuple, blocks: gl.shared_memory_descriptor, first: gl.tensor
) -> gl.tuple:
    """Issue a wgmma of each operand into each accumulator. Their weights are consecutive blocks."""
    for fragment in gl.static_range(len(operands)):
        added = ()  # type: tuple[gl.tensor, ...]
        for column in gl.static_range(len(accumulators)):
            block = blocks.index(first + (fragment * len(accumulators) + column))
            weights = reinterpret(block, gl.int8, (64, 64), BLOCK).permute((1, 0))
            added += (hopper.warpgroup_mma(operands[fragment], weights, accumulators[column], is_async=True),)
        accumulators = added
    return accumulators


@gluon.jit
def await_wgmma(accumulators: gl.tuple) -> gl.tuple:
    """Wait for every wgmma in flight, and return the accumulators."""
    done = hopper.warpgroup_mma_wait(0, deps=accumulators)
    return (done,) if len(accumulators) == 1 else done


@gluon.jit
def load_vector(table: gl.shared_memory_descriptor, row: gl.tensor) -> gl.tensor:
    """Load a float for each of 64 channels. They are packed so that four threads read adjacent bytes."""
    packed = table.index(row).load(gl.SliceLayout(0, WORDS))
    renamed = packed.reshape((4, 4, 4)).permute((1, 0, 2)).reshape((64,))
    return gl.convert_layout(renamed, gl.SliceLayout(0, FRAGMENT), assert_trivial=True)[None, :]


@gluon.constexpr_function
def element_type(dtype: gl.dtype) -> gl.dtype:
    """The element type of a pointer or of a TMA descriptor."""
    return dtype.element_ty if dtype.is_ptr() else dtype


@gluon.jit
def finish_fragment(
    out: Output, table: gl.shared_memory_descriptor, total: gl.tensor, side: gl.tensor, first_row: gl.tensor,
    first_channel: gl.tensor, rows: gl.tensor, tactic: Tactic,
) -> gl.tensor:  # fmt: skip
    """Apply the epilogue to an accumulator and round it for storing. Its vectors are rows of `table`."""
    renamed = total.reshape((4, 2, 8, 8, 4, 2)).permute((1, 0, 2, 4, 3, 5)).reshape((64, 64))
    result = gl.convert_layout(renamed, FRAGMENT, assert_trivial=True).to(gl.float32)
    row, channel = first_row + each_row(FRAGMENT), each_channel()
    vectors = ()  # type: tuple[gl.tensor, ...]
    for index in gl.static_range(len(out.epilogue.vectors)):
        vectors += (load_vector(table, out.epilogue.vectors[index] + first_channel // 64),)
    value = finish(out, result, side, vectors, row, first_channel + channel, row < rows, tactic)
    return narrow(value, element_type(out.pointer.dtype), False)


@gluon.jit
def store_fragment(
    out: Output, fragment: gl.tensor, row: gl.tensor, first_channel: gl.tensor, wanted: gl.tensor,
    ragged: gl.constexpr,
) -> None:  # fmt: skip
    channel = first_channel + each_channel()
    if ragged:
        wanted = wanted & (channel < out.width)
    gl.store(out.pointer + (row * out.pitch + channel), fragment, wanted)


@gluon.jit
def load_sides(
    out: Output, first_row: gl.tensor, first_channel: gl.tensor, rows: gl.tensor, count: gl.constexpr
) -> gl.tuple:
    """Load `count` fragments of the side input, if there is one."""
    sides = ()  # type: tuple[gl.tensor, ...]
    if out.side is not None:
        row = first_row + each_row(FRAGMENT)
        for column in gl.static_range(count):
            channel = first_channel + column * 64 + each_channel()
            inside = (row < rows) & (channel < out.side.width) if out.width % (64 * count) else row < rows
            at = out.side.pointer + (row * out.side.pitch + channel)
            sides += (gl.load(at, inside, 0.0, cache_modifier=".cg"),)
    return sides


@gluon.jit
def write_fragments(
    out: Output, table: gl.shared_memory_descriptor, accumulators: gl.tuple, sides: gl.tuple,
    first_row: gl.tensor, first_channel: gl.tensor, rows: gl.tensor, tactic: Tactic,
) -> None:  # fmt: skip
    row = first_row + each_row(FRAGMENT)
    for column in gl.static_range(len(accumulators)):
        start, side = first_channel + column * 64, 0.0 if out.side is None else sides[column]
        fragment = finish_fragment(out, table, accumulators[column], side, first_row, start, rows, tactic)
        store_fragment(out, fragment, row, start, row < rows, out.width % (64 * len(accumulators)) != 0)
