"""ONNX nodes that compute a `Dim` from the shapes of the model's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.shapes import hold_sizes
from tensorgraft.shapes.dim import Atom, Dim, Expr, Symbol, at_most, is_free, terms_of


class SizeNodes:
    """The nodes go to the start of the graph, where every later node and body can read them.

    The graph is to be sorted afterwards if a size is read back from the data.
    """

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._vectors: dict[tuple[Dim, ...], ir.Value] = {}
        self._last: ir.Node | None = None

    def vector(self, dims: Sequence[Dim]) -> ir.Value:
        """An int64 vector of these sizes."""
        key = tuple(dims)
        if key not in self._vectors:
            if not is_free(*key):
                value = self._editor.constant("size/constant", np.array(key, np.int64))
            elif len(key) > 1:
                value = self._add("Concat", *(self.vector([dim]) for dim in key), length=len(key), axis=0)
            else:
                assert isinstance(key[0], Expr)
                value = self._atom(atom) if (atom := key[0].atom) else self._polynomial(key[0])
            hold_sizes(value, np.array(key, object))
            self._vectors[key] = value
        return self._vectors[key]

    def target(self, dims: Sequence[Dim]) -> ir.Value:
        """A shape for Reshape. It is a constant if -1 can stand for its only free size."""
        alone = sum(map(is_free, dims)) == 1
        return self.vector([-1 if alone and is_free(dim) else dim for dim in dims])

    def scalar(self, dim: Dim) -> ir.Value:
        if isinstance(dim, int):
            return self._editor.constant("size/constant", np.int64(dim))
        value = self._add("Squeeze", self.vector([dim]), length=None)
        hold_sizes(value, np.array(dim, object))
        return value

    def _polynomial(self, dim: Expr) -> ir.Value:
        (monomial, coefficient), *others = terms_of(dim).items()
        first = Expr({monomial: coefficient})
        if others:
            return self._add("Add", self.vector([first]), self.vector([dim - first]))
        factor = coefficient if coefficient != 1 else Expr({monomial[:1]: 1})
        return self._add("Mul", self.vector([factor]), self.vector([first // factor]))

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Symbol) and atom.holder:
            holder = next(x for node in self._editor.graph for x in node.outputs if x.name == atom.holder)
            return self._add("Reshape", holder, self.vector([1]))
        if isinstance(atom, Symbol):
            assert atom.source, "only an input's size can be read at run time"
            name, axis = atom.source
            source = next(value for value in self._editor.graph.inputs if value.name == name)
            shape = self._add("Shape", source, length=len(source.shape or ()))
            hold_sizes(shape, np.full(len(source.shape or ()), None))
            return self._add("Gather", shape, self.vector([axis]))
        left, right = self.vector([atom.left]), self.vector([atom.right])
        if atom.operator != "//":
            return self._add(atom.operator.title(), left, right)
        if not at_most(0, atom.left):  # Div truncates
            left = self._add("Sub", left, self._add("Mod", left, right))
        return self._add("Div", left, right)

    def _add(self, op: str, *inputs: ir.Value, length: int | None = 1, **attributes: Any) -> ir.Value:
        graph, name = self._editor.graph, self._editor.names.fresh(f"size/{op}")
        output = ir.val(name, ir.DataType.INT64, [] if length is None else [length])
        node = ir.node(op, inputs, attributes, outputs=[output], name=name)
        if self._last:
            self._last.append(node)
        else:
            graph[0].prepend(node)
        self._last = node
        return output
