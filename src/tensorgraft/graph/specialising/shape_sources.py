"""Makes shape arithmetic start from the model's inputs.

Exporters take a size from whichever tensor is at hand, which would have to leave its segment only for that.
"""

from tensorgraft.graph.arithmetic import sizes_in
from tensorgraft.graph.nodes import standard_op
from tensorgraft.graph.specialising.rebuilding import Rebuilder


def measure_only_inputs(start: Rebuilder) -> None:
    for node in [node for node in start.model.graph if standard_op(node) in ("Shape", "Size")]:
        if (data := node.inputs[0]) and data.producer() and (sizes := sizes_in(node.outputs[0])):
            value = start.sizes(sizes) if node.op_type == "Shape" else start.size_nodes.scalar(sizes[0])
            start.editor.replace(node, [value])
