"""Packing four INT8 pixels of one channel into a word, and the dp4a dot product of two such words."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.kernels.numbers import INTERPRETING, ROUND_AND_PACK, narrow

# Each input holds four channels of one pixel, and each output one channel of every pixel.
FROM_THREE = tl.constexpr("""{
    .reg .b32 p, q, r;
    prmt.b32 p, $4, $5, 0x5140; prmt.b32 q, $4, $5, 0x7362; mov.b32 r, $6;
    prmt.b32 $0, p, r, 0x4410; prmt.b32 $1, p, r, 0x5532;
    prmt.b32 $2, q, r, 0x6610; prmt.b32 $3, q, r, 0x7732;
}""")
FROM_FOUR = tl.constexpr("""{
    .reg .b32 p, q, r, s;
    prmt.b32 p, $4, $5, 0x5140; prmt.b32 q, $4, $5, 0x7362;
    prmt.b32 r, $6, $7, 0x5140; prmt.b32 s, $6, $7, 0x7362;
    prmt.b32 $0, p, r, 0x5410; prmt.b32 $1, p, r, 0x7632;
    prmt.b32 $2, q, s, 0x5410; prmt.b32 $3, q, s, 0x7632;
}""")


@triton.jit
def to_word(values: tl.tuple) -> tl.tensor:
    """Three or four int8 values, the first in the lowest byte. Of three, the last is repeated."""
    if INTERPRETING:
        word = tl.zeros(values[0].shape, tl.int32)
        for i in tl.static_range(4):
            word |= (values[min(i, len(values) - 1)].to(tl.int32) & 255) << 8 * i
    elif len(values) == 3:
        word = tl.inline_asm_elementwise(FROM_THREE, "=r,=r,=r,=r,r,r,r", values, tl.int32, True, pack=4)
    else:
        word = tl.inline_asm_elementwise(FROM_FOUR, "=r,=r,=r,=r,r,r,r,r", values, tl.int32, True, pack=4)
    return word


@triton.jit
def round_to_word(values: tl.tuple) -> tl.tensor:
    """As `to_word`, for float32 values that are first rounded to int8."""
    if INTERPRETING:
        word = to_word([narrow(value, tl.int8, False) for value in values])
    else:
        four = values[0], values[1], values[2], values[len(values) - 1]
        word = tl.inline_asm_elementwise(ROUND_AND_PACK, "=r,f,f,f,f", four, tl.int32, True, pack=1)
    return word


@triton.jit
def dp4a(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` plus the dot product of the four bytes of `a` and `b`."""
    if INTERPRETING:
        for i in tl.static_range(4):
            total += (a << 24 - 8 * i >> 24) * (b << 24 - 8 * i >> 24)
    else:
        total = tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, total], tl.int32, True, pack=1
        )
    return total
