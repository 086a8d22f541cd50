"""A frozen graph as ONNX.

tf2onnx's optimisers are not run. The transposes that it puts around each convolution cost nothing here,
because the lowering holds each tensor in the order that it was made in.
"""

import re
from collections.abc import Collection, Iterator
from functools import cache

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from tensorgraft.errors import ModelError
from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.quiet import problem, quietly, tf, tfonnx
from tensorgraft.frontends.tensorflow.rewrites import REWRITES, rewrite

OPSET = 18
_COUNTERS = re.compile(r"(_raw_output_)?__\d+")  # what tf2onnx adds to a name to make another


class NoOnnxForm(ModelError):
    """The graph cannot be converted. The message is the fallback reason that the summary shows."""


def translate(frozen: Frozen) -> tuple[ir.Model, dict[str, str]]:
    """The model with the user's names, and for each ONNX node the name of the op that it comes from."""
    ops = {node.name: node.op for node in frozen.definition.node}
    if any(tensor.dtype == tf.string for op in frozen.graph.get_operations() for tensor in op.outputs):
        raise NoOnnxForm("it works on strings")
    results = list(dict.fromkeys(frozen.outputs.values()))
    with quietly(), tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen.definition, name="")
        ends = [
            tf.identity(graph.get_tensor_by_name(name), f"{name.partition(':')[0]}__0") for name in results
        ]
        try:
            converted = tfonnx.process_tf_graph(
                graph,
                opset=OPSET,
                custom_rewriter=[rewrite],
                input_names=list(frozen.inputs.values()),
                output_names=[e.name for e in ends],
            )
            model = ir.serde.deserialize_model(converted.make_model("tensorflow"))
        except Exception as error:  # its handlers raise whatever they run into
            raise NoOnnxForm(f"tf2onnx cannot convert it: {problem(error)}") from error
    for node in model.graph:  # it leaves what it does not know as it was, even under an ONNX operator's name
        if ops.get(str(node.name)) == node.op_type and not is_known(node.op_type):
            raise NoOnnxForm("it has no ONNX form")
    for node in model.graph.all_nodes():
        if node.op_type == "Identity":  # one that stands for a TensorList keeps the shape as a second input
            node.resize_inputs(1)
    _declare(model.graph, frozen, dict(zip(results, model.graph.outputs, strict=True)))
    owners = _name_nodes(model.graph, ops)
    NameFixPass()(model)
    return model, {str(node.name): owner for node, owner in owners.items()}


def is_known(op: str) -> bool:
    return op in REWRITES or op in _handlers()


@cache
def _handlers() -> Collection[str]:
    with quietly():
        return set(tfonnx.handler.tf_op.create_mapping(OPSET, None))


def _declare(graph: ir.Graph, frozen: Frozen, results: dict[str, ir.Value]) -> None:
    """Give the inputs and outputs the user's names and order, and restore the inputs that are unused."""
    found = {value.name: value for value in graph.inputs}
    graph.inputs.clear()
    for spec in frozen.specs():
        value = found.get(frozen.inputs[spec.name]) or ir.val(
            spec.name, ir.DataType.from_numpy(np.dtype(spec.dtype))
        )
        value.name, value.shape = spec.name, None if spec.shape is None else ir.Shape(spec.shape)
        graph.inputs.append(value)
    graph.outputs.clear()
    for name, tensor in frozen.outputs.items():
        graph.append(node := ir.node("Identity", [results[tensor]], name=tensor.partition(":")[0] + "__0"))
        node.outputs[0].name, node.outputs[0].type = name, results[tensor].type
        graph.outputs.append(node.outputs[0])


def _name_nodes(graph: ir.Graph, ops: Collection[str]) -> dict[ir.Node, str]:
    """Name nodes deterministically: calibrations are keyed by name, and tf2onnx uses a global counter."""
    owners: dict[ir.Node, str] = {}
    for node, reader in _from_the_outputs(graph):
        stem = _COUNTERS.sub("", str(node.name))
        owner = owners[node] = next((n for n in (str(node.name), stem) if n in ops), owners.get(reader, stem))
        node.name = owner if node.name == owner else f"{owner}/{node.op_type}"
        for index, value in enumerate(node.outputs):
            if value.name and not value.is_graph_output():
                value.name = f"{node.name}:{index}"
    graph.remove(list(graph))
    graph.extend(reversed(owners))
    graph.sort()
    return owners


def _from_the_outputs(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Each node that the outputs need, with the reader that it was reached from."""
    pending = [(node, node) for value in graph.outputs if (node := value.producer())]
    seen = set()
    while pending:
        node, reader = pending.pop()
        if node not in seen and node.graph is graph:
            seen.add(node)
            yield node, reader
            bodies = (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
            readers = [node, *(inner for body in bodies for inner in body.all_nodes())]
            pending += [(source, node) for inner in readers for source in inner.predecessors()]
