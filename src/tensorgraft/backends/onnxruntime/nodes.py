"""A list of ONNX nodes under construction."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.opset import AXES_AS_INPUT
from tensorgraft.graph.size_nodes import SizeNodes
from tensorgraft.shapes.dim import Dim, at_most, ceil_divide

Operand = ir.Value | NDArray[Any] | np.generic | None


class Nodes:
    """Collects nodes in running order. NumPy operands become initializers."""

    def __init__(self, editor: Editor, opset: int, *, contrib: bool = True) -> None:
        self.names = editor.names
        self._sizes = SizeNodes(editor)
        self.opset = opset
        self.contrib = contrib  # whether ONNX Runtime's own operators may be used
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self.prefix = ""  # of the names given from now on, so that a profile shows the model's own

    def __call__(self, op: str, *operands: Operand, domain: str = "", **attributes: Any) -> ir.Value:
        inputs = [o if o is None or isinstance(o, ir.Value) else self.constant(o) for o in operands]
        name = self.names.fresh(f"{self.prefix}/{op}")
        node = ir.node(op, inputs, attributes, domain=domain, name=name, outputs=[ir.val(name)])
        self.nodes.append(node)
        return node.outputs[0]

    def like(self, node: ir.Node, operands: Sequence[Operand]) -> Sequence[ir.Value]:
        """All outputs of a copy of the node that reads these operands."""
        attributes: dict[str, Any] = dict(node.attributes)
        return self.several(node.op_type, len(node.outputs), *operands, domain=node.domain, **attributes)

    def several(self, op: str, count: int, *operands: Operand, **attributes: Any) -> Sequence[ir.Value]:
        """The outputs of a node that has `count` of them."""
        self(op, *operands, **attributes)
        node = self.nodes[-1]
        node.resize_outputs(count)
        for value in node.outputs[1:]:
            value.name = self.names.fresh(str(node.name))
        return node.outputs

    def constant(self, array: ArrayLike) -> ir.Value:
        name = self.names.fresh(f"{self.prefix}/constant")
        tensor = ir.Tensor(np.array(array, copy=None, order="C"), name=name)
        self.initializers.append(ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
        return self.initializers[-1]

    def subgraph(self, write: Callable[[], ir.Value]) -> ir.Graph:
        """A graph of the nodes that `write` emits. It may read any value from before."""
        outer, self.nodes = self.nodes, []
        output = write()
        inner, self.nodes = self.nodes, outer
        return ir.Graph([], [output], nodes=inner, name=output.name)

    def cast(self, value: Operand, dtype: np.dtype[Any] | type[np.generic]) -> ir.Value:
        return self("Cast", value, to=int(ir.DataType.from_numpy(np.dtype(dtype))))

    def reduce(self, op: str, value: ir.Value, axis: int) -> ir.Value:
        if op == "ReduceSum" or self.opset >= AXES_AS_INPUT:
            return self(op, value, integers(axis))
        return self(op, value, axes=[axis])

    def transpose(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        return value if list(order) == sorted(order) else self("Transpose", value, perm=list(order))

    def reshape(self, value: ir.Value, shape: Sequence[Dim]) -> ir.Value:
        return self("Reshape", value, self._sizes.target(shape))

    def sizes(self, *dims: Dim) -> ir.Value:
        return self._sizes.vector(dims)

    def number(self, size: Dim) -> ir.Value:
        """A size as a float32 scalar."""
        return self.cast(self._sizes.scalar(size), np.float32)

    def arange(self, size: Dim, dtype: type[np.generic] = np.int64) -> ir.Value:
        if isinstance(size, int):
            return self.constant(np.arange(size).astype(dtype))
        return self.cast(self("Range", np.int64(0), self._sizes.scalar(size), np.int64(1)), dtype)

    def triangle(self, rows: Dim, columns: Dim) -> ir.Value:
        """True on and below the diagonal."""
        return self("LessOrEqual", self.arange(columns), self("Unsqueeze", self.arange(rows), integers(1)))

    def table(self, array: NDArray[Any], shape: Sequence[Dim]) -> ir.Value:
        """A constant that broadcasts to this shape, as `ir/tables.py` defines for free sizes."""
        value = self.constant(array)
        for axis in range(-array.ndim, 0):
            if (size := array.shape[axis]) not in (1, shape[axis]):
                if not at_most(shape[axis], size):
                    repeats: list[Dim] = [1] * array.ndim
                    repeats[axis] = ceil_divide(shape[axis], size)
                    value = self("Tile", value, self.sizes(*repeats))
                value = self("Slice", value, integers(0), self.sizes(shape[axis]), integers(axis))
        return value


def integers(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)
