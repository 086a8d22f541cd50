"""Reading a frozen GraphDef, which declares neither inputs nor outputs."""

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from tensorgraft import files, limits
from tensorgraft.errors import ModelError
from tensorgraft.frontends.tensorflow.bounds import require_graph
from tensorgraft.frontends.tensorflow.frozen import Frozen, node_name
from tensorgraft.frontends.tensorflow.quiet import tf

_SOURCES = ("Const", "Placeholder", "PlaceholderWithDefault")


def open_file(path: Path) -> Any:
    data = files.read(path, limits.PROTOBUF, ModelError)
    try:
        definition = tf.compat.v1.GraphDef.FromString(data)
    except DecodeError:
        definition = None
    if definition is None or not definition.node:
        raise ModelError(
            f"'{path}' is not a frozen GraphDef, or is truncated ({len(data):,} bytes). "
            "Export or download it again."
        )
    return definition


def read(definition: Any) -> Frozen:
    """Its inputs are the placeholders, and its outputs the results of the nodes that nothing reads."""
    require_graph(definition, "The graph")
    read = {node_name(edge) for node in definition.node for edge in node.input}
    ops = Frozen(definition, {}, {}).graph.get_operations()
    inputs = [op.outputs[0].name for op in ops if op.type == "Placeholder"]
    ends = [op for op in ops if op.name not in read and op.type not in _SOURCES]
    outputs = [
        tensor.name for op in ends for tensor in (op.outputs[:1] if "BatchNorm" in op.type else op.outputs)
    ]
    return Frozen(definition, {name: name for name in inputs}, {name: name for name in outputs})
