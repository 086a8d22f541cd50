"""What a `Recurrent` layer means, in plain NumPy."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.layer import Recurrent

Array = NDArray[Any]

ACTIVATIONS: Mapping[str, Callable[[Array], Array]] = {
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
}


def recur(layer: Recurrent, real: Mapping[str, Array]) -> NDArray[np.float32]:
    sequences, steps, _ = real[layer.input].shape
    inputs = (
        real[layer.input].astype(np.float64).reshape(sequences, steps, len(layer.reverse), -1, layer.units)
    )
    lengths = np.full(sequences, steps) if layer.lengths is None else real[layer.lengths].clip(0, steps)
    result = np.zeros((sequences, steps + layer.states, len(layer.reverse), layer.units))
    for sequence, direction in np.ndindex(sequences, len(layer.reverse)):
        state = [real[name][sequence, direction] if name else np.zeros(layer.units) for name in layer.initial]
        for place in range(int(lengths[sequence]))[:: -1 if layer.reverse[direction] else 1]:
            state = _step(layer, direction, inputs[sequence, place, direction], *state)
            result[sequence, place, direction] = state[0]
            result[sequence, steps : steps + len(state), direction] = state
    return result.astype(np.float32)


def _step(layer: Recurrent, direction: int, x: Array, h: Array, c: Any = None) -> list[Array]:
    def activated(number: int, value: Array) -> Array:
        bound = np.inf if layer.clip is None else layer.clip
        return ACTIVATIONS[layer.activations[number]](value.clip(-bound, bound))

    weight = layer.weight[direction].astype(np.float64)
    sums = x + weight @ h
    if layer.cell == "RNN":
        return [activated(0, sums[0])]
    if layer.cell == "GRU":
        update, reset = activated(0, sums[:2])
        if layer.reset_bias is None:
            candidate = x[2] + weight[2] @ (reset * h)
        else:
            candidate = x[2] + reset * (weight[2] @ h + layer.reset_bias[direction])
        return [(1 - update) * activated(1, candidate) + update * h]
    peep = np.zeros(3) if layer.peepholes is None else layer.peepholes[direction]
    c = activated(0, sums[2] + peep[2] * c) * c + activated(0, sums[0] + peep[0] * c) * activated(1, sums[3])
    return [activated(0, sums[1] + peep[1] * c) * ACTIVATIONS[layer.activations[2]](c), c]
