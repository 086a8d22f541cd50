"""From a model as it was exported to the one form that every later stage reads."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, LiftConstantsToInitializersPass

from tensorgraft.graph import names
from tensorgraft.graph.cut import cut
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.nchwc import undo_nchwc
from tensorgraft.graph.opset import settle_opset
from tensorgraft.graph.simplify import simplify

# The first with node metadata. ONNX Runtime refuses versions newer than itself, whatever the model uses.
_IR_VERSION = 10
_PLACEHOLDERS = ("", "?", "-1", "None")  # what exporters call free dimensions that need not be equal


def clean(
    model: ir.Model, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
) -> ir.Model:
    """A simplified copy that takes every shape the model takes, cut to `inputs` and `outputs` if given.

    Functions are inlined, constants are initializers and never inputs, nodes have unique names, and values
    have types and whatever shape can be proven.
    """
    model = model.clone()
    model.ir_version = _IR_VERSION
    names.remember(model)
    _inline_functions(model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _name_nodes(model.graph)
    _trust_only_inputs(model.graph)
    settle_opset(model)
    _state_defaults(model.graph)
    undo_nchwc(model)
    cut(model, inputs, outputs)
    _write_constant_outputs(model.graph)
    simplify(model)
    return model


def _inline_functions(model: ir.Model) -> None:
    if model.functions:
        for function in model.functions.values():
            # ONNX lets a function name another opset only if its operators are the same in both.
            function.opset_imports.update(model.opset_imports)
        InlinePass()(model)


def _state_defaults(graph: ir.Graph) -> None:
    """The shape inference of onnx 1.23 takes an STFT for two-sided by default, against its own schema."""
    for node in graph.all_nodes():
        if node.op_type == "STFT" and not node.domain and "onesided" not in node.attributes:
            node.attributes.add(ir.AttrInt64("onesided", 1))


def _name_nodes(graph: ir.Graph) -> None:
    """The first node with a name keeps it."""
    editor, seen = Editor(graph), set()
    for node in graph:
        if not node.name or node.name in seen:
            node.name = editor.names.fresh(node.name or node.op_type)
        seen.add(node.name)


def _trust_only_inputs(graph: ir.Graph) -> None:
    """Forgets the declared shapes of other values: they go stale when a file is edited."""
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    for value in inputs:
        if value.shape is not None:
            value.shape = ir.Shape([None if _is_unnamed(dim) else dim for dim in value.shape])
    for value in graph.initializers.values():
        assert value.const_value is not None
        value.type, value.shape = (
            ir.TensorType(value.const_value.dtype),
            ir.Shape(value.const_value.shape.numpy()),
        )
    for node in graph:
        for value in node.outputs:
            value.shape = None


def _is_unnamed(dim: int | ir.SymbolicDim) -> bool:
    return dim < 0 if isinstance(dim, int) else dim.value in _PLACEHOLDERS


def _write_constant_outputs(graph: ir.Graph) -> None:
    """Gives every output but a model input a node that writes it, so that some part of the model does."""
    editor = Editor(graph)
    for value in dict.fromkeys(value for value in graph.outputs if value.is_initializer()):
        output = ir.Value(name=value.name)
        value.name = editor.names.fresh(f"{value.name}/constant")
        graph.append(ir.node("Identity", [value], outputs=[output], name=editor.names.fresh("Identity")))
        for index, old in enumerate(graph.outputs):
            if old is value:
                graph.outputs[index] = output
