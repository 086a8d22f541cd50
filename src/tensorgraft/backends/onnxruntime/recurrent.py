"""A `Recurrent` layer as ONNX's LSTM, GRU or RNN, for simulation."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.onnxruntime.nodes import Nodes, Operand, integers
from tensorgraft.ir.layer import Recurrent


def recur(emit: Nodes, layer: Recurrent, real: Mapping[str, ir.Value]) -> ir.Value:
    """One node for each direction. Its input is already projected, so its input weights are the identity."""
    width = layer.weight.shape[1] * layer.units
    identity = emit.constant(np.eye(width, dtype=np.float32)[None])
    lengths = emit.cast(real[layer.lengths], np.int32) if layer.lengths else None

    def part(name: str, start: int, size: int, axis: int) -> ir.Value:
        taken = emit("Slice", real[name], integers(start), integers(start + size), integers(axis))
        return emit.transpose(taken, (1, 0, 2))

    parts = []
    for direction, reverse in enumerate(layer.reverse):
        bias = np.zeros((1, 2 * width), np.float32)
        attributes: dict[str, Any] = {"hidden_size": layer.units, "activations": layer.activations}
        attributes |= {"direction": "reverse" if reverse else "forward"}
        attributes |= {} if layer.clip is None else {"clip": layer.clip}
        if layer.reset_bias is not None:
            bias[0, -layer.units :], attributes["linear_before_reset"] = layer.reset_bias[direction], 1
        operands: list[Operand] = [part(layer.input, direction * width, width, 2), identity]
        operands += [layer.weight[direction].astype(np.float32).reshape(1, width, -1), bias, lengths]
        operands += [part(name, direction, 1, 1) if name else None for name in layer.initial]
        if layer.peepholes is not None:
            operands.append(layer.peepholes[direction].astype(np.float32).reshape(1, -1))
        hidden, *states = emit.several(layer.cell, 1 + len(layer.initial), *operands, **attributes)
        states += [emit("Sub", states[0], states[0])] * (layer.states - len(states))
        parts.append(emit("Concat", emit("Squeeze", hidden, integers(1)), *states, axis=0))
    return emit.transpose(emit("Concat", *parts, axis=2), (1, 0, 2))
