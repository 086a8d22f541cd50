"""Gathering a convolution's im2col tiles from global memory, through L1, into fragments. For Gluon."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from tensorgraft.backends.cuda.arguments import Im2col
from tensorgraft.backends.cuda.kernels.division import pixel_of
from tensorgraft.backends.cuda.kernels.fragments import WORDS, each_row, each_word, from_words, to_operand
from tensorgraft.backends.cuda.kernels.windows import corner

# A bulk L2 prefetch, issued by the first thread of each warpgroup.
PREFETCH = gl.constexpr("""{
    .reg .pred asks; mov.u32 $0, %tid.x; and.b32 $0, $0, 127;
    setp.eq.u32 asks, $0, 0; setp.gt.and.s32 asks, $2, 0, asks;
    @asks cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


@gluon.jit
def prefetch(x: Im2col, first_row: gl.tensor, rows: gl.tensor) -> None:
    """Prefetch the input of 64 output rows into L2."""
    if isinstance(x.stride, gl.tensor) or x.stride:
        start, size = x.pointer + first_row * x.stride, gl.minimum(rows - first_row, 64) * (4 * x.stride)
        gl.inline_asm_elementwise(PREFETCH, "=&r,l,r", [start, size], gl.int32, False, 1)


@gluon.jit
def locate(x: Im2col, first_row: gl.tensor, rows: gl.tensor) -> gl.tuple:
    """The `corner` of each row's window. Rows beyond the last repeat it."""
    row = gl.minimum(first_row + each_row(WORDS), rows - 1)
    if x.direct:
        corners = row, row, row * x.pitch
    elif isinstance(x.across.steps, gl.tensor) or isinstance(x.down.steps, gl.tensor):
        image, line, column = pixel_of(row, x.down, x.across)
        corners = corner(x, image, line, column)
    else:
        line, column = divide(row, x.across.steps)
        image, line = divide(line, x.down.steps)
        corners = corner(x, image, line, column)
    return corners


@gluon.jit
def divide(number: gl.tensor, divisor: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The quotient and the remainder. Unsigned division takes fewer instructions."""
    quotient = (number.to(gl.uint32) // divisor).to(gl.int32)
    return quotient, number - quotient * divisor


@gluon.constexpr_function
def crossed(pitch: int, span: int, count: int) -> bool:
    """Whether odd rows load each pair of fragments in reverse order, which avoids L1 bank conflicts."""
    return count % 2 == pitch % 32 == span % (16 * count) == 0


@gluon.jit
def load_tap(
    x: Im2col, corners: gl.tuple, down: gl.tensor, across: gl.tensor, within: gl.tensor, count: gl.constexpr
) -> gl.tuple:
    """Load `count` fragments of one filter tap, starting `within` words into its channels."""
    top, left, start = corners
    down, across = down * x.down.dilation, across * x.across.dilation
    at, inside = x.pointer + (start + ((down * x.across.extent + across) * x.pitch + within)), True
    if x.down.overhangs or x.across.overhangs:
        inside = (top + down).to(gl.uint32) < x.down.extent
        inside &= (left + across).to(gl.uint32) < x.across.extent
        if x.border is not None:
            at, inside = gl.where(inside, at, x.border + within), True
    loaded = ()  # type: tuple[gl.tensor, ...]
    for fragment in gl.static_range(count):
        place = fragment ^ (each_row(WORDS) & 1) if crossed(x.pitch, x.span, count) else fragment
        loaded += (gl.load(at + 16 * place, inside, 0),)
    return loaded


@gluon.jit
def load_step(x: Im2col, corners: gl.tuple, step: gl.tensor, count: gl.constexpr) -> gl.tuple:
    """Load one K step of `count` fragments, as words. Past the end of K, the values meet zero weights."""
    loaded = ()  # type: tuple[gl.tensor, ...]
    if x.span % (16 * count) == 0:
        tap, part = divide(step, x.span // (16 * count))
        down, across = divide(tap, x.across.size)
        loaded = load_tap(x, corners, down, across, part * (16 * count) + each_word(), count)
    elif x.span == 16 and count == x.across.size:
        for across in gl.static_range(count):
            loaded += load_tap(x, corners, step, across, each_word(), 1)
    else:  # each of a row's four threads finds its own tap
        for fragment in gl.static_range(count):
            quarter = (step * count + fragment) * 4 + each_word() // 4
            quarter = gl.minimum(quarter, x.down.size * x.across.size * x.span // 4 - 1)
            tap, part = divide(quarter, x.span // 4)
            down, across = divide(tap, x.across.size)
            loaded += load_tap(x, corners, down, across, part * 4 + each_word() % 4, 1)
    return loaded


@gluon.jit
def operands_of(x: Im2col, loaded: gl.tuple) -> gl.tuple:
    operands = ()  # type: tuple[gl.tensor, ...]
    for fragment in gl.static_range(len(loaded)):
        words = loaded[fragment]
        if crossed(x.pitch, x.span, len(loaded)):
            words = gl.where(each_row(WORDS) & 1 != 0, loaded[fragment ^ 1], words)
        operands += (to_operand(from_words(words)),)
    return operands
