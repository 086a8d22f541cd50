"""Merges the products that make queries, keys and values from one tensor into one wider product."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import RESULT, Apply, Constant, Result
from tensorgraft.ir.layer import Attention, Conv, Layer, Resample
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import Tensor, unused_name


def with_projections_merged(program: Program) -> Program:
    """Each old result becomes a slice of the new one's channels."""
    siblings: defaultdict[object, list[Conv]] = defaultdict(list)
    for layer in program.layers:
        if isinstance(layer, Conv) and (reader := _attention_after(program, layer)):
            siblings[layer.input, reader].append(layer)
    tensors, writer = dict(program.tensors), dict(program.writer)
    for convs in (convs for convs in siblings.values() if len(convs) > 1):
        merge_products(convs, tensors, writer)
    return replace(program, tensors=tensors, layers=schedule(writer, program.outputs))


def merge_products(convs: Sequence[Conv], tensors: dict[str, Tensor], writer: dict[str, Layer]) -> None:
    """Put one product and its slices in the place of these, which read one tensor."""
    name, first = unused_name(f"{convs[0].output}@merged", tensors), tensors[convs[0].output]
    weight, bias = (np.concatenate(parts) for parts in zip(*((c.weight, c.bias) for c in convs), strict=True))
    scales = [conv.scale for conv in convs if conv.scale is not None]
    nodes = tuple(dict.fromkeys(node for conv in convs for node in conv.nodes))
    scale = np.concatenate(scales) if scales else None
    writer[name] = replace(convs[0], nodes=nodes, output=name, weight=weight, bias=bias, scale=scale)
    tensors[name] = replace(first, shape=(*first.shape[:-1], len(weight)), origin=None)
    start = 0
    for conv in convs:
        channels = Taps(np.arange(start, start := start + len(conv.weight), dtype=np.int32)[:, None])
        axes = *[None] * (len(first.shape) - 1), channels
        writer[conv.output] = Resample(nodes=(), input=name, output=conv.output, axes=axes)


def with_scales_gathered(program: Program) -> Program:
    """A slice of queries that is only scaled leaves that to the attention, and so needs no kernel."""
    writer = dict(program.writer)
    for layer in program.layers:
        source = writer.get(layer.query) if isinstance(layer, Attention) else None
        if (
            not isinstance(layer, Attention)
            or not isinstance(source, Resample)
            or source.output in program.outputs
        ):
            continue
        alone = (
            program.readers[source.output] == [layer] and source.output not in replace(layer, query="").reads
        )
        match source.epilogue:
            case Apply("Mul", (Result(), Constant(factor))) if (
                alone and not factor.ndim and 0 < factor < np.inf
            ):
                writer[source.output] = replace(source, epilogue=RESULT)
                writer[layer.output] = replace(layer, scale=layer.scale * float(factor))
    return replace(program, layers=tuple(writer.values()))


def _attention_after(program: Program, conv: Conv) -> Layer | None:
    """The attention that alone reads a plain product."""
    plain = conv.is_product and isinstance(conv.epilogue, Result)
    match program.readers[conv.output]:
        case [Attention() as reader] if plain and conv.output not in program.outputs:
            return reader if conv.output in (reader.query, reader.key, reader.value) else None
    return None
