"""Pointwise operators in their tensors' own types."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.nodes import constant
from tensorgraft.ir import terms
from tensorgraft.ir.expression import Load
from tensorgraft.ir.indexing.formulas import typed
from tensorgraft.ir.indexing.indexer import Array, Indexer, indexes, type_of
from tensorgraft.ir.operators import logic  # noqa: F401  it fills the table of formulas
from tensorgraft.ir.operators.pointwise import FORMULAS
from tensorgraft.ir.operators.table import Unsupported, axis_of, operand
from tensorgraft.ir.terms import BOOL, FLOAT64, INT32, Call, DType, Function, Term, call, term, where

_BITWISE: dict[str, Function] = {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor"}


@indexes(*FORMULAS)
def formula(g: Indexer, node: ir.Node) -> None:
    arrays = g.inputs()
    built = FORMULAS[node.op_type](node, *(Load(str(index)) for index in range(len(arrays))))
    dtype = INT32 if arrays[-1].dtype == BOOL else arrays[-1].dtype
    g.output(lambda *at: typed(built, [array.broadcast(at) for array in arrays], dtype))


@indexes("Cast", "CastLike")
def convert(g: Indexer, node: ir.Node) -> None:
    g.output(g.input(0).element)


@indexes("BitCast")
def reinterpret(g: Indexer, node: ir.Node) -> None:
    """Not to or from bool."""
    x, old, new = g.input(0), type_of(operand(node, 0)), type_of(node.outputs[0])
    if BOOL in (old, new) and old != new:
        raise Unsupported("the bits of a truth value")
    g.output(lambda *at: Call(new, "Bits", (Call(old, "Cast", (x[at],)),)).to(terms.computed_in(new)))


@indexes("Pow")
def power(g: Indexer, node: ir.Node) -> None:
    x, exponent = g.inputs()
    dtype = x.dtype if x.dtype.kind == "f" else FLOAT64
    if x.dtype.kind == "f" or exponent.dtype.kind == "f":
        g.output(
            lambda *at: _whole(call("Pow", x.broadcast(at).to(dtype), exponent.broadcast(at).to(dtype)), x)
        )
        return
    known = constant(node.inputs[1])
    bits = 6 if known is None or known.min() < 0 else min(int(known.max()).bit_length(), 6)

    def element(*at: Term) -> Term:
        """By repeated squaring. With any base but 0, 1 and -1, an exponent of 64 overflows."""
        base, count = x.broadcast(at), exponent.broadcast(at).to(np.int64)
        result, square = term(1, x.dtype), base
        for bit in range(bits):
            result, square = where(count & 1 << bit, result * square, result), square * square
        vanishes = ((count < 0) & ~call("Abs", base).equals(1)) | ((count > 0) & base.equals(0))
        return where(vanishes, 0, result)

    g.output(element)


def _whole(value: Term, like: Array) -> Term:
    """CUDA's `pow` may be an ulp short of a whole result, which a cast to an integer would then lose."""
    return value if like.dtype.kind == "f" else value * (1 + 2.0**-51)


@indexes("Mod")
def remainder(g: Indexer, node: ir.Node) -> None:
    x, y = g.inputs()

    def element(*at: Term) -> Term:
        rest = x.broadcast(at) % (divisor := y.broadcast(at))
        if node.attributes.get_int("fmod", 0) or x.dtype.kind == "u":
            return rest
        signed_zero = where(divisor < 0, -term(0, x.dtype), 0)
        return where(rest.equals(0), signed_zero, where((rest < 0) ^ (divisor < 0), rest + divisor, rest))

    g.output(element)


@indexes(*_BITWISE, "BitwiseNot")
def bitwise(g: Indexer, node: ir.Node) -> None:
    x, *other = g.inputs()
    g.output(
        lambda *at: call(_BITWISE[node.op_type], x.broadcast(at), other[0].broadcast(at)) if other else ~x[at]
    )


@indexes("BitShift")
def shift(g: Indexer, node: ir.Node) -> None:
    (x, y), left = g.inputs(), node.attributes.get_string("direction") == "LEFT"

    def element(*at: Term) -> Term:
        value, count, last = x.broadcast(at), y.broadcast(at), 8 * x.dtype.itemsize - 1
        shifted = call("ShiftLeft" if left else "ShiftRight", value, count & last)
        emptied = (
            where(value < 0, term(-1, x.dtype), 0) if x.dtype.kind == "i" and not left else term(0, x.dtype)
        )
        return where((count >= 0) & (count <= last), shifted, emptied)

    g.output(element)


@indexes("BatchNormalization")
def batch_normalization(g: Indexer, node: ir.Node) -> None:
    """Not in training mode."""
    if node.attributes.get_int("training_mode", 0):
        raise Unsupported("training mode")
    (x, *statistics), epsilon = g.inputs(), node.attributes.get_float("epsilon", 1e-5)

    def element(*at: Term) -> Term:
        gain, bias, mean, variance = (array.broadcast(at[1:2]) for array in statistics)
        return (x[at] - mean) / call("Sqrt", variance + epsilon) * gain + bias

    g.output(element)


@indexes("QuantizeLinear", "DequantizeLinear")
def linear_quantization(g: Indexer, node: ir.Node) -> None:
    """Integers of 8 bits or more."""
    x, scale, zero, dtype = g.input(0), g.input(1), g.optional(2), type_of(node.outputs[0])
    block = node.attributes.get_int("block_size", 0)

    def parameter(array: Array, at: Sequence[Term]) -> Term:
        if all(size == 1 for size in array.shape):
            return array.broadcast(())
        axis = axis_of(node, 1)
        return array[[i // block if a == axis else i for a, i in enumerate(at)]] if block else array[at[axis]]

    def element(*at: Term) -> Term:
        offset, step = parameter(zero, at).to(INT32) if zero else term(0), parameter(scale, at)
        if node.op_type == "DequantizeLinear":
            return (x[at].to(INT32) - offset) * step
        return saturated(call("Round", (x[at] / step).to(type_of(operand(node, 1)))) + offset, dtype)

    g.output(element)


def saturated(value: Term, dtype: DType) -> Term:
    return terms.clip(value, np.iinfo(dtype).min, np.iinfo(dtype).max)
