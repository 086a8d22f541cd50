"""Models, and parts of them, as bytes."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir
from google.protobuf.message import EncodeError

from tensorgraft.errors import ModelError
from tensorgraft.graph.nodes import reads


def to_bytes(model: ir.Model) -> bytes:
    return _encode(ir.serde.serialize_model(model))


def from_bytes(data: bytes) -> ir.Model:
    return ir.serde.deserialize_model(onnx.ModelProto.FromString(data))


def extract(
    model: ir.Model, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> bytes:
    """Some of a model's nodes as a model of their own, with a copy of every constant they read."""
    constants = dict.fromkeys(value for node in nodes for value in reads(node) if value.is_initializer())
    view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=list(constants), name="part")
    opsets = [onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items()]
    proto = onnx.ModelProto(ir_version=model.ir_version, opset_import=opsets)
    ir.serde.serialize_graph_into(proto.graph, view)  # type: ignore[arg-type]
    del proto.graph.value_info[:]
    return _encode(proto)


def _encode(proto: onnx.ModelProto) -> bytes:
    too_large = (
        "The model's weights exceed 2 GiB, the most that one ONNX graph holds. "
        "Compile it in pieces, with inputs= and outputs=."
    )
    try:
        data: bytes = proto.SerializeToString(deterministic=True)
    except EncodeError:
        raise ModelError(too_large) from None
    if len(data) > onnx.checker.MAXIMUM_PROTOBUF:
        raise ModelError(too_large)
    return data
