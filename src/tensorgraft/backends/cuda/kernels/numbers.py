"""Conversions and arithmetic on single elements. Generated epilogues are evaluated among these names."""

import triton
import triton.language as tl

# The interpreter runs no inline assembly, and cannot round to bfloat16 or float8 or multiply in them.
INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)

# Between 2**23 and 2**24 a float32 is an integer, held in the low bits of the mantissa.
INTEGERS = tl.constexpr(1.5 * 2**23)
INTEGERS_BITS = tl.constexpr(0x4B400000)

ROUND_AND_PACK = tl.constexpr("""{
    .reg .s32 a, b, c, d; .reg .b32 high;
    cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.s8.s32.b32 high, d, c, 0; cvt.pack.sat.s8.s32.b32 $0, b, a, high;
}""")

# Before sm_90, Triton converts to float8 through float16, which rounds twice.
PACK_FLOAT8 = tl.constexpr("""{
    .reg .b16 low, high;
    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;
    mov.b32 $0, {low, high};
}""")

# Four products of bytes, each added to a total of its own. No byte has to be unpacked.
MULTIPLY_BYTES = tl.constexpr("""{
    .reg .b32 x, a, b, c, d, p, q, r, s;
    mov.b32 x, $4; mov.b32 p, $6; mov.b32 q, $7; mov.b32 r, $8; mov.b32 s, $9;
    and.b32 a, $5, 0xFF; and.b32 b, $5, 0xFF00; and.b32 c, $5, 0xFF0000; and.b32 d, $5, 0xFF000000;
    dp4a.s32.s32 $0, x, a, p; dp4a.s32.s32 $1, x, b, q; dp4a.s32.s32 $2, x, c, r; dp4a.s32.s32 $3, x, d, s;
}""")


class Compiling:
    """What the worker is compiling for. Triton's own `target_info` asks the GPU that is present."""

    capability = 0


@triton.constexpr_function
def before_hopper() -> bool:
    return Compiling.capability < 90


@triton.jit
def real(number: tl.constexpr) -> tl.tensor:
    """A scalar. Code that Gluon kernels share cannot use `tl.full`, which needs a layout there."""
    return tl.cast(number, tl.float32)


@triton.jit
def multiply_each(x: tl.tensor, factor: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`x * factor + total`, in the type of `total`."""
    if x.dtype != tl.int8:
        total = fma(widen(x), widen(factor), total)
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
        bits = multiply_each(x, tl.cast(1, tl.int8), tl.cast(INTEGERS_BITS, tl.int32))
        x = bits.to(tl.float32, bitcast=True) - INTEGERS
    elif INTERPRETING and x.dtype == tl.float8e4nv:
        bits = x.to(tl.int8, bitcast=True).to(tl.int32)
        size = ((bits & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
        x = tl.where((bits & 0x7F) == 0x7F, float("nan"), tl.where(bits < 0, -size, size))
    return x.to(tl.float32)


@triton.jit
def interpreted_float8(x: tl.tensor) -> tl.tensor:
    """Scaled by 2**-120, a float32 has the exponent of a float8, and is subnormal when that is."""
    bits = (tl.minimum(tl.abs(x), 448.0) * 2.0**-120).to(tl.int32, bitcast=True)
    bits = tl.where(x == x, (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20, 0x7F)
    return tl.where(x < 0, bits | 0x80, bits).to(tl.int8).to(tl.float8e4nv, bitcast=True)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr, tf32: tl.constexpr) -> tl.tensor:
    """Round a float32 to nearest, ties to even. The 8-bit types saturate."""
    if dtype == tl.uint8:  # how bool is stored
        x = x != 0
    elif INTERPRETING:
        if dtype == tl.int8:
            x = (tl.clamp(x, -128.0, 127.0) + INTEGERS).to(tl.int32, bitcast=True)
        elif dtype == tl.float8e4nv:
            x = interpreted_float8(x)
        elif dtype == tl.bfloat16:
            bits = x.to(tl.int32, bitcast=True)
            x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif dtype == tl.int8:
        x = tl.inline_asm_elementwise(ROUND_AND_PACK, "=r,f,f,f,f", [x], tl.int8, is_pure=True, pack=4)
    elif dtype == tl.float8e4nv and before_hopper():
        x = tl.inline_asm_elementwise(PACK_FLOAT8, "=r,f,f,f,f", [x], tl.int8, is_pure=True, pack=4)
        x = x.to(tl.float8e4nv, bitcast=True)
    elif tf32:
        x = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,f", [x], tl.float32, True, pack=1)
    return x.to(dtype)


@triton.jit
def multiply_add(left: tl.tensor, right: tl.tensor, total: tl.tensor, tf32: tl.constexpr) -> tl.tensor:
    if INTERPRETING and (left.dtype == tl.bfloat16 or left.dtype == tl.float8e4nv):
        left, right = widen(left), widen(right)
    return tl.dot(left, right, total, input_precision="tf32" if tf32 else "ieee", out_dtype=total.dtype)


@triton.jit
def gather(pointer: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    offset, mask = tl.broadcast(offset, mask)
    return widen(tl.load(pointer + offset, mask, 0.0))


@triton.jit
def load_element(pointer: tl.tensor, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As `gather`, in the stored type."""
    offset, mask = tl.broadcast(offset, mask)
    return tl.load(pointer + offset, mask, 0)


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of integers, truncated. Dividing by 0 is undefined in LLVM, and gives 0 here."""
    return tl.where(b == 0, b, a // (b | (b == 0).to(b.dtype)))


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a % (b | (b == 0).to(b.dtype))


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b + c`, rounded once. Saying so keeps the answer from depending on what the compiler fuses."""
    a, b = tl.broadcast(a, b)
    a, c = tl.broadcast(a, c)
    a, b = tl.broadcast(a, b)
    if INTERPRETING:  # it would round the product
        a, b, c = a.to(tl.float64), b.to(tl.float64), c.to(tl.float64)
    return tl.fma(a, b, c).to(tl.float32)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def approx_tanh(x: tl.tensor) -> tl.tensor:
    """One instruction, right to 5e-4."""
    if INTERPRETING:
        value = 2 / (1 + tl.exp(-2 * x)) - 1
    else:
        value = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, pack=1)
    return value


@triton.jit
def approx_sigmoid(x: tl.tensor) -> tl.tensor:
    return fma(approx_tanh(x * 0.5), real(0.5), real(0.5))


@triton.jit
def approx_swish(x: tl.tensor) -> tl.tensor:
    half = x * 0.5
    return fma(half, approx_tanh(half), half)


@triton.jit
def twice_gelu(x: tl.tensor, linear: tl.constexpr, cubic: tl.constexpr) -> tl.tensor:
    """`x * (1 + tanh(linear * x + cubic * x**3))`."""
    return fma(x, approx_tanh(x * fma(x * x, real(cubic), real(linear))), x)


@triton.jit
def accurate_gelu(
    x: tl.tensor, linear: tl.constexpr, cubic: tl.constexpr, quintic: tl.constexpr
) -> tl.tensor:
    """Half of `twice_gelu` with one more term, and a tanh that is right to float32's last few bits."""
    base_2: tl.constexpr = -2 * 1.4426950408889634
    square = x * x
    if quintic == 0:
        slope = real(cubic * base_2)
    else:  # the polynomial turns back beyond this, where tanh has long been 1
        square = tl.minimum(square, 36.0)
        slope = fma(square, real(quintic * base_2), real(cubic * base_2))
    return logistic_part(x, x * fma(square, slope, real(linear * base_2)))


@triton.jit
def accurate_swish(x: tl.tensor) -> tl.tensor:
    return logistic_part(x, x * -1.4426950408889634)


@triton.jit
def logistic_part(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """`x / (1 + 2**exponent)`, right to float32's last few bits."""
    divisor = 1 + tl.exp2(exponent)
    if INTERPRETING:
        value = x / divisor
    else:
        value = x * tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, 1
        )
    return value
