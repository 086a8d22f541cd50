"""The registry of MXNet operator converters, and the builder through which they emit ONNX nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.frontends.mxnet.attributes import Attributes
from tensorgraft.frontends.mxnet.symbol import Node

OPSET = 21
TO_THE_END = 2**63 - 1


class Call(Attributes):
    """One MXNet node being converted. The ONNX nodes and constants that it emits are named afterwards."""

    def __init__(self, node: Node, inputs: Sequence[ir.Value]) -> None:
        super().__init__(node)
        self.inputs = inputs
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []

    def operands(self, count: int) -> Sequence[ir.Value]:
        if len(self.inputs) != count:
            raise self.error(f"has {len(self.inputs)} inputs where it takes {count}. Export the model again")
        return self.inputs

    @property
    def x(self) -> ir.Value:
        """The only input."""
        return self.operands(1)[0]

    def require_shape(self, value: ir.Value, *shape: int | None) -> None:
        """Check a parameter's shape, to catch one from another model. None matches any size."""
        if value.const_value is not None:
            found = value.const_value.shape.numpy()
            if len(found) != len(shape) or any(n not in (None, m) for n, m in zip(shape, found, strict=True)):
                raise self.error(
                    f"needs '{value.name}' to have shape {str(shape).replace('None', 'any')}, and it has "
                    f"{found}. Check that the symbol and the parameters are of one model"
                )

    def weighted(self, outputs: int, *, no_bias: bool = False) -> Sequence[ir.Value]:
        """The input, the weight, and the bias if there is one."""
        operands = self.operands(3 - self.flag("no_bias", no_bias))
        for bias in operands[2:]:
            self.require_shape(bias, outputs)
        return operands

    def add(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Adds an ONNX node. Python floats become float32 constants, and integers int64."""
        values = [value if isinstance(value, ir.Value | None) else self._constant(value) for value in inputs]
        self.nodes.append(ir.node(op, values, attributes, num_outputs=attributes.get("num_outputs", 1)))
        return self.nodes[-1].outputs[0]

    def dims(self, value: ir.Value, start: int, end: int | None = None) -> ir.Value:
        """`value.shape[start:end]`, which is folded away once the shapes are known."""
        return self.add("Shape", value, start=start, end=end)

    def along(self, vector: ir.Value, x: ir.Value, axis: int) -> ir.Value:
        """The vector, shaped to broadcast along an axis of `x`."""
        ones = self.add("Expand", [1], self.add("Shape", self.dims(x, axis)))
        target = self.add("Concat", [-1], self.add("Slice", ones, [1], [TO_THE_END]), axis=0)
        return self.add("Reshape", vector, target)

    def _constant(self, value: Any) -> ir.Value:
        array = np.asarray(value)
        with np.errstate(over="ignore"):
            array = array.astype(np.float32 if array.dtype.kind == "f" and array.size else np.int64)
        self.constants.append(ir.Value(const_value=ir.tensor(array)))
        return self.constants[-1]


Converter = Callable[[Call], ir.Value | Sequence[ir.Value]]


@dataclass(frozen=True)
class Operator:
    convert: Converter
    weighted: bool  # the inputs after the first are parameters
    labelled: bool  # the inputs after the first are for training


OPERATORS: dict[str, Operator] = {}


def converts(*ops: str, weighted: bool = False, labelled: bool = False) -> Callable[[Converter], Converter]:
    """Register a converter, which returns outputs of the ONNX nodes that it has added."""

    def register(convert: Converter) -> Converter:
        OPERATORS.update(dict.fromkeys(ops, Operator(convert, weighted, labelled)))
        return convert

    return register
