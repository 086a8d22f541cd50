"""Regions of a trace as ONNX models, taken out of one export."""

import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import sympy
import torch
from torch import fx

from tensorgraft.graph.editor import Names
from tensorgraft.graph.nodes import reads, standard_op
from tensorgraft.graph.signature import signature
from tensorgraft.integrations.pytorch.exporting.exporter import Exported
from tensorgraft.integrations.pytorch.exporting.measuring import Axis, Unmeasurable, remeasure
from tensorgraft.integrations.pytorch.exporting.operations import Operations
from tensorgraft.integrations.pytorch.tracing.sizes import Sizes, evaluate, expression
from tensorgraft.integrations.pytorch.tracing.trace import value
from tensorgraft.partition.regions import Translation, Untranslatable
from tensorgraft.runtime.foreign import dtype_of
from tensorgraft.shapes.dim import BATCH


class Translator:
    """`names` are those of the model's inputs and outputs; other tensors are named after their nodes."""

    def __init__(
        self, operations: Operations, exported: Exported, names: Mapping[fx.Node, str], sizes: Sizes
    ) -> None:
        self._operations, self._exported, self._sizes = operations, exported, sizes
        self._fresh = Names(names.values()).fresh
        nodes = list(operations.trace.module.graph.nodes)
        self._position = {node: position for position, node in enumerate(nodes)}
        self.names = {node: names.get(node) or self._fresh(node.name) for node in nodes}
        self.nodes = {name: node for node, name in self.names.items()}
        self._model_inputs = [node for node in nodes if node in names and node.op == "placeholder"]
        self._size_names = _size_names({names[node]: _sizes(node) for node in self._model_inputs})
        self._origins: dict[ir.Value, fx.Node] = {}
        self.owners: dict[str, int] = {}
        for node, result in exported.values.items():
            if result not in self._origins:
                self._origins[result] = node
                self._name(node, result)
        # The exporter's names for the other values come from a second trace, and may be taken by now.
        graph = exported.model.graph
        others = [*graph.initializers.values(), *(item for node in graph for item in node.outputs)]
        self._fresh = Names([*self.nodes, *(item.name for item in others)]).fresh
        taken = set(self.nodes)
        for item in others:
            if item.name and (item.is_initializer() or item not in self._origins):
                if item.name in taken:
                    item.name = self._fresh(item.name)
                taken.add(item.name)

    def region(self, indices: Sequence[int]) -> Translation:
        operations, inside = self._operations, set(indices)
        members = operations.members(indices)
        others = operations.members(i for i in range(len(operations.nodes)) if i not in inside)
        needed = dict.fromkeys([*operations.results, *operations.reads(others)])
        outputs = {self.names[node]: node for node in needed if operations.index.get(node) in inside}
        model = self.extract(members, outputs)
        inputs = signature(model)[0]
        shapes = {spec.name: evaluate(value(self.nodes[spec.name]).shape, self._sizes) for spec in inputs}
        values = self._exported.values
        twins = {
            operations.index.get(self._origins[values[n]]): operations.index[n]
            for n in members
            if n in values
        }
        owners = {name: i if i in inside else twins.get(i, i) for name, i in self.owners.items()}
        return Translation(model, shapes, owners)

    def extract(
        self, members: Sequence[fx.Node], outputs: Mapping[str, fx.Node], inputs: Sequence[fx.Node] = ()
    ) -> ir.Model:
        """A model of these nodes. It takes what they read, and `inputs` even if they do not."""
        values, inside = self._exported.values, set(members)
        if not outputs or not all(node in values for node in outputs.values()):
            raise Untranslatable("its results are unused, constant or the model's own inputs", ())
        given = {values[n]: n for n in self._operations.reads(members) if n not in inside and n in values}
        results = list(dict.fromkeys(values[node] for node in outputs.values()))
        graph, sources = self._copy(results, given, inside)
        copies = dict(zip(results, graph.outputs, strict=True))
        graph.outputs.clear()
        for name, node in outputs.items():
            graph.outputs.append(self._output(graph, copies[values[node]], name, node))
        self._settle_inputs(graph, sources, set(given.values()), inputs)
        graph.opset_imports.update(self._exported.model.opset_imports)
        return ir.Model(graph, ir_version=self._exported.model.ir_version)

    def declare(self, node: fx.Node) -> ir.Value:
        tensor = value(node)
        shape = ir.Shape([self._dimension(expression(dim)) for dim in tensor.shape])
        return ir.val(self.names[node], ir.DataType.from_numpy(dtype_of(tensor)), shape)

    def _dimension(self, dim: sympy.Expr) -> int | str:
        if dim.is_number:
            return int(dim)
        return self._size_names.setdefault(dim, f"size_{len(self._size_names)}")

    def _name(self, node: fx.Node, result: ir.Value) -> None:
        """Names the ONNX nodes between this result and earlier ones after the node that they come from."""
        if result.is_initializer():
            return
        result.name, stack = self.names[node], [result]
        index = self._operations.index.get(node)
        while stack and index is not None:
            producer = stack.pop().producer()
            if producer is None or producer.meta.get("named"):
                continue
            producer.meta["named"] = True
            producer.name = self._fresh(f"{self._operations.nodes[index].name}/{producer.op_type}")
            for output in producer.outputs:
                if output.name and output is not result:
                    output.name = self._fresh(producer.name)
            self.owners |= {producer.name: index, self.names[node]: index}
            stack += reads(producer)

    def _copy(
        self, results: Sequence[ir.Value], given: Mapping[ir.Value, fx.Node], inside: set[fx.Node]
    ) -> tuple[ir.Graph, list[fx.Node]]:
        """What computes the results, back to the tensors of other nodes, and those nodes.

        The exporter merges equal computations, also across regions. Each region then gets its own copy.
        """
        sources: dict[ir.Value, fx.Node] = {}
        seen, stack = set(), list(results)
        measured: dict[ir.Value, None] = {}
        while stack:
            if (item := stack.pop()) in seen:
                continue
            seen.add(item)
            origin = given.get(item) or (self._origins.get(item) if item.is_graph_input() else None)
            if origin is not None and origin not in inside and not item.is_initializer():
                sources[item] = origin
            elif producer := item.producer():
                for operand in reads(producer):
                    if standard_op(producer) == "Shape" and operand in self._origins:
                        measured[operand] = None
                    else:
                        stack.append(operand)
        sources |= {item: given.get(item) or self._origins[item] for item in measured if item not in seen}
        whole = self._exported.model.graph
        nodes = [node for node in whole if any(v in seen and v not in sources for v in node.outputs)]
        constants = [item for item in whole.initializers.values() if item in seen]
        view = ir.GraphView(list(sources), results, nodes=nodes, initializers=constants, name="region")
        return view.clone(), list(sources.values())

    def _output(self, graph: ir.Graph, result: ir.Value, name: str, node: fx.Node) -> ir.Value:
        narrow = value(node).dtype == torch.bfloat16
        if result.name == name and result.producer() and not narrow:
            return result
        if result.name == name:
            result.name = f"{name}/wide"
        attributes = {"to": ir.DataType.BFLOAT16} if narrow else {}
        last = ir.node("Cast" if narrow else "Identity", [result], attributes, name=f"{name}/output")
        last.outputs[0].name = name
        graph.append(last)
        return last.outputs[0]

    def _settle_inputs(
        self, graph: ir.Graph, sources: Sequence[fx.Node], given: set[fx.Node], also: Sequence[fx.Node]
    ) -> None:
        """Declare the inputs, less those that serve only for sizes which others have too."""
        old = dict(zip(sources, graph.inputs, strict=True))
        for node, item in list(old.items()):
            if _is_only_measured(item):
                self._measure_elsewhere(node, old)
            elif node not in given and node.op != "placeholder":
                raise Untranslatable(f"its ONNX form reads '{node.name}', and the operation does not", ())
        old = {node: item for node, item in old.items() if item.uses()}
        graph.inputs.clear()
        for node in sorted({*old, *also}, key=self._position.__getitem__):
            graph.inputs.append(new := self.declare(node))
            if node in old and new.dtype == ir.DataType.BFLOAT16:
                cast = ir.node("Cast", [new], {"to": ir.DataType.FLOAT}, name=f"{new.name}/input")
                cast.outputs[0].name = f"{new.name}/widened"
                graph.insert_before(graph[0], cast)
                new = cast.outputs[0]
            if node in old:
                old[node].replace_all_uses_with(new)

    def _measure_elsewhere(self, node: fx.Node, inputs: dict[fx.Node, ir.Value]) -> None:
        """Have the `Shape` nodes of an input read the others, or an input of the model, which is added."""

        def fetch(symbol: sympy.Symbol) -> Axis:
            for source in self._model_inputs:
                if symbol in (sizes := _sizes(source)):
                    return inputs.setdefault(source, self.declare(source)), sizes.index(symbol)
            raise Unmeasurable

        known = {
            size: (item, axis)
            for other, item in reversed(inputs.items())
            for axis, size in enumerate(_sizes(other))
            if not _is_only_measured(item)
        }
        try:
            for user in inputs[node].consumers():
                remeasure(user, _sizes(node), known, fetch)
        except Unmeasurable:
            raise Untranslatable(f"its ONNX form needs the size of '{node.name}'", ()) from None


def _sizes(node: fx.Node) -> list[sympy.Expr]:
    return list(map(expression, value(node).shape))


def _size_names(inputs: Mapping[str, Sequence[sympy.Expr]]) -> dict[sympy.Expr, str]:
    """The batch, and each other free size named after the first input and axis that has it."""
    places = [(name, axis, size) for name, sizes in inputs.items() for axis, size in enumerate(sizes)]
    names = {
        size: re.sub(r"\W", "_", f"{name}_{axis}")
        for name, axis, size in reversed(places)
        if size.free_symbols
    }
    batch = next((size for _, axis, size in places if axis == 0 and size.is_Symbol), None)
    return names if batch is None else names | {batch: BATCH}


def _is_only_measured(item: ir.Value) -> bool:
    return all(standard_op(user) == "Shape" for user in item.consumers())
