"""The types and shapes of one node's outputs, from those of its inputs and nothing the file declares."""

import re

import onnx
import onnx_ir as ir
from onnx.shape_inference import InferenceError

from tensorgraft.errors import ModelError
from tensorgraft.graph import custom_nodes, traits
from tensorgraft.graph.nodes import bodies, reads, standard_op, writes
from tensorgraft.graph.serialise import extract
from tensorgraft.graph.shapes import FreeDim
from tensorgraft.graph.traits import Trait
from tensorgraft.runtime import host

_RIGHT_CEIL_MODE = 22  # earlier opsets count a window that no runtime computes
# Their other inputs must broadcast to the first, which ONNX does not check.
_ONE_WAY = ("LayerNormalization", "PRelu", "RMSNormalization")
_SAME_SHAPE = "GroupNormalization", "MeanVarianceNormalization"  # onnx 1.23 infers no shape for these
_HOSTS_DOMAINS = "ai.onnx", "com.microsoft", "com.ms"
_SMALL = 1024  # inference reads shapes, axes and scales from constants, never weights


def infer(model: ir.Model, node: ir.Node) -> None:
    if standard_op(node) in _ONE_WAY and not all(_spreads_over(x, node.inputs[0]) for x in node.inputs[1:]):
        raise invalid(node, "its weights do not broadcast to its input")
    for value in node.outputs:
        value.type = value.shape = None
    if operator := custom_nodes.operator_of(node):
        custom_nodes.infer(node, operator)
        return
    try:
        types = _ask_onnx(model, node)
    except (onnx.defs.SchemaError, onnx.checker.ValidationError, InferenceError):
        types = {}
    if any(value.name not in types for value in writes(node)):
        types = _ask_host(model, node)
    if standard_op(node) in _SAME_SHAPE and (source := node.inputs[0]) is not None:
        types = {node.outputs[0].name: ir.serde.serialize_value(source).type}
    free = {dim.value: dim for x in reads(node) for dim in x.shape or () if isinstance(dim, FreeDim)}
    for value in writes(node):
        value.type = ir.serde.deserialize_type_proto_for_type(types[value.name])
        if isinstance(value.type, ir.TensorType):
            value.shape = ir.serde.deserialize_type_proto_for_shape(types[value.name])
        if value.shape is not None and free:  # ONNX passes their texts on
            value.shape = ir.Shape([d if isinstance(d, int) else free.get(d.value, d) for d in value.shape])
        if value.shape is not None and any(isinstance(dim, int) and dim < 0 for dim in value.shape):
            raise invalid(node, f"its output would have shape {value.shape}")
        if value.shape is not None and _is_disputed(node):
            value.shape = ir.Shape([dim if axis < 2 else None for axis, dim in enumerate(value.shape)])


def _spreads_over(weights: ir.Value | None, data: ir.Value | None) -> bool:
    """False only if the shapes are known to differ."""
    if weights is None or data is None or weights.shape is None or data.shape is None:
        return True
    pairs = zip(reversed(weights.shape.dims), reversed(data.shape.dims), strict=False)
    return all(a in (1, b) for a, b in pairs if isinstance(a, int) and isinstance(b, int))


def _is_disputed(node: ir.Node) -> bool:
    """Whether ONNX and ONNX Runtime may disagree on the size of the node's output image."""
    same = standard_op(node) and node.attributes.get_string("auto_pad", "").startswith("SAME")
    return bool(same) and (
        traits.has(node, Trait.POOLS) or any(node.attributes.get_ints("output_padding", ()))
    )


def _ask_onnx(model: ir.Model, node: ir.Node) -> dict[str | None, onnx.TypeProto]:
    opset = model.opset_imports.get(node.domain, 1)
    if traits.has(node, Trait.POOLS):
        opset = max(opset, _RIGHT_CEIL_MODE)
    schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
    proto = ir.serde.serialize_node(node)
    _forget_shapes(proto)
    values = {value.name or "": value for value in reads(node)}
    tensors = {name: value.const_value for name, value in values.items() if value.const_value is not None}
    types = onnx.shape_inference.infer_node_outputs(
        schema,
        proto,
        {name: ir.serde.serialize_value(value).type for name, value in values.items()},
        {
            name: ir.serde.serialize_tensor(tensor)
            for name, tensor in tensors.items()
            if tensor.size <= _SMALL
        },
        opset_imports=[onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items()],
        ir_version=model.ir_version,
    )
    for found in types.values():
        for dim in found.tensor_type.shape.dim:
            if dim.dim_param.startswith("unk__"):  # made up by inference, and unique only within this node
                dim.Clear()
    return {
        name: found
        for name, found in types.items()
        if found.tensor_type.elem_type or found.WhichOneof("value") not in (None, "tensor_type")
    }


def _forget_shapes(node: onnx.NodeProto) -> None:
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        del body.value_info[:]
        for value in (*body.input, *body.output):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
        for inner in body.node:
            _forget_shapes(inner)


def _ask_host(model: ir.Model, node: ir.Node) -> dict[str | None, onnx.TypeProto]:
    """ONNX Runtime knows its own domains, and has the last word on whether a node can run."""
    inputs = [value for value in reads(node) if not value.is_initializer()]
    if bodies(node):  # a branch that is never taken need not fit the shapes
        inputs = [ir.Value(name=value.name, type=value.type) for value in inputs]
    try:
        outputs = host.session(extract(model, [node], inputs, writes(node)), optimise=False).get_outputs()
    except ModelError as error:
        if node.domain and not node.domain.startswith(_HOSTS_DOMAINS):
            raise ModelError(
                f"Node '{node.name}' is {node.domain}::{node.op_type}, an operator that ONNX Runtime lacks. "
                "Add it with tensorgraft.custom_op first."
            ) from error
        raise invalid(node, error.__cause__ or error) from error
    # It reports an unknown rank as an empty shape, and repeats what a body declares.
    return {out.name: _parse_type(out.type, None if bodies(node) else out.shape or None) for out in outputs}


def _parse_type(text: str, shape: list[int | str | None] | None) -> onnx.TypeProto:
    """Reads types such as "seq(tensor(float))"."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return onnx.helper.make_sequence_type_proto(_parse_type(inner, None))
    if kind == "optional":
        return onnx.helper.make_optional_type_proto(_parse_type(inner, None))
    if kind == "tensor":
        return onnx.helper.make_tensor_type_proto(ir.DataType[inner.upper()], shape)
    return onnx.TypeProto()


def invalid(node: ir.Node, cause: BaseException | str) -> ModelError:
    shapes = ", ".join(f"{value.type}{value.shape or ''}" for value in node.inputs if value is not None)
    problem = re.sub(r"^\[\w+\] : \d+ : \w+ : (Node .*Error\] )?", "", " ".join(str(cause).split())).rstrip(
        "."
    )
    return ModelError(f"{node.op_type} node '{node.name}' cannot run on inputs ({shapes}): {problem}.")
