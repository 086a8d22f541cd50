"""LSTM, GRU and RNN: one GEMM for the inputs of all steps and directions, and then the recurrence."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tensorgraft.graph.nodes import is_needed
from tensorgraft.ir.layer import Conv, Recurrent
from tensorgraft.ir.operators.program_builder import ProgramBuilder, natural
from tensorgraft.ir.operators.selection import select, strided
from tensorgraft.ir.operators.table import (
    Unsupported,
    constant_array,
    dims,
    is_constant,
    lowers,
    operand,
    optional_operand,
)
from tensorgraft.ir.recurrence import ACTIVATIONS
from tensorgraft.shapes.dim import Dims, all_fixed
from tensorgraft.shapes.guards import simplified

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_USUAL_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
_REVERSE = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_MOST_UNITS = 4096
_BATCH_FIRST = 1, 0, 2


@lowers("LSTM", "GRU", "RNN")
def recurrent(builder: ProgramBuilder, node: ir.Node) -> None:
    """On a GPU. Constant weights, up to 4,096 units, Sigmoid, Tanh or Relu; no `layout` or `input_forget`."""
    attributes, cell, source = node.attributes, node.op_type, operand(node, 0)
    for name in ("layout", "input_forget"):
        if attributes.get_int(name, 0):
            raise Unsupported(f"the attribute {name}")
    reverse = _REVERSE.get(attributes.get_string("direction", "forward"))
    if reverse is None or len(dims(source)) != 3:
        raise Unsupported("an unknown direction, or an input that does not have three axes")
    (steps, sequences, channels), directions, gates = dims(source), len(reverse), _GATES[cell]
    units = constant_array(operand(node, 2), "weights").shape[-1]
    if units > _MOST_UNITS:
        raise Unsupported(f"{units:,} units")
    weight = _weights(node, 1, (directions, gates * units, channels))
    bias = _weights(node, 3, (directions, 2 * gates * units)).astype(np.float32)
    bias, reset_bias = bias.reshape(directions, 2, gates, units), None
    if attributes.get_int("linear_before_reset", 0):
        reset_bias, bias[:, 1, 2] = bias[:, 1, 2].copy(), 0

    projection = Conv(
        nodes=(str(node.name),),
        input=builder.read(source, _BATCH_FIRST),
        output=builder.write(
            builder.step(source, (sequences, steps, directions * gates * units)), natural(3)
        ),
        weight=weight.reshape(-1, 1, 1, weight.shape[-1]),
        bias=bias.sum(axis=1).ravel(),
    )
    builder.add(projection)
    initial = (
        _state(builder, node, i, (directions, sequences, units)) for i in (5, 6)[: 1 + (cell == "LSTM")]
    )
    lengths, peepholes = optional_operand(node, 4), optional_operand(node, 7)
    layer = Recurrent(
        nodes=projection.nodes,
        input=projection.output,
        output="",
        cell=cell,
        weight=_weights(node, 2, (directions, gates * units, units)).reshape(directions, gates, units, units),
        reverse=reverse,
        activations=_activations(node, directions),
        initial=tuple(initial),
        lengths=builder.read(_activation(builder, node, lengths, (sequences,)), (0,)) if lengths else None,
        peepholes=_weights(node, 7, (directions, 3 * units)).reshape(-1, 3, units) if peepholes else None,
        reset_bias=reset_bias,
        clip=attributes.get_float("clip"),
    )
    history = builder.step(source, (sequences, steps + layer.states, directions * units))
    history.type = ir.TensorType(ir.DataType.FLOAT)
    builder.add(replace(layer, output=builder.write(history, natural(3))))
    for index, output in enumerate(node.outputs):
        if is_needed(output):
            first, count = (steps + index - 1, 1) if index else (0, steps)
            part = builder.step(source, (sequences, count, directions * units))
            select(builder, node, history, part, {1: strided(first, 1, count, dims(history)[1])})
            shape = (sequences, directions, units) if index else (sequences, steps, directions, units)
            order = _BATCH_FIRST if index else (2, 0, 1, 3)
            if tuple(dims(output)[axis] for axis in order) != shape:
                raise Unsupported("an output shape that does not follow from its inputs")
            builder.copy(
                layer.nodes, builder.read(part, natural(3)), natural(3), builder.write(output, order)
            )


def _weights(node: ir.Node, index: int, shape: Dims) -> NDArray[Any]:
    """Zeros if they are left out."""
    value = optional_operand(node, index)
    array = np.zeros(all_fixed(shape), np.float32) if value is None else constant_array(value, "weights")
    if array.shape != shape:
        raise Unsupported("weights and input whose shapes do not match")
    return array


def _state(builder: ProgramBuilder, node: ir.Node, index: int, shape: Dims) -> str | None:
    """The tensor that holds an initial state, or None for zeros."""
    value = optional_operand(node, index)
    if value is None:
        return None
    known = constant_array(value, "a state") if is_constant(value) else builder.repeated.get(value)
    if known is not None and not known.any():
        return None
    return builder.read(_activation(builder, node, value, shape), _BATCH_FIRST)


def _activation(builder: ProgramBuilder, node: ir.Node, value: ir.Value, shape: Dims) -> ir.Value:
    value = builder.filled(node, value) if is_constant(value) else value
    given = dims(value)
    if len(given) != len(shape) or any(simplified(a - b) != 0 for a, b in zip(given, shape, strict=True)):
        raise Unsupported("lengths or a state whose shape does not match the input")
    return value


def _activations(node: ir.Node, directions: int) -> tuple[str, ...]:
    usual = _USUAL_ACTIVATIONS[node.op_type]
    named = tuple(name.title() for name in node.attributes.get_strings("activations", usual * directions))
    first = named[: len(usual)]
    if not set(first) <= ACTIVATIONS.keys() or named[: len(usual) * directions] != first * directions:
        raise Unsupported(f"the activations {', '.join(named)}")
    return first
