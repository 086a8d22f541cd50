"""An epilogue as ONNX nodes. Each is a pass over memory, so activations get their own operators back."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.onnxruntime.nodes import Nodes
from tensorgraft.graph.opset import CONTRIB
from tensorgraft.ir.expression import RESULT, Apply, Constant, Expression, Leaf, Operator, walk
from tensorgraft.ir.passes.activations import spelled_out


def write(emit: Nodes, epilogue: Expression, leaf: Callable[[Leaf], ir.Value]) -> ir.Value:
    """The nodes that an activation replaces are written too, and are left for pruning."""
    values: dict[Expression, ir.Value] = {}
    for node in walk(epilogue):
        if not isinstance(node, Apply):
            values[node] = leaf(node)
            continue
        if node.operator in ("Gelu", "GeluTanh"):
            values[node] = _gelu(emit, node.operator, values[node.operands[0]])
            continue
        match _scalar_steps(node):
            case [("Min", 1, _), ("Max", 0, _), ("Add", beta, _), ("Mul", alpha, x), *_]:
                values[node] = emit("HardSigmoid", values[x], alpha=alpha, beta=beta)
            case [("Min", high, _), ("Max", low, x), *_] if low <= high:
                values[node] = emit("Clip", values[x], np.float32(low), np.float32(high))
            case [("Max", 0, x), *_]:
                values[node] = emit("Relu", values[x])
            case _:
                values[node] = _apply(emit, node.operator, [values[operand] for operand in node.operands])
    return values[epilogue]


def _gelu(emit: Nodes, operator: Operator, x: ir.Value) -> ir.Value:
    if emit.contrib:
        return emit("Gelu" if operator == "Gelu" else "FastGelu", x, domain=CONTRIB)
    return write(emit, spelled_out(operator, RESULT), partial(_in_gelu, emit, x))


def _in_gelu(emit: Nodes, x: ir.Value, leaf: Leaf) -> ir.Value:
    return emit.constant(leaf.value) if isinstance(leaf, Constant) else x


def _apply(emit: Nodes, operator: Operator, operands: list[ir.Value]) -> ir.Value:
    """Truth is a number in an expression, and a type of its own in ONNX."""
    if operator == "Where":
        operands[0] = emit.cast(operands[0], np.bool_)
    value = emit(operator, *operands)
    return emit.cast(value, np.float32) if operator in ("Less", "LessOrEqual", "Equal") else value


def _scalar_steps(node: Expression) -> list[tuple[str, float, Expression]]:
    """The operations with a scalar that end an expression, last first: operator, scalar, other operand."""
    steps = []
    while (
        isinstance(node, Apply) and isinstance(last := node.operands[-1], Constant) and last.value.ndim == 0
    ):
        steps.append((str(node.operator), float(last.value), node.operands[0]))
        node = node.operands[0]
    return steps
