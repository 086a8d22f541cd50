"""Models, and parts of them, as bytes. Protobuf holds only 2 GiB, so a large model's weights stay apart."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from tensorgraft.errors import ModelError
from tensorgraft.files import replacing
from tensorgraft.frontends.weights import from_raw
from tensorgraft.graph.nodes import reads
from tensorgraft.runtime.variant import Blob, HostModel

MOST_INLINE = 1 << 30  # bytes of weights in one message
LEAST_APART = 1 << 14  # bytes in a tensor; ONNX Runtime needs shapes and axes at hand
_ALIGNMENT = 1 << 16  # of tensors in a data file, so that they can be mapped


def whole(model: ir.Model) -> HostModel:
    weights: dict[str, Blob] = {}
    if apart := _apart(list(model.graph.initializers.values()), weights):
        model = model.clone()
        for name, tensor in apart.items():
            model.graph.initializers[name].const_value = tensor
    data = _encode(ir.serde.serialize_model(model))
    return HostModel(_names(model.graph.inputs), _names(model.graph.outputs), data, weights)


def extract(
    model: ir.Model, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> HostModel:
    """Some of a model's nodes as a model of their own, with every constant they read."""
    constants = list(
        dict.fromkeys(value for node in nodes for value in reads(node) if value.is_initializer())
    )
    weights: dict[str, Blob] = {}
    apart = _apart(constants, weights)
    inline = [value for value in constants if value.name not in apart]
    view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=inline, name="part")
    opsets = [onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items()]
    proto = onnx.ModelProto(ir_version=model.ir_version, opset_import=opsets)
    ir.serde.serialize_graph_into(proto.graph, view)  # type: ignore[arg-type]
    proto.graph.initializer.extend(map(ir.serde.serialize_tensor, apart.values()))
    del proto.graph.value_info[:]
    return HostModel(_names(inputs), _names(outputs), _encode(proto), weights)


def from_bytes(data: bytes, weights: Mapping[str, Blob] | None = None) -> ir.Model:
    """The model shares the memory of `weights`."""
    model = ir.serde.deserialize_model(onnx.ModelProto.FromString(data))
    for value in model.graph.initializers.values():
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            value.const_value = from_raw((weights or {})[str(tensor.location)], tensor)
    return model


def save(model: HostModel, path: str | os.PathLike[str]) -> None:
    """Write an ONNX file. A data file is named by its contents, so that an older model keeps its own."""
    proto = onnx.ModelProto.FromString(model.onnx)
    if model.weights:
        digest = hashlib.sha256(b"".join(hashlib.sha256(blob).digest() for blob in model.weights.values()))
        beside = Path(f"{os.fspath(path)}.{digest.hexdigest()[:12]}.data")
        with replacing(beside) as file:
            for tensor in filter(onnx.external_data_helper.uses_external_data, proto.graph.initializer):
                entries = {entry.key: entry for entry in tensor.external_data}
                blob = model.weights[entries["location"].value]
                file.write(bytes(-file.tell() % _ALIGNMENT))
                entries["location"].value, entries["offset"].value = beside.name, str(file.tell())
                file.write(blob)
    with replacing(path) as file:
        file.write(_encode(proto))


def _apart(constants: Sequence[ir.Value], weights: dict[str, Blob]) -> dict[str, ir.ExternalTensor]:
    """If the constants are too large, adds the larger ones to `weights` and returns references to them."""
    tensors = {
        str(value.name): tensor
        for value in constants
        if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING
    }
    if sum(tensor.nbytes for tensor in tensors.values()) <= MOST_INLINE:
        return {}
    references = {}
    for name, tensor in tensors.items():
        if tensor.nbytes >= LEAST_APART:
            location = f"weights/{len(weights)}"
            weights[location] = _raw(tensor)
            shape = ir.Shape(tensor.shape.numpy())
            references[name] = ir.ExternalTensor(
                location, 0, tensor.nbytes, tensor.dtype, shape=shape, name=name
            )
    return references


def _raw(tensor: ir.TensorProtocol) -> Blob:
    if tensor.dtype.bitwidth < 8:  # packed in a file, and not in NumPy
        return tensor.tobytes()
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def _names(values: Sequence[ir.Value]) -> tuple[str, ...]:
    return tuple(value.name or "" for value in values)


def _encode(proto: onnx.ModelProto) -> bytes:
    too_large = (
        "The model has over 2 GiB of constants inside branches or loops, the most that one ONNX graph holds. "
        "Move them to the outer graph, or compile the model in pieces, with inputs= and outputs=."
    )
    try:
        data: bytes = proto.SerializeToString(deterministic=True)
    except EncodeError:
        raise ModelError(too_large) from None
    if len(data) > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(too_large)
    return data
