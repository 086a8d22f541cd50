"""Lets the products after a large layer or RMS normalisation read its input, and scale their own results.

The gain, the bias and the subtraction of the mean are linear, and fold into the weights. What is left is one
factor for each row, so the normalised tensor is never written. This pass runs after quantization: only 16-bit
products gain, since one in 8 bits needs its input to have a known range.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.expression import (
    RESULT,
    Apply,
    Constant,
    Expression,
    Load,
    Result,
    apply,
    constant,
    loads,
)
from tensorgraft.ir.layer import Conv, Layer, Normalise, Reduce
from tensorgraft.ir.passes.rewriting import with_result_replaced
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16, FLOAT32, Tensor, unused_name
from tensorgraft.ir.verify import verified
from tensorgraft.shapes.dim import usual

FEWEST_ELEMENTS = 1 << 22  # a smaller normalisation takes no longer than its launch
_CHANNELS = range(512, 2049)  # a shallower product is bound by its epilogue; a warp holds no longer a row

Vector = NDArray[Any] | float


def with_rows_scaled_late(program: Program) -> Program:
    tensors, writer = dict(program.tensors), dict(program.writer)
    for norm in program.layers:
        if not isinstance(norm, Normalise) or not (convs := _folded_readers(program, norm)):
            continue
        shape, x = tensors[norm.output].shape, norm.operand
        mean = apply("Mul", RESULT, 1 / tensors[norm.output].features)
        factor = apply("Div", 1, apply("Sqrt", apply("Add", mean, norm.epsilon)))
        for stem, epilogue in [("mean", mean)] * norm.centred + [("factor", factor)]:
            name = unused_name(f"{norm.output}@{stem}", tensors)
            tensors[name] = Tensor((*shape[:-1], 1), FLOAT32, None)
            writer[name] = Reduce(
                nodes=norm.nodes, output=name, operand=x if epilogue is mean else apply("Mul", x, x),
                shape=shape, axes=range(len(shape) - 1, len(shape)), kind="sum", epilogue=epilogue,
            )  # fmt: skip
            x = apply("Sub", x, Load(name))
        for conv in convs:
            scaled = apply("Fma", RESULT, Load(name), constant(conv.bias))
            finished = with_result_replaced(conv.epilogue, scaled)
            writer[conv.output] = replace(conv, bias=np.zeros_like(conv.bias), epilogue=finished)
    if writer == program.writer:
        return program
    layers = schedule(writer, program.outputs)
    tensors = {name: tensors[name] for name in (*program.inputs, *(layer.output for layer in layers))}
    return verified(replace(program, tensors=tensors, layers=layers), "scaling rows late")


def _folded_readers(program: Program, norm: Normalise) -> list[Conv]:
    """The normalisation's readers with all but its factor in their weights, or none if they cannot be."""
    tensor, affine = program.tensors[norm.output], _affine(norm.epilogue)
    if not isinstance(norm.operand, Load) or affine is None or norm.output in program.outputs:
        return []
    source = program.tensors[norm.operand.tensor]
    alike = (source.shape, source.dtype) == (tensor.shape, tensor.dtype) and tensor.dtype in (
        FLOAT16,
        BFLOAT16,
    )
    if (
        not alike
        or tensor.features not in _CHANNELS
        or usual(tensor.rows * tensor.channels) < FEWEST_ELEMENTS
    ):
        return []
    convs = [_folded(program, norm, reader, *affine) for reader in program.readers[norm.output]]
    return [replace(conv, input=norm.operand.tensor) for conv in convs if conv] if all(convs) else []


@np.errstate(over="ignore")
def _folded(program: Program, norm: Normalise, conv: Layer, gain: Vector, shift: Vector) -> Conv | None:
    if (
        not isinstance(conv, Conv)
        or not conv.is_product
        or conv.supplied
        or norm.output in loads(conv.epilogue)
    ):
        return None
    if program.tensors[conv.output].shape[:-1] != program.tensors[norm.output].shape[:-1]:
        return None
    given = conv.weight.astype(np.float32)
    exact = given * gain
    exact -= exact.mean(-1, keepdims=True) if norm.centred else 0  # so that it ignores a row's mean
    weight = exact.astype(conv.weight.dtype)
    error, size = (np.abs(each).max() for each in (weight.astype(np.float32) - exact, exact))
    if not error <= float(np.spacing(weight.dtype.type(1))) * size:
        return None
    return replace(conv, weight=weight, bias=conv.bias + (given * shift).sum((1, 2, 3), np.float32))


def _affine(epilogue: Expression) -> tuple[Vector, Vector] | None:
    """The expression as `result * gain + shift`, with a value for each channel."""
    match epilogue:
        case Result():
            return 1.0, 0.0
        case Apply("Mul" | "Add" as operator, (inner, Constant(value)) | (Constant(value), inner)):
            if value.ndim <= 1 and (found := _affine(inner)):
                gain, shift = found
                return (gain * value, shift * value) if operator == "Mul" else (gain, shift + value)
    return None
