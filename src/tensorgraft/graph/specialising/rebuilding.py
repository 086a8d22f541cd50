"""Replacing a node of a specialised model by others, whose shapes are inferred as they are added."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from tensorgraft.graph.editor import Editor, Operand
from tensorgraft.graph.inference import infer
from tensorgraft.graph.nodes import constant
from tensorgraft.graph.shape_rules import refine
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.size_nodes import SizeNodes
from tensorgraft.shapes.dim import Dim, all_fixed, is_free


@dataclass(frozen=True)
class Rebuilder:
    model: ir.Model
    editor: Editor
    size_nodes: SizeNodes
    node: ir.Node

    def at(self, node: ir.Node) -> "Rebuilder":
        return replace(self, node=node)

    def add(self, op: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        value = self.editor.insert(self.node, op, *inputs, **attributes)
        infer(self.model, self.editor.added[-1])
        refine(self.editor.added[-1])
        return value

    def sizes(self, dims: Sequence[Dim]) -> ir.Value:
        return self.size_nodes.vector(dims)

    def count(self, first: Dim, length: Dim) -> ir.Value:
        """So many consecutive integers."""
        return self.add("Range", *map(self.size_nodes.scalar, (first, first + length, 1)))

    def reshape(self, value: ir.Value, dims: Sequence[Dim]) -> ir.Value:
        if (array := constant(value)) is not None and not is_free(*dims):
            return self.editor.constant(f"{self.node.name}/reshaped", array.reshape(all_fixed(dims)))
        return (
            value
            if known_shape(value) == tuple(dims)
            else self.add("Reshape", value, self.size_nodes.target(dims))
        )

    def finish(self, value: ir.Value) -> None:
        """A new value takes the place and the name of the node's output."""
        self.editor.replace(self.node, [value], rename=True)

    def substitute(self, old: ir.Value, write: Callable[["Rebuilder"], ir.Value]) -> ir.Value:
        """Puts what `write` gives in the place of one output. A value that exists already keeps its name."""
        start = len(self.editor.added)
        new = write(self)
        if len(self.editor.added) == start and old.is_graph_output():
            new = self.add("Identity", new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if len(self.editor.added) > start:
            old.name, new.name = new.name, old.name
        return new
