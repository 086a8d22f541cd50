"""A list of ONNX nodes under construction."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from tensorgraft.graph.editor import Names
from tensorgraft.graph.opset import AXES_AS_INPUT

Operand = ir.Value | NDArray[Any] | np.generic | None


class Nodes:
    """Collects nodes in running order. NumPy operands become initializers."""

    def __init__(self, names: Names, opset: int, *, contrib: bool = True) -> None:
        self.names = names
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

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """The first axis takes whatever is left, so it follows the batch."""
        return self("Reshape", value, integers(-1, *shape[1:]))


def integers(*values: int) -> NDArray[np.int64]:
    return np.array(values, np.int64)
