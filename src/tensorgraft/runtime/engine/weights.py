"""The weights of the ONNX models in an engine file: the recipe's float model, and the host's parts.

Each large tensor becomes a member of its own, so that one which several models hold is stored once, and can
be mapped. A float32 tensor that only the recipe holds is packed: exactly, or in a lean file after rounding.
"""

import hashlib
import io
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorgraft.runtime.device import CPU
from tensorgraft.runtime.engine import vectors
from tensorgraft.runtime.engine.contents import Built, Contents, plans
from tensorgraft.runtime.engine.rounding import Rounder
from tensorgraft.runtime.plan import Plan
from tensorgraft.runtime.variant import Blob, HostModel

MODEL = "model.onnx"  # among a recipe's files
_EXACT, _ROUNDED = ".exact", ".rounded"  # endings of the names of packed tensors

_LEAST_APART = 1 << 14  # bytes in a tensor; ONNX Runtime needs shapes and axes inside the model
# The fewest rounding steps in one standard deviation of a weight. INT8 with a scale a row has about 32.
_STEPS = {"int8": 40, "fp8": 40, "bf16": 2048, "fp16": 2048, "tf32": 2048}


def stored(contents: Contents, *, lean: bool) -> Contents:
    """The contents as they are written."""
    built = tuple(_with_weights_apart(item) for item in contents.built)
    files = dict(unpacked(contents.recipe_files, None) if lean else contents.recipe_files)
    if len(files.get(MODEL, b"")) < _LEAST_APART and not any(name.startswith("weights/") for name in files):
        return replace(contents, built=built)
    proto, apart = _apart(files[MODEL], files)
    files |= {MODEL: proto.SerializeToString(deterministic=True), **apart}
    steps = (step for item in built for step in item.variant.steps if isinstance(step, HostModel))
    hosted = {_digest(blob) for step in steps for blob in step.weights.values()}
    fineness, rounder = _fineness(proto, built) if lean else {}, Rounder(_lasting(built) if lean else ())
    for tensor in proto.graph.initializer:
        name = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
        if tensor.data_type == tensor.FLOAT and name in files and _digest(files[name]) not in hosted:
            values = np.frombuffer(files.pop(name), np.float32).reshape(tuple(tensor.dims))
            if tensor.name in fineness and values.ndim > 1 and np.isfinite(values).all():
                files[name + _ROUNDED] = rounder.round(values, fineness[tensor.name])
            else:
                files[name + _EXACT] = vectors.pack(values.ravel())
    return replace(contents, built=built, recipe_files=dict(sorted(files.items())))


def _lasting(built: Sequence[Built]) -> list[Plan]:
    """The plans that rounded weights may refer to. A CPU's are replaced on another processor."""
    return plans(item for item in built if item.target != CPU.target)


def unpacked(files: Mapping[str, Blob], rounder: Rounder | None) -> Iterator[tuple[str, Blob]]:
    """A recipe's files as it wrote them, apart from any rounding, which takes a `rounder` to restore."""
    for name, data in files.items():
        if name.endswith(_EXACT):
            yield name.removesuffix(_EXACT), vectors.unpack(io.BytesIO(data), np.float32).tobytes()
        elif name.endswith(_ROUNDED) and rounder:
            yield name.removesuffix(_ROUNDED), rounder.restore(data).tobytes()
        else:
            yield name, data


def is_lean(files: Collection[str]) -> bool:
    return any(name.endswith(_ROUNDED) for name in files)


def _with_weights_apart(built: Built) -> Built:
    def host(model: HostModel) -> HostModel:
        if len(model.onnx) < _LEAST_APART:
            return model
        proto, apart = _apart(model.onnx, model.weights)
        return replace(
            model, onnx=proto.SerializeToString(deterministic=True), weights={**model.weights, **apart}
        )

    steps = tuple(host(step) if isinstance(step, HostModel) else step for step in built.variant.steps)
    return built._replace(variant=replace(built.variant, steps=steps))


def _apart(model: Blob, taken: Collection[str]) -> tuple[Any, dict[str, Blob]]:
    """The model with its large initializers as external data, and that data by location."""
    import onnx  # only saving needs it

    proto, weights = onnx.ModelProto.FromString(bytes(model)), dict[str, Blob]()
    for tensor in proto.graph.initializer:
        if len(data := tensor.raw_data) >= _LEAST_APART:
            location = f"weights/{len(taken) + len(weights)}"
            onnx.external_data_helper.set_external_data(tensor, location, 0, len(data))
            tensor.ClearField("raw_data")
            weights[location] = data
    return proto, weights


def _fineness(proto: Any, built: Sequence[Built]) -> dict[str, float]:
    """How finely to round each weight that the builds compute with in under 32 bits.

    Every layer's error counts about alike, and a bit costs least in a small tensor, so those get more steps.
    An 8-bit engine's embedding tables are rounded as its other weights are.
    """
    steps: dict[str, list[int | None]] = {}
    for summary in (item.summary for item in built):
        precisions = {node: layer.precision for layer in summary.layers for node in layer.nodes}
        for node in proto.graph.node:
            is_table = node.op_type == "Gather" and node.name in precisions
            precision = summary.precision if is_table else precisions.get(node.name, "")
            for name in node.input:
                steps.setdefault(name, []).append(_STEPS.get(precision))
    sizes = {
        tensor.name: math.prod(tensor.dims)
        for tensor in proto.graph.initializer
        if tensor.external_data and None not in steps.get(tensor.name, [None])
    }
    typical = math.exp(sum(size * math.log(size) for size in sizes.values()) / (sum(sizes.values()) or 1))
    return {
        name: max(filter(None, steps[name])) * math.sqrt(max(typical / size, 1))
        for name, size in sizes.items()
    }


def _digest(data: Blob) -> bytes:
    return hashlib.sha256(data).digest()
