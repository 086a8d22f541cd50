"""Replacing a node of a specialised model by others, whose shapes are inferred as they are added."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from tensorgraft.graph.arithmetic import Arithmetic
from tensorgraft.graph.batch_shapes import refine
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.inference import infer


@dataclass(frozen=True)
class Rebuilder:
    model: ir.Model
    editor: Editor
    node: ir.Node

    def add(self, op: str, *inputs: ir.Value | ArrayLike, **attributes: Any) -> ir.Value:
        value = self.editor.insert(self.node, op, *inputs, **attributes)
        infer(self.model, self.editor.added[-1])
        refine(self.editor.added[-1], Arithmetic())
        return value

    def reshape(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        """The one size that follows the batch is given as -1."""
        same = [size if isinstance(size, int) else -1 for size in value.shape or ()] == list(sizes)
        return value if same else self.add("Reshape", value, np.array(sizes, np.int64))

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
