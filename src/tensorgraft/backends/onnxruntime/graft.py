"""A whole model as one ONNX file, with programs in the place of the segments they came from."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.onnxruntime.integer import IntegerWriter
from tensorgraft.backends.onnxruntime.layout import Layout
from tensorgraft.backends.onnxruntime.nodes import Nodes
from tensorgraft.backends.onnxruntime.qdq import FLOAT8_IR_VERSION, FLOAT8_OPSET, QdqWriter
from tensorgraft.backends.onnxruntime.simulator import Simulator
from tensorgraft.backends.onnxruntime.writer import Writer
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.opset import CONTRIB, raise_opset
from tensorgraft.graph.serialise import whole
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT8, INT8
from tensorgraft.partition.onnx import Part
from tensorgraft.runtime.variant import HostModel

Replaced = Sequence[tuple[Part, Program]]


def graft(model: ir.Model, replaced: Replaced) -> HostModel:
    """The model for the CPU. A program with no int8 keeps its nodes, which ONNX Runtime fuses best itself."""
    return _rewritten(model, _using(INT8, replaced), IntegerWriter)


def simulate(model: ir.Model, replaced: Replaced, taps: Collection[str] = ()) -> HostModel:
    """A model that computes what the programs do, whichever device they are for.

    Each tensor in `taps` adds an output named `tap(tensor)`: its real values, in float32 and its own shape.
    """
    return _rewritten(model, replaced, Simulator, taps)


def export(model: ir.Model, replaced: Replaced) -> HostModel:
    """The model as standard Q/DQ ONNX."""
    if _using(FLOAT8, replaced):
        model = model.clone()
        raise_opset(model, FLOAT8_OPSET)
        model.ir_version = max(model.ir_version, FLOAT8_IR_VERSION)
    return _rewritten(model, replaced, QdqWriter)


def tap(tensor: str) -> str:
    return f"{tensor}/tap"


def _using(dtype: np.dtype[Any], replaced: Replaced) -> Replaced:
    return [
        pair for pair in replaced if any(t.dtype == dtype and t.encoding for t in pair[1].tensors.values())
    ]


def _rewritten(
    model: ir.Model, replaced: Replaced, flavour: type[Writer], taps: Collection[str] = ()
) -> HostModel:
    model = model.clone()
    graph, editor = model.graph, Editor(model.graph)
    emit = Nodes(editor, model.opset_imports[""], contrib=flavour is not QdqWriter)
    values = ir.convenience.create_value_mapping(graph)
    written: dict[str, ir.Value] = {}
    tapped: dict[str, ir.Value] = {}
    for _, program in replaced:
        writer = flavour(emit, program, values)
        # A program may give back a value that has a name already, so each output gets a node of its own.
        written |= {name: emit("Identity", value) for name, value in writer.write().items()}
        for name in writer.stored.keys() & taps:
            tapped[name] = emit("Identity", writer.real(name).to(Layout.NHWC, emit))
    graph.extend(emit.nodes)
    for value in emit.initializers:
        graph.register_initializer(value)
    for name, value in written.items():
        old = values[name]
        value.name, value.type, value.shape = name, old.type, old.shape
        old.replace_all_uses_with(value, replace_graph_outputs=True)
    for name in filter(tapped.__contains__, taps):
        tapped[name].name, tapped[name].dtype = tap(name), ir.DataType.FLOAT
        graph.outputs.append(tapped[name])
    if emit.contrib:
        model.opset_imports.setdefault(CONTRIB, 1)
    graph.sort()
    editor.prune()  # nothing reads the segments' own nodes any more
    return whole(model)
