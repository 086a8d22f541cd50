"""Folding constants and the branches that they decide, with TensorFlow's own optimiser."""

from dataclasses import replace

from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.quiet import grappler, tf

# None of these fuses operators, so every node is still one that tf2onnx may know.
_PASSES = ("function", "debug_stripper", "constfold", "loop", "dependency")


def simplify(frozen: Frozen) -> Frozen:
    """Assertions are dropped, and an optional input that was not named takes its default."""
    meta = tf.compat.v1.MetaGraphDef(graph_def=frozen.definition)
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
    return simple.part(simple.inputs, simple.outputs)
