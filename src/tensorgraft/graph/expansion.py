"""Replacing a node by its body: the function that defines an operator, both branches, or a loop's steps.

It is for nodes that would otherwise run on the host, between a GPU's segments.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tensorgraft.graph import traits
from tensorgraft.graph.deformation import sampled_and_convolved
from tensorgraft.graph.editor import Editor, Operand
from tensorgraft.graph.nodes import bodies, constant, operand, reads, standard_op
from tensorgraft.graph.opset import OLDEST, fits
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.traits import Trait

MOST_STEPS = 512
MOST_NODES = 8192  # in all the steps of one loop
MOST_UNCERTAIN_STEPS = 64  # that are computed although the loop may have ended

# On values that a condition was meant to keep from them, ONNX Runtime would stop with an error.
_MAY_FAIL = "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Div", "Mod"

Visit = Callable[[Sequence[ir.Node]], None]


def can_expand(node: ir.Node, opset: int) -> bool:
    if (
        opset < OLDEST
        or node.domain
        or traits.has(node, Trait.RANDOM)
        or not onnx.defs.has(node.op_type, opset)
    ):
        return False
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    defined = (
        schema.has_function
        or schema.has_context_dependent_function
        or node.op_type in ("DeformConv", "If", "Loop", "Scan")
    )
    return defined and all(known_shape(value) is not None for value in reads(node))


def expand(model: ir.Model, editor: Editor, node: ir.Node, visit: Visit) -> None:
    """`visit` infers and folds new nodes. If the node has to stay, those are left for pruning."""
    expansion = _Expansion(editor, node, visit)
    ways = {
        "If": expansion.branches,
        "Loop": expansion.loop,
        "Scan": expansion.scan,
        "DeformConv": expansion.deformation,
    }
    results = ways[node.op_type]() if node.op_type in ways else expansion.function(model.opset_imports[""])
    editor.added.clear()
    if results is not None:
        given = iter(results)
        # A result that the model had already keeps its name.
        values = [next(given) if old.name else old for old in node.outputs]
        own = all(str(value.name).startswith(f"{node.name}/") for value in results)
        editor.replace(node, values, rename=own and len(set(results)) == len(results))
        editor.added.clear()


@dataclass(frozen=True)
class _Expansion:
    editor: Editor
    node: ir.Node
    visit: Visit

    def function(self, opset: int) -> list[ir.Value] | None:
        if (body := _definition(self.node, opset)) is None:
            return None
        arguments = [operand(self.node, index) for index in range(len(body.inputs))]
        return self._settled(self.editor.splice(self.node, body, arguments))

    def deformation(self) -> list[ir.Value] | None:
        result = sampled_and_convolved(self.node, self._add)
        return None if result is None else [result]

    def branches(self) -> list[ir.Value] | None:
        """Both are computed, and the condition picks between their results."""
        graphs = [self.node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
        if not all(map(_is_harmless, graphs)):
            return None
        return self._chosen(self._scalar(self.node.inputs[0]), *(self._run(graph, ()) for graph in graphs))

    def loop(self) -> list[ir.Value] | None:
        """Once the condition depends on the data, a step's results are kept only while it holds."""
        (body,), (count, condition, *given) = bodies(self.node), self.node.inputs
        limit, carried = constant(count), [value for value in given if value is not None]
        if count is not None and limit is None:
            return None
        steps = MOST_STEPS + 1 if limit is None else int(limit.item())
        going = self._scalar(condition or self._constant(True))
        scanned: list[list[ir.Value]] = []
        for step in range(steps):
            if (known := constant(going)) is not None and not known:
                break
            uncertain = len(body.outputs) > len(carried) + 1 or steps - step > MOST_UNCERTAIN_STEPS
            if _is_too_long(body, step + 1) or (known is None and (uncertain or not _is_harmless(body))):
                return None
            again, *results = self._run(
                body, [self._constant(np.int64(step)), self._constant(True), *carried]
            )
            scanned.append(results[len(carried) :])
            results, again = results[: len(carried)], self._scalar(again)
            if (chosen := results if known is not None else self._chosen(going, results, carried)) is None:
                return None
            carried, going = chosen, again if known is not None else self._add("And", going, again)
        if not scanned:
            return carried if len(carried) == len(self.node.outputs) else None
        return carried + [self._stacked(values, 0) for values in zip(*scanned, strict=True)]

    def scan(self) -> list[ir.Value] | None:
        (body,), attributes = bodies(self.node), self.node.attributes
        inputs, count = (
            [value for value in self.node.inputs if value],
            attributes.get_int("num_scan_inputs", 1),
        )
        state, sequences = inputs[:-count], inputs[-count:]

        def settings(kind: str, number: int) -> list[tuple[int, int]]:
            axes, turned = (
                attributes.get_ints(f"scan_{kind}_{x}", [0] * number) for x in ("axes", "directions")
            )
            return list(zip(axes, turned, strict=True))

        read = settings("input", count)
        steps = (known_shape(sequences[0]) or ())[read[0][0]]
        if not isinstance(steps, int) or not steps or _is_too_long(body, steps):
            return None
        scanned = []
        for step in range(steps):
            slices = [
                self._add("Gather", x, np.int64(steps - 1 - step if turned else step), axis=axis)
                for x, (axis, turned) in zip(sequences, read, strict=True)
            ]
            results = self._run(body, state + slices)
            state = results[: len(state)]
            scanned.append(results[len(state) :])
        written = zip(zip(*scanned, strict=True), settings("output", len(scanned[0])), strict=True)
        return state + [
            self._stacked(values[:: -1 if turned else 1], axis) for values, (axis, turned) in written
        ]

    def _run(self, body: ir.Graph, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        return self._settled(
            self.editor.splice(self.node, body.clone(allow_outer_scope_values=True), arguments)
        )

    def _chosen(self, condition: ir.Value, yes: list[ir.Value], no: list[ir.Value]) -> list[ir.Value] | None:
        pairs = list(zip(yes, no, strict=True))
        if any(known_shape(a) is None or known_shape(a) != known_shape(b) for a, b in pairs):
            return None
        return [self._choice(condition, a, b) for a, b in pairs]

    def _choice(self, condition: ir.Value, yes: ir.Value, no: ir.Value) -> ir.Value:
        if yes.dtype != ir.DataType.BOOL:
            return self._add("Where", condition, yes, no)
        return self._add("Xor", no, self._add("And", condition, self._add("Xor", yes, no)))  # it has no Where

    def _stacked(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        return self._add("Concat", *(self._add("Unsqueeze", value, [axis]) for value in values), axis=axis)

    def _scalar(self, value: ir.Value | None) -> ir.Value:
        return value if value and known_shape(value) == () else self._add("Squeeze", value)

    def _constant(self, data: Any) -> ir.Value:
        return self.editor.constant(f"{self.node.name}/constant", data)

    def _add(self, op: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self._settled([self.editor.insert(self.node, op, *inputs, **attributes)])[0]

    def _settled(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """The values, or what takes their place once the new nodes have been visited."""
        reader = ir.Node("", "Identity", values)
        self.visit(list(self.editor.added))
        settled = [value for value in reader.inputs if value is not None]
        reader.resize_inputs(0)
        return settled


def _is_too_long(body: ir.Graph, steps: int) -> bool:
    return steps > MOST_STEPS or steps * len(body) > MOST_NODES


def _is_harmless(body: ir.Graph) -> bool:
    """Whether it can run where the model would have skipped it."""
    for node in body.all_nodes():
        risky = node.inputs[1] if standard_op(node) in _MAY_FAIL else None
        is_float = risky and risky.dtype and risky.dtype.is_floating_point()
        if risky and risky.const_value is None and not is_float:
            return False
    return True


def _definition(node: ir.Node, opset: int) -> ir.Graph | None:
    """The function by which ONNX defines the operator, for this node's types and attributes."""
    schema: Any = onnx.defs.get_schema(node.op_type, opset)
    proto, dependent = ir.serde.serialize_node(node), schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions if dependent else schema.function_opset_versions
    )
    if (version := max((each for each in versions if each <= opset), default=None)) is None:
        return None
    defaults = {
        name: each.default_value for name, each in schema.attributes.items() if each.default_value.type
    }
    attributes = defaults | {attribute.name: attribute for attribute in proto.attribute}
    if dependent:
        types = [
            (ir.serde.serialize_value(x).type if x else onnx.TypeProto()).SerializeToString()
            for x in node.inputs
        ]
        data = schema.get_context_dependent_function_with_opset_version(
            version, proto.SerializeToString(), types
        )
    else:
        data = schema.get_function_with_opset_version(version)
    function = onnx.FunctionProto.FromString(data)
    for inner in function.node:
        for attribute in [each for each in inner.attribute if each.ref_attr_name]:
            inner.attribute.remove(attribute)
            if attribute.ref_attr_name in attributes:
                inner.attribute.append(attributes[attribute.ref_attr_name])
                inner.attribute[-1].name = attribute.name
    wanted = [name for name, value in zip(function.output, node.outputs, strict=False) if value.name]
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names] for names in (function.input, wanted)
    )
    body = ir.serde.deserialize_graph(onnx.helper.make_graph(function.node, "body", inputs, outputs))
    return body if len(body) and all(fits(inner, opset) for inner in body) else None
