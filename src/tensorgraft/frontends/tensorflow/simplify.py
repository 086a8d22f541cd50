"""Constant folding and dead-branch removal, with Grappler."""

from dataclasses import replace
from typing import Any

from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.library import all_nodes
from tensorgraft.frontends.tensorflow.quiet import grappler, tf

# None of these fuses operators, so every node is still one that tf2onnx may know.
_PASSES = ("function", "debug_stripper", "constfold", "loop", "dependency")
# These keep a call from being inlined, or turn a loop or a branch into TensorFlow 1's.
_HINDRANCES = ("_noinline", "_XlaMustCompile", "_lower_using_switch_merge")


def simplify(frozen: Frozen) -> Frozen:
    """Assertions are dropped, and an optional input that was not named takes its default."""
    meta = tf.compat.v1.MetaGraphDef(graph_def=frozen.definition)
    library = meta.graph_def.library
    for holder in (*all_nodes(meta.graph_def.node, library), *library.function):
        for name in _HINDRANCES:
            holder.attr.pop(name, None)
    for node in meta.graph_def.node:
        if node.op == "PlaceholderWithDefault":
            node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
            del node.attr["dtype"], node.attr["shape"]
    meta.collection_def["train_op"].node_list.value[:] = [*frozen.inputs.values(), *frozen.outputs.values()]
    config = tf.compat.v1.ConfigProto()
    options = config.graph_options.rewrite_options
    options.optimizers[:] = _PASSES
    options.min_graph_nodes = -1
    options.experimental_disable_folding_quantization_emulation = True
    simple = replace(frozen, definition=grappler.OptimizeGraph(config, meta))
    return simple.part(simple.inputs, {name: _source(simple.tensor(t)) for name, t in simple.outputs.items()})


def _source(tensor: Any) -> str:
    """The optimiser keeps the Identity that writes an output."""
    while tensor.op.type == "Identity" and not tensor.op.control_inputs:
        tensor = tensor.op.inputs[0]
    return str(tensor.name)
