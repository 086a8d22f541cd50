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
from onnxscript import optimizer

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


def _slice(x: Any, starts: Any, ends: Any, *_: Any) -> Any:
    """Of channels, as `Split` and `Concat` are."""
    return x[..., starts[0] : ends[0]]


def _pad(x: Any, pads: Any, *_: Any, **__: Any) -> Any:
    return jnp.pad(x, pads.reshape(2, 4).T[[0, 2, 3, 1]])


def _normalise(x: Any, scale: Any, bias: Any, mean: Any, variance: Any, epsilon: float, **_: Any) -> Any:
    return (x - mean) * (scale * lax.rsqrt(variance + epsilon)) + bias


_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": jnp.add,
    "BatchNormalization": _normalise,
    "Clip": jnp.clip,
    "Concat": lambda *parts, **_: jnp.concatenate(parts, -1),
    "Conv": _conv,
    "Gemm": lambda x, weight, bias, **_: x @ weight.T + bias,
    "GlobalAveragePool": _mean,
    "HardSigmoid": lambda x, **_: jax.nn.hard_sigmoid(x),
    "HardSwish": jax.nn.hard_swish,
    "Identity": lambda x: x,
    "LeakyRelu": lambda x, alpha: jax.nn.leaky_relu(x, alpha),
    "MaxPool": _max_pool,
    "Mul": jnp.multiply,
    "Pad": _pad,
    "ReduceMean": _mean,
    "Relu": jax.nn.relu,
    "Reshape": lambda x, *_, **__: x.reshape(len(x), -1),
    "Sigmoid": jax.nn.sigmoid,
    "Slice": _slice,
    "Split": lambda x, sizes, **_: jnp.split(x, np.cumsum(sizes)[:-1], -1),
}


def _placed(array: Any) -> Any:
    return jnp.asarray(np.float16(array.transpose(0, 2, 3, 1) if array.ndim == 4 else array))


def build(onnx: Path, images: Any) -> Callable[[], Any]:
    """The compiled model, applied to these images."""
    model = ir.load(onnx)
    model.graph.inputs[0].shape = ir.Shape(images.shape)
    optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=lambda _: True)
    graph = optimizer.optimize(model).graph  # with every constant as an initializer
    constants = {name: value.const_value.numpy() for name, value in graph.initializers.items()}
    weights = {
        name: _placed(array) for name, array in constants.items() if array.ndim and array.dtype.kind == "f"
    }

    def forward(weights: dict[str, Any], x: Any) -> Any:
        values = {name: array if array.ndim else array.item() for name, array in constants.items()}
        values |= {**weights, graph.inputs[0].name: x}
        for node in graph:
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            operands = (values[each.name] for each in node.inputs if each)
            result = _OPERATORS[node.op_type](*operands, **attributes)
            results = result if isinstance(result, list) else [result]
            values |= {output.name: each for output, each in zip(node.outputs, results, strict=True)}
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
