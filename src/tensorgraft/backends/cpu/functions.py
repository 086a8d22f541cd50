"""The functions of expressions and terms, on scalars and vectors.

Those that models spend time in are minimax polynomials of fused multiply-adds, so every instruction set gives
the same bits. The rest call the C library for each lane.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tensorgraft.backends.cpu.shuffles import joined, registers
from tensorgraft.ir.expression import Operator
from tensorgraft.runtime.cpu.builder import F32, I8, I16, I32, Operand, Value
from tensorgraft.runtime.cpu.isa import Isa

GATED = "Gated"  # an operator that takes the place of a product with a sigmoid

_LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest integer in the low bits

# Coefficients, from the constant term up. Each comment gives the function, its interval and the error.
_EXP2 = 1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151281, 0.00132647272  # 2**x, |x| <= 0.5, 1e-7
_ROUGH_EXP2 = 1.0, 0.693282928, 0.242210969, 0.0550089309  # 1e-4
# log2 of the normal distribution's tail beyond x, up to 6. The error in GELU is 2e-8, or 1e-4.
_TAIL = (
    *(-1.0, -1.15110868, -0.45917123, -0.0526222131, 0.00725976641),
    *(-0.000295505707, -0.000117789442, 2.45005145e-05, -1.55792426e-06),
)
_ROUGH_TAIL = -1.0, -1.14333222, -0.484836283, -0.0287242662
_ERF = 1.12837917, -0.376126093, 0.11282838, -0.0267581558, 0.00471992816  # erf(x) / x in x * x, |x| <= 0.5
_TANH = 1.0, -0.333331484, 0.133259873, -0.0530529503, 0.0172569901  # likewise


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.f.intrinsic("fma", a, b, c)


def at_least(x: Value, bound: Operand) -> Value:
    """One instruction, which passes on a NaN in `x` but not in the bound."""
    return x.f.where(x < bound, bound, x)


def at_most(x: Value, bound: Operand) -> Value:
    return x.f.where(x > bound, bound, x)


def maximum(a: Value, b: Value) -> Value:
    return a.f.where(b.equals(b), at_least(a, b), b) if a.is_float else at_least(a, b)


def minimum(a: Value, b: Value) -> Value:
    return a.f.where(b.equals(b), at_most(a, b), b) if a.is_float else at_most(a, b)


def absolute(x: Value) -> Value:
    return x.f.intrinsic("fabs", x) if x.is_float else x.f.where(x < 0, -x, x)


def saturated(x: Value, isa: Isa, *, fits_int32: bool) -> Value:
    """Rounded to the nearest int8, with ties to even."""
    f, lanes = x.f, x.lanes
    bounded = x if fits_int32 else at_most(x, 127)  # x86 makes the least integer of any float beyond them
    whole = f.call(f"llvm.lrint.{f'v{lanes}' if lanes else ''}i32.{x.suffix}", [bounded], I32, lanes)
    if not isa.packs or lanes != 4 * isa.lanes:
        return f.intrinsic("smax", f.intrinsic("smin", whole, 127), -128).to(I8)
    # x86 packs within each 128 bits. LLVM would undo that after every pack, and once is enough.
    parts = registers(whole, isa.lanes)
    halves = [f.call(isa.packs[0], pair, I16, lanes // 2) for pair in (parts[:2], parts[2:])]
    order = [4 * segment + part for part in range(4) for segment in range(isa.lanes // 4)]
    return f.call(isa.packs[1], halves, I8, lanes).bits(I32).shuffled(order).bits(I8)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    highest = x.f.value(coefficients[-1], x.dtype)
    return functools.reduce(lambda total, each: fma(total, x, each), coefficients[-2::-1], highest)


def _exp2(x: Value, coefficients: Sequence[float] = _EXP2) -> Value:
    """For -127 <= x <= 127. The lower end gives 0."""
    shifted = x + (_ROUNDER + 127)
    return _polynomial(x - (shifted - (_ROUNDER + 127)), coefficients) * (shifted.bits(I32) << 23).bits(F32)


def exp_of_negative(x: Value) -> Value:
    """For softmax."""
    return _exp2(at_least(x * _LOG2_E, -127))


def exp(x: Value) -> Value:
    x = at_most(at_least(x, -105), 90)
    shifted = fma(x, _LOG2_E, _ROUNDER)
    rest = fma(x, _LOG2_E, _ROUNDER - shifted)
    rest = fma(x, _LOG2_E - float(np.float32(_LOG2_E)), rest)
    # In two halves, so that the result can overflow or be subnormal.
    exponent = shifted.bits(I32) - int(np.float32(_ROUNDER).view(np.int32)) + 254
    half = exponent >> 1
    return _polynomial(rest, _EXP2) * (half << 23).bits(F32) * ((exponent - half) << 23).bits(F32)


def log(x: Value) -> Value:
    f, subnormal = x.f, x < 2.0**-126
    bits = f.where(subnormal, x * 2.0**24, x).bits(I32)
    exponent = f.binary("ashr", bits - int(np.float32(math.sqrt(0.5)).view(np.int32)), 23)
    mantissa = (bits - (exponent << 23)).bits(F32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in range(1, 11, 2)])
    result = fma(f.where(subnormal, exponent - 24, exponent).to(F32), math.log(2), series)
    special = f.where(x.equals(0), f.value(-math.inf, F32), f.where(x < 0, math.nan, x))
    return f.where((x > 0) & (x < math.inf), result, special)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def _rough_exp2(x: Value, isa: Isa, *, bounded: bool) -> Value:
    """Unless x is `bounded`, a result beyond 2**100 either way is only sure to be beyond it."""
    if not isa.scale or x.lanes % isa.lanes or not x.lanes:
        return _exp2(x if bounded else at_most(at_least(x, -100), 100), _ROUGH_EXP2)
    whole = x.f.intrinsic("roundeven", x)
    pairs = zip(
        *(registers(each, isa.lanes) for each in (_polynomial(x - whole, _ROUGH_EXP2), whole)), strict=True
    )
    return joined(
        [x.f.call(isa.scale, [*pair, pair[0], "i16 -1", "i32 4"], F32, isa.lanes) for pair in pairs], x.lanes
    )


def _rough_gated(isa: Isa, x: Operand, gate: Value) -> Value:
    """`x * sigmoid(gate)`."""
    return x / (1 + _rough_exp2(gate * -_LOG2_E, isa, bounded=False))


def _odd(x: Value, near_zero: Sequence[float], beyond: Callable[[Value], Value]) -> Value:
    size = absolute(x)
    return x.f.where(
        size > 0.5, x.f.intrinsic("copysign", beyond(size), x), x * _polynomial(x * x, near_zero)
    )


def tanh(x: Value) -> Value:
    return _odd(x, _TANH, lambda size: 1 - 2 / (1 + _exp2(at_most(size, 20) * (2 * _LOG2_E))))


def erf(x: Value) -> Value:
    return _odd(x, _ERF, lambda size: fma(_exp2(_polynomial(at_most(size * 2**0.5, 6), _TAIL)), -2, 1))


def _gelu(x: Value, tail: Sequence[float] = _TAIL, exp2: Callable[[Value], Value] = _exp2) -> Value:
    size = at_most(absolute(x), 6)
    return fma(-size, exp2(_polynomial(size, tail)), at_least(x, 0))


def _gelu_tanh(x: Value, gated: Callable[[Value, Value], Value] = lambda x, gate: x * sigmoid(gate)) -> Value:
    return gated(x, x * fma(x * x, 0.07135481627260025, 1.5957691216057308))


def intrinsic(name: str) -> Callable[..., Value]:
    return lambda *operands: operands[0].f.intrinsic(name, *operands)


def library(name: str) -> Callable[..., Value]:
    """A function of the C library, in the operands' type."""

    def function(*operands: Value) -> Value:
        f, dtype = operands[0].f, operands[0].dtype
        values, symbol = f.alike(*operands), name + "f" * (dtype == F32)
        if not (lanes := values[0].lanes):
            return f.call(symbol, values, dtype)
        slots = list(map(f.slot, values))
        for slot, value in zip(slots, values, strict=True):
            slot.store(value)
        for lane in f.range(0, lanes):
            (slots[0] + lane).store(f.call(symbol, [(slot + lane).load() for slot in slots], dtype))
        return slots[0].load(lanes)

    return function


def _test(compare: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda a, b: a.f.where(compare(a, b), a.f.value(1, F32), 0)


IN_LIBRARY: tuple[Operator, ...] = (
    *("Pow", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
)
OPERATORS: Mapping[str, Callable[..., Value]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.truediv, "Fma": fma,
    "Max": maximum, "Min": minimum, "Neg": operator.neg, "Abs": absolute, "Sqrt": intrinsic("sqrt"),
    "Floor": intrinsic("floor"), "Ceil": intrinsic("ceil"), "Round": intrinsic("roundeven"),
    "Exp": exp, "Log": log, "Sigmoid": sigmoid, "Tanh": tanh, "Erf": erf,
    "Gelu": _gelu, "GeluTanh": _gelu_tanh,
    "Less": _test(operator.lt), "LessOrEqual": _test(operator.le), "Equal": _test(Value.equals),
    "Where": lambda condition, yes, no: yes.f.where(condition.equals(0), no, yes),
    **{name: library(name.lower()) for name in IN_LIBRARY},
}  # fmt: skip


def rough_operators(isa: Isa) -> Mapping[str, Callable[..., Value]]:
    """For a value that is about to be rounded to 8 bits."""
    gated = functools.partial(_rough_gated, isa)
    return {
        **OPERATORS,
        GATED: gated,
        "Sigmoid": functools.partial(gated, 1),
        "Gelu": functools.partial(_gelu, tail=_ROUGH_TAIL, exp2=lambda x: _rough_exp2(x, isa, bounded=True)),
        "GeluTanh": functools.partial(_gelu_tanh, gated=gated),
    }
