"""Splits the product before a gated linear unit in two, so that the gating is the epilogue of one of them.

GEGLU and SwiGLU are often one product whose result is cut in half. The halves would be written, and then read
again by a layer that only multiplies them.
"""

from dataclasses import replace

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import Result, loads
from tensorgraft.ir.layer import Conv, Layer, Resample
from tensorgraft.ir.passes.rewriting import standing_for
from tensorgraft.ir.program import Program


def with_gates_split(program: Program) -> Program:
    """The program itself if there are none. Otherwise its layers are yet to be fused again."""
    writer = dict(program.writer)
    for conv in program.layers:
        if not isinstance(conv, Conv) or conv.groups > 1 or not isinstance(conv.epilogue, Result):
            continue
        match program.readers[conv.output]:
            case [first, second] if conv.output not in program.outputs:
                one, other = _channels(conv, first), _channels(conv, second)
                apart = one and other and (one.stop <= other.start or other.stop <= one.start)
                if one and other and apart and first.output in loads(second.epilogue):
                    for half, rows in (first, one), (second, other):
                        part = replace(
                            conv, weight=conv.weight[rows], bias=conv.bias[rows], output=half.output
                        )
                        writer[half.output] = replace(standing_for(part, half), epilogue=half.epilogue)
                    del writer[conv.output]
    return program if writer == program.writer else replace(program, layers=tuple(writer.values()))


def _channels(conv: Conv, layer: Layer) -> slice | None:
    """The convolution's channels that the layer takes, if it is a slice of those."""
    match layer:
        case Resample(axes=(*others, Taps(start=int(start)) as taps)) if not any(others):
            return None if conv.output in loads(layer.epilogue) else slice(start, start + len(taps.index))
    return None
