"""Merges small products that read one tensor, such as a U-Net's projections of its time and its prompt.

Each is bound by its launch. This pass runs after quantization, on a backend where slices share memory.
"""

from collections import defaultdict
from dataclasses import replace

from tensorgraft.ir.expression import Result
from tensorgraft.ir.layer import Concat, Conv
from tensorgraft.ir.passes.projections import merge_products
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program
from tensorgraft.ir.verify import verified
from tensorgraft.shapes.dim import is_free, per_sample

_FEWEST = 4
_MOST_ELEMENTS = 1 << 21  # of their results for one sample, which are then all held at once
_ALIGNED = 8  # channels


def with_siblings_merged(program: Program) -> Program:
    siblings: defaultdict[object, list[Conv]] = defaultdict(list)
    for layer in program.layers:
        if isinstance(layer, Conv) and layer.is_product and isinstance(layer.epilogue, Result):
            output = program.tensors[layer.output]
            joined = any(isinstance(reader, Concat) for reader in program.readers[layer.output])
            placed = joined or layer.output in program.outputs or len(layer.weight) % _ALIGNED
            if not (placed or output.encoding or layer.supplied or is_free(*output.shape[1:])):
                siblings[layer.input, output.shape[:-1], output.dtype].append(layer)
    tensors, writer = dict(program.tensors), dict(program.writer)
    for convs in siblings.values():
        elements = sum(per_sample(tensors[conv.output].rows) * len(conv.weight) for conv in convs)
        if len(convs) >= _FEWEST and elements <= _MOST_ELEMENTS:
            merge_products(convs, tensors, writer)
    if writer == program.writer:
        return program
    return verified(
        replace(program, tensors=tensors, layers=schedule(writer, program.outputs)), "merging siblings"
    )
