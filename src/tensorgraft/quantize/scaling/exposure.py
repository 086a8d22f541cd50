"""How much a single large value of a tensor can matter, which decides whether its range may clip any."""

from collections.abc import Callable
from typing import Literal

from tensorgraft.ir.layer import Attention, Composite, Layer, Normalise, Pool
from tensorgraft.ir.program import Program

# averaged: every path to an output goes through a global mean, in which a few clipped values are lost. Or it
#   is a feature map, and every path goes through a transformer, which normalises them.
# bounded: it follows a normalisation or a global mean, so new data cannot take it much further.
# exposed: a large value may be the answer, as a confident box is, and grows with the model's input.
Exposure = Literal["averaged", "bounded", "exposed"]


def exposures(program: Program) -> dict[str, Exposure]:
    """For each tensor of the program."""
    averaged = _only_reaching(program, lambda layer: _is_global_mean(program, layer))
    normalised = _only_reaching(program, _normalises)
    bounded: set[str] = set()
    for layer in program.layers:
        # Attention's result lies among its values, whatever the mask.
        sources = (layer.value,) if isinstance(layer, Attention) else layer.reads
        if (sources and bounded.issuperset(sources)) or _normalises(layer) or _is_global_mean(program, layer):
            bounded.add(layer.output)
    averaged |= {name for name in normalised - bounded if len(program.tensors[name].shape) == 4}
    return {
        name: "averaged" if name in averaged else "bounded" if name in bounded else "exposed"
        for name in program.tensors
    }


def _only_reaching(program: Program, barrier: Callable[[Layer], bool]) -> set[str]:
    """The tensors whose every path to an output passes through such a layer."""
    found: set[str] = set()
    for layer in reversed(program.layers):
        behind = (barrier(reader) or reader.output in found for reader in program.readers[layer.output])
        if layer.output not in program.outputs and all(behind):
            found.add(layer.output)
    return found


def _is_global_mean(program: Program, layer: Layer) -> bool:
    return (
        isinstance(layer, Pool)
        and layer.kind == "average"
        and program.tensors[layer.output].image[1:3] == (1, 1)
    )


def _normalises(layer: Layer) -> bool:
    steps = layer.steps.layers if isinstance(layer, Composite) else (layer,)
    return any(isinstance(step, Normalise) for step in steps)
