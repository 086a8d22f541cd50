"""Cutting a model down to the part between named tensors."""

from collections.abc import Sequence

import onnx_ir as ir

from tensorgraft.errors import InputError
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.names import require_known
from tensorgraft.graph.nodes import is_needed
from tensorgraft.graph.simplify import simplify


def cut(model: ir.Model, inputs: Sequence[str] | None, outputs: Sequence[str] | None) -> None:
    """Makes the named tensors the model's inputs and outputs; None keeps those it has."""
    if outputs is not None:
        _set_outputs(model.graph, outputs)
    if inputs is not None:
        _set_inputs(model, inputs)


def _find(graph: ir.Graph, names: Sequence[str]) -> list[ir.Value]:
    values = (
        *graph.inputs,
        *graph.initializers.values(),
        *(value for node in graph for value in node.outputs),
    )
    by_name = {value.name: value for value in values if value.name}
    names = [names] if isinstance(names, str) else names
    require_known(names, by_name, "tensor")
    return [by_name[name] for name in dict.fromkeys(names)]


def _set_outputs(graph: ir.Graph, names: Sequence[str]) -> None:
    values = _find(graph, names)
    if not values:
        raise InputError("`outputs` is empty. Name at least one tensor, or leave it out.")
    graph.outputs.clear()
    graph.outputs.extend(values)


def _set_inputs(model: ir.Model, names: Sequence[str]) -> None:
    graph, editor, probe = model.graph, Editor(model.graph), model.clone()
    values = _find(graph, names)
    if values:
        _set_outputs(probe.graph, names)
        simplify(probe)
    inputs = []
    for value, inferred in zip(values, probe.graph.outputs, strict=False):
        new = ir.Value(name=value.name, type=inferred.type, shape=inferred.shape)
        value.replace_all_uses_with(new, replace_graph_outputs=True)
        value.name = editor.names.fresh(f"{value.name}/cut")  # its node may still write another output
        inputs.append(new)
    editor.prune()
    if missing := [value.name for value in graph.inputs if is_needed(value)]:
        raise InputError(f"The outputs also depend on input '{missing[0]}'. Add it to `inputs`.")
    graph.inputs.clear()
    graph.inputs.extend(inputs)
