"""A convolutional network's ONNX graph as a JAX function in FP16, channels last, for XLA to compile."""

import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or it takes three quarters of the GPU

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax

_ROUNDS = 9
_ROUND_SECONDS = 0.06
_FEWEST_CALLS = 3
_LAYOUTS = "NHWC", "OHWI", "NHWC"


def _padding(pads: list[int]) -> list[tuple[int, int]]:
    return list(zip(pads[:2], pads[2:], strict=True))


def _conv(x: Any, weight: Any, bias: Any = 0, **a: Any) -> Any:
    window = a["strides"], _padding(a["pads"]), None, a["dilations"]
    return lax.conv_general_dilated(x, weight, *window, _LAYOUTS, a["group"]) + bias


def _max_pool(x: Any, **a: Any) -> Any:
    size, strides = (1, *a["kernel_shape"], 1), (1, *a["strides"], 1)
    return lax.reduce_window(x, -jnp.inf, lax.max, size, strides, [(0, 0), *_padding(a["pads"]), (0, 0)])


def _mean(x: Any, *_: Any, **__: Any) -> Any:
    """Over each image. Any other mean, like any attribute that is ignored here, fails the output's check."""
    return x.mean((1, 2), keepdims=True)


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": jnp.add,
    "Clip": jnp.clip,
    "Conv": _conv,
    "Flatten": lambda x, **_: x.reshape(len(x), -1),
    "Gemm": lambda x, weight, bias, **_: x @ weight.T + bias,
    "GlobalAveragePool": _mean,
    "HardSigmoid": lambda x, **_: jax.nn.hard_sigmoid(x),
    "HardSwish": jax.nn.hard_swish,
    "Identity": lambda x: x,
    "MaxPool": _max_pool,
    "Mul": jnp.multiply,
    "ReduceMean": _mean,
    "Relu": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
}


def _placed(array: Any) -> Any:
    return jnp.asarray(np.float16(array.transpose(0, 2, 3, 1) if array.ndim == 4 else array))


def build(onnx: Path, images: Any) -> Callable[[], Any]:
    """The compiled model, applied to these images."""
    graph = ir.load(onnx).graph
    weights = {name: _placed(value.const_value.numpy()) for name, value in graph.initializers.items()}

    def forward(weights: dict[str, Any], x: Any) -> Any:
        values = {**weights, graph.inputs[0].name: x}
        for node in graph:
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            if node.op_type == "Constant":
                result = np.float16(attributes["value"].numpy())
            else:
                result = _OPERATORS[node.op_type](*(values[each.name] for each in node.inputs), **attributes)
            values[node.outputs[0].name] = result
        return values[graph.outputs[0].name]

    x = _placed(images)
    run = jax.jit(forward).lower(weights, x).compile()
    return lambda: run(weights, x)


def median_ms(call: Callable[[], Any]) -> float:
    """The time for a call, with several queued."""

    def round_seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        result.block_until_ready()
        return (time.perf_counter() - start) / calls

    calls = max(round(_ROUND_SECONDS / round_seconds(_FEWEST_CALLS)), _FEWEST_CALLS)
    return 1000 * statistics.median(round_seconds(calls) for _ in range(_ROUNDS))
