"""Reading an ONNX model, with one clear message for each way a file can be wrong."""

import os
from collections import ChainMap
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from tensorgraft import files, limits
from tensorgraft.errors import ModelError
from tensorgraft.frontends import bounds
from tensorgraft.frontends.weights import load_weights

_ORT_FORMAT = b"ORTM"  # the identifier of its flatbuffer


def read(model: str | os.PathLike[str] | onnx.ModelProto) -> ir.Model:
    """The model in topological order with its weights in memory. It shares nothing with `model`."""
    if isinstance(model, onnx.ModelProto):
        path, label, proto = None, "The ModelProto", onnx.ModelProto()
        proto.CopyFrom(model)
    elif isinstance(model, str | os.PathLike):
        path, label = Path(model), f"'{model}'"
        proto = _parse(path)
    else:
        raise ModelError(
            f"The model is a {type(model).__name__}; give a path or an onnx.ModelProto, a torch.nn.Module "
            "or a Keras model."
        )
    try:
        bounds.require_structure(proto, label)
        bounds.require_tensors(proto, label)
        _check_header(proto)
        _check_names(proto.graph, ChainMap())
        _densify(proto.graph)
        loaded = ir.serde.deserialize_model(proto)
        loaded.graph.sort()
        load_weights(loaded, path)
    except (ValueError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        problem = str(cause).rstrip(".")
        raise ModelError(f"{label} is not a valid ONNX model: {problem}. Export it again.") from error
    return loaded


def _parse(path: Path) -> onnx.ModelProto:
    if path.is_dir():
        raise ModelError(f"'{path}' is a folder; give the path of the .onnx file, or of a SavedModel.")
    if not path.exists():
        raise ModelError(f"The model file '{path}' does not exist. Check the path.")
    data = files.read(path, limits.PROTOBUF, ModelError)
    if not data:
        raise ModelError(f"The model file '{path}' is empty. Export or download it again.")
    if data[4:8] == _ORT_FORMAT or path.suffix.lower() == ".ort":
        raise ModelError(
            f"'{path}' is in ONNX Runtime's own .ort format, which is not ONNX. "
            "Give the .onnx file that it was converted from."
        )
    if data.startswith(b"PK\x03\x04"):
        raise ModelError(
            f"'{path}' is a zip archive, not an ONNX model. Open an engine file with `tensorgraft.load`; "
            "save a PyTorch model with `torch.export.save`, as a .pt2 file."
        )
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise ModelError(
                f"'{path}' is damaged, or has over {limits.NESTING.most} levels of nesting."
            ) from None
        raise ModelError(
            f"'{path}' is not an ONNX model, or is truncated ({len(data):,} bytes). "
            "Export or download it again."
        ) from None


def _check_header(proto: onnx.ModelProto) -> None:
    if not proto.HasField("graph"):
        raise ValueError("it holds no graph")
    if not proto.graph.output:
        raise ValueError("its graph has no outputs")
    if not proto.opset_import:
        raise ValueError("it names no opset, so it may be truncated")
    for opset in proto.opset_import:
        if opset.domain == "ai.onnx":
            opset.domain = ""
    domains = {opset.domain for opset in proto.opset_import}
    if "" not in domains and any(not node.domain for node in proto.graph.node):
        raise ValueError("it names no version of the standard opset")
    constants = {tensor.name for tensor in proto.graph.initializer}
    for value in proto.graph.input:
        kind = value.type.WhichOneof("value")
        untyped = kind is None or (kind == "tensor_type" and not value.type.tensor_type.elem_type)
        if untyped and value.name not in constants:
            raise ValueError(f"input '{value.name}' has no type")


def _check_names(graph: onnx.GraphProto, outer: ChainMap[str, None]) -> None:
    """Every value is written once and every value read is written; onnx-ir only warns of these."""
    given = [*graph.input, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    scope = outer.new_child({value.name: None for value in given})
    for node in graph.node:
        for name in filter(None, node.output):
            if name in scope.maps[0]:
                raise ValueError(f"value '{name}' is written twice")
            scope[name] = None
    for node in graph.node:
        for name in filter(None, node.input):
            if name not in scope:
                raise ValueError(f"{node.op_type} node '{node.name}' reads '{name}', which nothing writes")
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _check_names(attribute.g, scope)
    for output in graph.output:
        if output.name not in scope:
            raise ValueError(f"nothing writes output '{output.name}'")


def _densify(graph: onnx.GraphProto) -> None:
    """onnx-ir has no sparse initializers."""
    for sparse in graph.sparse_initializer:
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        if flat.size and not 0 <= flat.min() <= flat.max() < dense.size:
            raise ValueError(f"sparse tensor '{sparse.values.name}' has an index outside its shape")
        dense.flat[flat] = values
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    del graph.sparse_initializer[:]
