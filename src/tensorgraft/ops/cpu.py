"""The fused convolution on the CPU: ONNX Runtime accumulates, and NumPy applies the GPU's epilogue."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from tensorgraft.ir import reference
from tensorgraft.ir.expression import Load
from tensorgraft.ir.layer import Window
from tensorgraft.ops.epilogue import epilogue
from tensorgraft.ops.layouts import Layout
from tensorgraft.ops.problem import Problem
from tensorgraft.ops.programs import tensor
from tensorgraft.runtime import host

_SESSIONS = 8  # each has threads of its own
_BLOCK = 1 << 15  # elements whose epilogue runs within the CPU's cache
_ZERO = np.array(128, np.uint8)


def run(problem: Problem, operands: Mapping[str, Any]) -> NDArray[Any]:
    data, channels = problem.data_layout, problem.output[-1]
    images, weights = (
        _channels_last(operands["conv_input"], data),
        _channels_last(operands["filter"], problem.filter_layout),
    )
    values = {name: np.asarray(operands[name], np.float32) for name, *_ in problem.parameters}
    expression = epilogue(problem.activation, problem.slope, values, Load("side") if problem.side else None)
    sums = _accumulate(problem, images, weights)
    rows = sums.reshape(-1, channels)
    sides = {"side": _channels_last(operands["side_input"], data).reshape(rows.shape)} if problem.side else {}
    output, stored = np.empty(rows.shape, problem.dtype), tensor("output", problem.output, problem)
    step = max(_BLOCK // channels, 1)
    with np.errstate(all="ignore"):
        for block in (slice(start, start + step) for start in range(0, len(rows), step)):
            loaded = {name: side[block].astype(np.float32) for name, side in sides.items()}
            real = reference.evaluate(expression, rows[block].astype(np.float32), loaded)
            output[block] = reference.encode(real, stored)
    return np.ascontiguousarray(output.reshape(data.split(sums.shape)).transpose(data.inverse))


def _channels_last(array: NDArray[Any], layout: Layout) -> NDArray[Any]:
    return array.transpose(layout.order).reshape(layout.plain(array.shape))


def _accumulate(problem: Problem, images: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
    """The accumulators in NHWC, from NHWC images and OHWI weights. Integer ones are exact."""
    arrays = {"x": images.transpose(0, 3, 1, 2), "w": weights.transpose(0, 3, 1, 2)}
    integer = problem.dtype == "int8"
    if integer:
        # U8S8 products saturate on CPUs without VNNI. U8U8 products never do.
        feeds = {
            name: np.bitwise_xor(array.view(np.uint8), _ZERO, order="C") for name, array in arrays.items()
        }
        feeds["zero"] = _ZERO
    else:
        feeds = {name: np.ascontiguousarray(array, np.float32) for name, array in arrays.items()}
    sums: NDArray[Any] = host.run(_session(integer, problem.window, problem.groups), feeds)[0]
    return sums.transpose(0, 2, 3, 1)


@functools.lru_cache(_SESSIONS)
def _session(integer: bool, window: Window, groups: int) -> Any:
    operator, inputs = ("ConvInteger", ["x", "w", "zero", "zero"]) if integer else ("Conv", ["x", "w"])
    given, summed = (TensorProto.UINT8, TensorProto.INT32) if integer else (TensorProto.FLOAT,) * 2
    pads = window.before + window.after
    node = helper.make_node(
        operator, inputs, ["y"], strides=window.stride, dilations=window.dilation, pads=pads, group=groups
    )
    graph = helper.make_graph(
        [node],
        "convolution",
        [helper.make_tensor_value_info(name, given, None) for name in dict.fromkeys(inputs)],
        [helper.make_tensor_value_info("y", summed, None)],
    )
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    return host.session(model.SerializeToString())
