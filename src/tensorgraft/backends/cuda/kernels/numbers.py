"""Conversions and arithmetic on single elements. Generated epilogues are evaluated among these names."""

import triton
import triton.language as tl

# The interpreter runs no inline assembly, and cannot round to bfloat16 or multiply in it.
INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)

# Between 2**23 and 2**24 a float32 is an integer, held in the low bits of the mantissa.
INTEGERS = tl.constexpr(1.5 * 2**23)
INTEGERS_BITS = tl.constexpr(0x4B400000)

ROUND_AND_PACK = tl.constexpr("""{
    .reg .s32 a, b, c, d; .reg .b32 high;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.s8.s32.b32 high, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, high;
}""")

# Four products of bytes, each added to a total of its own. No byte has to be unpacked.
MULTIPLY_BYTES = tl.constexpr("""{
    .reg .b32 x, a, b, c, d, p, q, r, s;
    mov.b32 x, $4; mov.b32 p, $6; mov.b32 q, $7; mov.b32 r, $8; mov.b32 s, $9;
    and.b32 a, $5, 0xFF; and.b32 b, $5, 0xFF00; and.b32 c, $5, 0xFF0000; and.b32 d, $5, 0xFF000000;
    dp4a.s32.s32 $0, x, a, p; dp4a.s32.s32 $1, x, b, q; dp4a.s32.s32 $2, x, c, r; dp4a.s32.s32 $3, x, d, s;
}""")


@triton.jit
def multiply_each(x: tl.tensor, factor: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`x * factor + total`, in the type of `total`."""
    if x.dtype != tl.int8:
        total = fma(x.to(tl.float32), factor.to(tl.float32), total)
    elif INTERPRETING:
        total += x.to(tl.int32) * factor.to(tl.int32)
    else:
        operands: tl.constexpr = "=r,=r,=r,=r,r,r,r,r,r,r"
        total = tl.inline_asm_elementwise(
            MULTIPLY_BYTES, operands, [x, factor, total], tl.int32, True, pack=4
        )
    return total


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """A stored value as float32."""
    if x.dtype == tl.int8:
        # The conversion instruction for bytes has a quarter of the throughput of these two.
        bits = multiply_each(x, tl.full(x.shape, 1, tl.int8), tl.full(x.shape, INTEGERS_BITS, tl.int32))
        x = bits.to(tl.float32, bitcast=True) - INTEGERS
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr, tf32: tl.constexpr) -> tl.tensor:
    """Round a float32 to nearest, ties to even. Integers saturate."""
    if dtype == tl.uint8:  # how bool is stored
        x = x != 0
    elif INTERPRETING:
        if dtype == tl.int8:
            x = (tl.clamp(x, -128.0, 127.0) + INTEGERS).to(tl.int32, bitcast=True)
        elif dtype == tl.bfloat16:
            bits = x.to(tl.int32, bitcast=True)
            x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif dtype == tl.int8:
        x = tl.inline_asm_elementwise(ROUND_AND_PACK, "=r,f,f,f,f", [x], tl.int8, is_pure=True, pack=4)
    elif tf32:
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, pack=1)
    return x.to(dtype)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, tf32: tl.constexpr) -> tl.tensor:
    if INTERPRETING and left.dtype == tl.bfloat16:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="tf32" if tf32 else "ieee", out_dtype=total.dtype)


@triton.jit
def gather(pointer: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    offset, mask = tl.broadcast(offset, mask)
    return widen(tl.load(pointer + offset, mask, 0.0))


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b + c`, rounded once. Saying so keeps the answer from depending on what the compiler fuses."""
    a, b = tl.broadcast(a, b)
    a, c = tl.broadcast(a, c)
    if INTERPRETING:  # it would round the product
        a, b, c = a.to(tl.float64), b.to(tl.float64), c.to(tl.float64)
    return tl.fma(a, tl.broadcast_to(b, a.shape), c).to(tl.float32)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def rough_sigmoid(x: tl.tensor) -> tl.tensor:
    """Right to 3e-4, in half the time."""
    if INTERPRETING:
        value = tl.sigmoid(x)
    else:
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x * 0.5], tl.float32, True, pack=1
        )
        value = fma(tanh, tl.full((), 0.5, tl.float32), tl.full((), 0.5, tl.float32))
    return value
