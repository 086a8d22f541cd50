"""A short test of the compiler and kernels on one device, against unoptimised ONNX Runtime."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from tensorgraft.compiler.compile import compile
from tensorgraft.runtime import host
from tensorgraft.runtime.device import Device

# A convolutional stem and an attention block, which between them use the main kernels.
_MODEL = """
<ir_version: 10, opset_import: ["": 20]>
self_test (float[batch, 32, 16, 16] x) => (float[batch, 64, 64] y) <int64[3] flat = {0, 64, 64}> {
    stem = Conv <pads = [1, 1, 1, 1]> (x, stem_weight)
    active = Relu(stem)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
    mixed = Conv <pads = [1, 1, 1, 1], group = 64> (pooled, depthwise_weight)
    planes = Reshape(mixed, flat)
    tokens = Transpose <perm = [0, 2, 1]> (planes)
    normal = LayerNormalization(tokens, gain)
    queries = MatMul(normal, query_weight)
    keys = Transpose <perm = [0, 2, 1]> (normal)
    scores = MatMul(queries, keys)
    attention = Softmax(scores)
    attended = MatMul(attention, normal)
    projected = MatMul(attended, output_weight)
    y = Add(projected, normal)
}
"""
_WEIGHTS = {  # the shape and standard deviation of each
    "stem_weight": ((64, 32, 3, 3), 0.06),
    "depthwise_weight": ((64, 1, 3, 3), 0.3),
    "gain": ((64,), 1.0),
    "query_weight": ((64, 64), 0.02),
    "output_weight": ((64, 64), 0.125),
}
_TOLERANCES = {"fp32": 0.005, "fp16": 0.01, "int8": 0.08}  # FP32 products run in TF32 on a GPU


@dataclass(frozen=True)
class Outcome:
    precision: str
    passed: bool
    detail: str


def self_test(device: Device) -> Iterator[Outcome]:
    """Build and run a small model in each of the device's main precisions."""
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(_MODEL)
    for name, (shape, deviation) in _WEIGHTS.items():
        weight = random.normal(0, deviation, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    calibration, x = np.split(random.standard_normal((35, 32, 16, 16), np.float32), [32])
    (expected,) = host.session(model.SerializeToString(), optimise=False).run({"x": x})

    for precision, tolerance in _TOLERANCES.items():
        if precision == "fp16" and device.kind == "cpu":
            continue
        options: dict[str, Any] = {"precision": precision, "device": str(device), "check": False}
        if device.gpu:
            options["target"] = device.target  # the shipped tactics, with no autotuning
        if precision == "int8":
            options["calibration"] = calibration
        try:
            with compile(model, x, fallback=False, **options) as engine:
                error = _relative_error(expected, engine(x))
        except Exception as failure:  # whatever it is, the report is what the user came for
            yield Outcome(precision, False, f"{type(failure).__name__}: {failure}")
        else:
            yield Outcome(precision, error <= tolerance, f"relative error {error:.2g}, limit {tolerance}")


def _relative_error(expected: NDArray[Any], actual: NDArray[Any]) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
