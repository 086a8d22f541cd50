"""The convolution's epilogue: scale, side input, bias and activation, in float32 on the CPU and the GPU."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.ir.expression import RESULT, Expression, Load, Parameter, apply
from tensorgraft.ir.operators import pointwise

ACTIVATIONS: Mapping[str, pointwise.Formula] = {
    "None": lambda _, x: x,
    "Relu": pointwise.relu,
    "Relu6": lambda node, x: apply("Min", pointwise.relu(node, x), 6),
    "LeakyRelu": pointwise.leaky_relu,
    "HardSwish": pointwise.hard_swish,
    "Elu": pointwise.elu,
    "Gelu": pointwise.gelu,
    "Sigmoid": pointwise.unary,
    "Swish": pointwise.swish,
    "Tanh": pointwise.unary,
}


def epilogue(
    activation: str, slope: float, values: Mapping[str, NDArray[Any]], side: Load | None
) -> Expression:
    """The operations are in cuDNN 8's order. `values` holds the bias and the scales, by name."""
    given = {name: Parameter(value, name) for name, value in values.items()}
    total = apply("Mul", RESULT, given["conv_input_scale"])
    if side:
        total = apply("Fma", side, given["side_input_scale"], total)
    node = ir.node(activation, [], {"alpha": slope} if activation == "LeakyRelu" else {})
    return ACTIVATIONS[activation](node, apply("Add", total, given["bias"]))
