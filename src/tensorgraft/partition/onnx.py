"""Cutting a specialised ONNX model into segments to compile and parts for ONNX Runtime."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

import onnx
import onnx_ir as ir

from tensorgraft.errors import ModelError
from tensorgraft.graph.arithmetic import READ_BACK, sizes_in
from tensorgraft.graph.bounding.counts import CROP
from tensorgraft.graph.names import require_known, select
from tensorgraft.graph.nodes import reads, standard_op, writes
from tensorgraft.graph.opset import OLDEST
from tensorgraft.graph.serialise import extract
from tensorgraft.graph.shapes import known_shape
from tensorgraft.ir.indexing.indexer import known_sizes
from tensorgraft.ir.lowering import SERVES_THE_HOST, activations, refusal
from tensorgraft.partition.segmenter import Stage, Vertex, segment
from tensorgraft.runtime import host
from tensorgraft.runtime.variant import Crop, HostModel, ReadBack
from tensorgraft.shapes.dim import product, symbols_of
from tensorgraft.summary import Fallback

EXCLUDED = EXCLUDED_BY_OP, EXCLUDED_BY_NAME = "excluded by operator type", "excluded by name"
_WEIGHTLESS = ("Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")  # they move no data
_COMMON_TYPES = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BOOL
_HOST_KERNELS: set[object] = set()  # those found so far, by operator, opset and types


@dataclass(frozen=True)
class Part:
    """Nodes in running order. Constants are never inputs: each part keeps the ones it reads."""

    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    compiled: bool


@dataclass(frozen=True)
class Partition:
    parts: tuple[Part, ...]  # in running order; each model output is a model input or an output of one part
    fallbacks: tuple[Fallback, ...]
    refusals: Mapping[ir.Node, str]  # the fallbacks that no segment could hold


def partition(
    model: ir.Model,
    *,
    min_segment_size: int = 3,
    exclude_ops: Collection[str] = (),
    exclude_nodes: Collection[str] = (),
    declines: Callable[[ir.Node], str | None] = lambda node: None,
) -> Partition:
    nodes = list(model.graph)
    reasons = exclusions(model, exclude_ops, exclude_nodes)
    operands = [[value for value in reads(node) if not value.is_initializer()] for node in nodes]
    writer = {value: index for index, node in enumerate(nodes) for value in node.outputs}
    for node in nodes:
        if node not in reasons and (reason := declines(node) or _refusal(model, node)):
            reasons[node] = reason
    # Shape arithmetic that no node of the host reads is dropped, so it must not split or shrink a segment.
    idle = all(why == SERVES_THE_HOST and _is_dropped(node) for node, why in reasons.items())
    dag = [
        Vertex(
            [writer[value] for value in values if value in writer],
            True if idle or node not in reasons else None,
            int(node not in reasons and standard_op(node) not in _WEIGHTLESS),
        )
        for node, values in zip(nodes, operands, strict=True)
    ]
    stages = segment(dag, min_segment_size)
    small = too_small(min_segment_size)
    parts = _parts(model, nodes, operands, stages)
    hosted = {node for part in parts if not part.compiled and not _crops(part) for node in part.nodes}
    left = (node for node in nodes if node in hosted and READ_BACK not in node.meta)
    fallbacks = tuple(Fallback(node.name or "", node.op_type, reasons.get(node, small)) for node in left)
    return Partition(parts, fallbacks, {node: why for node, why in reasons.items() if node in hosted})


def _is_dropped(node: ir.Node) -> bool:
    return READ_BACK not in node.meta and known_sizes(node.outputs[0]) is not None


def too_small(min_segment_size: int) -> str:
    if min_segment_size == 1:
        return "its segment would only reshape"
    return f"its segment would have fewer than {min_segment_size} nodes (min_segment_size)"


def standard_ops() -> set[str]:
    return {schema.name for schema in onnx.defs.get_all_schemas()}


def host_model(model: ir.Model, part: Part) -> HostModel:
    symbols = [symbol for node in part.nodes for symbol in symbols_of(node.meta.get(READ_BACK, 0))]
    sizes = tuple(ReadBack(symbol.name, str(symbol.holder), symbol.high) for symbol in symbols)
    return replace(extract(model, part.nodes, part.inputs, part.outputs), crops=_crops(part), sizes=sizes)


def _crops(part: Part) -> tuple[Crop, ...]:
    """What the part does, if it only drops the padding from the end of some values."""
    found = []
    for node in part.nodes:
        if not node.meta.get(CROP):
            return ()
        (source, _, count, axes), output = node.inputs, node.outputs[0]
        axis, *others = sizes_in(axes) or [0]
        given = source in part.inputs and count in part.inputs
        if others or not given or product((known_shape(source) or ())[: int(axis)]) != 1:
            return ()
        assert source is not None and count is not None
        found.append(Crop(str(output.name), str(source.name), str(count.name), int(axis)))
    return tuple(found)


def exclusions(model: ir.Model, ops: Collection[str], names: Collection[str]) -> dict[ir.Node, str]:
    """The nodes that the user keeps in the host, with the reason. A name that means nothing is an error."""
    if ops:
        require_known(ops, standard_ops() | {node.op_type for node in model.graph}, "operator")
    reasons = {node: EXCLUDED_BY_OP for node in model.graph if node.op_type in ops}
    return reasons | dict.fromkeys(select(model, names), EXCLUDED_BY_NAME)


def _refusal(model: ir.Model, node: ir.Node) -> str | None:
    if (opset := model.opset_imports[""]) < OLDEST:
        return f"the model's opset {opset} is older than 7, or it has a Scan with lengths; export it anew"
    return refusal(node) or (
        None if _host_has_kernel(model, node) else "ONNX Runtime lacks it for these types"
    )


def _host_has_kernel(model: ir.Model, node: ir.Node) -> bool:
    """Calibration and the accuracy check run every node there, which has few kernels for the rarer types."""
    types = tuple(value.dtype for value in (*node.inputs, *node.outputs) if value)
    if node.domain or ir.DataType.BFLOAT16 in types or all(dtype in _COMMON_TYPES for dtype in types):
        return True
    if (key := (node.op_type, model.opset_imports[""], types)) not in _HOST_KERNELS:
        inputs = [value for value in reads(node) if not value.is_initializer()]
        try:
            host.session(extract(model, [node], inputs, writes(node)), optimise=False)
        except ModelError:
            return False
        _HOST_KERNELS.add(key)
    return True


def _parts(
    model: ir.Model, nodes: list[ir.Node], operands: list[list[ir.Value]], stages: list[Stage]
) -> tuple[Part, ...]:
    parts, needed = [], {*model.graph.outputs, *(node.outputs[0] for node in nodes if READ_BACK in node.meta)}
    for stage in reversed(stages):
        # Shape arithmetic is dropped when the only node that read it is compiled.
        live, read = set(needed), {}
        for index in reversed(stage.nodes):
            if not live.isdisjoint(nodes[index].outputs):
                read[nodes[index]] = activations(nodes[index]) if stage.compiled else operands[index]
                live.update(read[nodes[index]])
        if not (members := tuple(reversed(read))):
            continue
        written = dict.fromkeys(value for node in members for value in node.outputs)
        inputs = dict.fromkeys(value for node in members for value in read[node] if value not in written)
        parts.append(
            Part(members, tuple(inputs), tuple(value for value in written if value in needed), stage.compiled)
        )
        needed.update(inputs)
    return tuple(reversed(parts))
