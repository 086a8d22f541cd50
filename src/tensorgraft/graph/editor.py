"""Changes to a graph that keep its names unique and its outputs named as they were."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from tensorgraft.graph.names import absorb
from tensorgraft.graph.nodes import bodies, is_needed, writes

Operand = ir.Value | ArrayLike | None  # None leaves an optional input out


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._tries: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._tries[stem] += 1
            name = f"{stem}_{self._tries[stem]}"
        self._taken.add(name)
        return name


class Editor:
    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.added: list[ir.Node] = []
        nodes = list(graph.all_nodes())
        values = [value for node in nodes for value in node.outputs]
        for scope in (graph, *graph.subgraphs()):
            values += [*scope.inputs, *scope.initializers.values()]
        self.names = Names([node.name for node in nodes] + [value.name for value in values])

    def constant(self, stem: str, data: ArrayLike) -> ir.Value:
        name = self.names.fresh(stem)
        tensor = ir.tensor(np.asarray(data), name=name)
        value = ir.Value(
            name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(np.shape(data)), const_value=tensor
        )
        self.graph.register_initializer(value)
        return value

    def set_input(self, node: ir.Node, index: int, data: ArrayLike) -> None:
        """Gives the node a constant of its own: the one it had may have other readers."""
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, self.constant(f"{node.name}/input{index}", data))

    def insert(self, before: ir.Node, op: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Adds a node that does part of the work of `before`. Inputs that are not values become constants."""
        name = self.names.fresh(f"{before.name}/{op}")
        values = self._values(name, inputs)
        output = ir.Value(name=self.names.fresh(f"{name}/output"))
        node = ir.node(op, values, attributes, outputs=[output], name=name)
        self.place(before, node)
        return output

    def rewrite(self, node: ir.Node, op: str, *inputs: Operand, **attributes: Any) -> None:
        """Turns the node into this standard operator. It keeps its name and its outputs."""
        values = self._values(node.name, inputs)
        node.domain, node.op_type = "", op
        node.attributes.clear()
        node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(attributes)})
        node.resize_inputs(len(values))
        for index, value in enumerate(values):
            node.replace_input_with(index, value)

    def _values(self, name: str | None, inputs: Iterable[Operand]) -> list[ir.Value | None]:
        return [x if isinstance(x, ir.Value | None) else self.constant(f"{name}/input", x) for x in inputs]

    def place(self, before: ir.Node, node: ir.Node) -> None:
        absorb(node, before)
        before.prepend(node)
        self.added.append(node)

    def splice(
        self, before: ir.Node, body: ir.Graph, arguments: Sequence[ir.Value | None] = ()
    ) -> list[ir.Value]:
        """Moves a body's nodes into the graph, to read `arguments` for its inputs. Returns its outputs."""
        given = dict(zip(body.inputs, arguments, strict=False))
        results = [given.get(value) or value for value in body.outputs]
        constants, nodes = list(body.initializers.values()), list(body)
        for parameter, argument in given.items():
            for reader, index in parameter.uses():
                reader.replace_input_with(index, argument)
        body.outputs.clear()
        body.initializers.clear()
        body.remove(nodes)
        for value in (*constants, *(value for inner in nodes for value in writes(inner))):
            value.name = self.names.fresh(f"{before.name}/{value.name}")
        for value in constants:
            self.graph.register_initializer(value)
        for inner in nodes:
            inner.name = self.names.fresh(f"{before.name}/{inner.name or inner.op_type}")
            self.place(before, inner)
        return results

    def replace(self, node: ir.Node, values: Iterable[ir.Value], *, rename: bool = False) -> None:
        """Makes the node's readers read `values`, and removes it.

        A value takes the name of the output it replaces if `rename` is set or that is a graph output. Where
        it cannot give up its own name, an Identity stays to write the graph output.
        """
        for old, new in zip(node.outputs, values, strict=False):
            for reader, index in old.uses():
                reader.replace_input_with(index, new)
            if old.is_graph_output():
                if new.producer() is None or new.is_graph_output():
                    source, new = new, self.insert(node, "Identity", new)
                    new.type, new.shape = source.type, source.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
                new.name = old.name
            elif rename and new.producer() is not None and not new.is_graph_output():
                new.name = old.name
        self.remove(node)

    def remove(self, node: ir.Node) -> None:
        for body in bodies(node):
            for inner in body.all_nodes():
                inner.resize_inputs(0)
        self.graph.remove(node, safe=True)

    def prune(self) -> None:
        """Removes the nodes and constants that no output depends on."""
        # onnx-ir's pass for this also drops `training_mode` from BatchNormalization, which changes answers.
        for node in reversed(self.graph):
            if not any(map(is_needed, node.outputs)):
                self.remove(node)
        for name, value in list(self.graph.initializers.items()):
            if not is_needed(value):
                del self.graph.initializers[name]
