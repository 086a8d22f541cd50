"""How much a single large value of a tensor can matter, which decides whether its range may clip any."""

from typing import Literal

from tensorgraft.ir.layer import Attention, Composite, Layer, Normalise, Pool, Reduce
from tensorgraft.ir.program import Program

# averaged: every path to an output goes through a global mean, in which a few clipped values are lost.
# bounded: it follows a normalisation or a global mean, so new data cannot take it much further.
# exposed: a large value may be the answer, as a confident box is, and grows with the model's input.
Exposure = Literal["averaged", "bounded", "exposed"]


def exposures(program: Program) -> dict[str, Exposure]:
    """For each tensor of the program."""
    averaged: set[str] = set()
    for layer in reversed(program.layers):
        readers = program.readers[layer.output]
        if layer.output not in program.outputs and all(
            _is_global_mean(program, reader) or reader.output in averaged for reader in readers
        ):
            averaged.add(layer.output)
    bounded: set[str] = set()
    for layer in program.layers:
        # Attention's result lies among its values, whatever the mask.
        sources = (layer.value,) if isinstance(layer, Attention) else layer.reads
        if (sources and bounded.issuperset(sources)) or _normalises(layer) or _is_global_mean(program, layer):
            bounded.add(layer.output)
    return {
        name: "averaged" if name in averaged else "bounded" if name in bounded else "exposed"
        for name in program.tensors
    }


def _is_global_mean(program: Program, layer: Layer) -> bool:
    return (
        isinstance(layer, Pool)
        and layer.kind == "average"
        and program.tensors[layer.output].image[1:3] == (1, 1)
    )


def _normalises(layer: Layer) -> bool:
    if isinstance(layer, Composite):
        return any(isinstance(step, Normalise | Reduce) for step in layer.steps.layers)
    return isinstance(layer, Normalise)
