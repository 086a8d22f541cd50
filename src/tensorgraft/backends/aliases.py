"""Aliasing: channel slices, concatenations and reshapes that share a buffer, and so need no kernel."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import TypeVar

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import Result
from tensorgraft.ir.layer import Concat, Copy, Layer, Resample
from tensorgraft.ir.passes.reshaping import only_reshapes
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import Tensor
from tensorgraft.shapes.dim import Dim, is_free, upper

ALIGNMENT = 16  # bytes
CACHE_LINE = 128  # where each array of weights and each buffer starts


D = TypeVar("D", int, Dim)


def round_up(size: D, multiple: int) -> D:
    return (size + multiple - 1) // multiple * multiple


def aligned(elements: D, tensor: Tensor) -> D:
    return round_up(elements, ALIGNMENT // tensor.dtype.itemsize)


@dataclass
class Aliases:
    buffers: dict[str, dict[str, int]]  # for each tensor: all that share its buffer, by their first channels
    free: set[str] = field(default_factory=set)  # those that no kernel has to write


def find(program: Program, apart: Collection[str]) -> Aliases:
    """The tensors in `apart` keep buffers of their own."""
    aliases = Aliases({name: {name: 0} for name in program.tensors})
    for layer in program.layers:
        starts = _starts(program, layer)
        if starts and not any(name in apart for name in (layer.output, *layer.reads)):
            _share(program, aliases, layer.output, starts)
    return aliases


def _starts(program: Program, layer: Layer) -> list[tuple[str, int]]:
    """If the layer moves nothing within a row: its inputs, and where they start in its output's channels."""
    output = program.tensors[layer.output]
    if is_free(*(program.tensors[name].channels for name in (layer.output, *layer.reads))):
        reshapes = isinstance(layer, Copy) and only_reshapes(layer)
        source = program.tensors[layer.reads[0]] if reshapes else None
        same = source and (source.channels, source.dtype) == (output.channels, output.dtype)
        return [(layer.reads[0], 0)] if same else []
    match layer:
        case Copy(epilogue=Result(), input=name, order=order) if order == tuple(sorted(order)):
            starts = [(name, 0)] if program.tensors[name].channels == output.channels else []
        case Resample(epilogue=Result(), input=name, axes=(*others, Taps() as last)) if not any(others):
            starts = [] if last.start is None else [(name, -last.start)]
        case Concat(inputs=names, axis=axis) if axis == len(output.shape) - 1:
            offsets = accumulate((program.tensors[name].features for name in names), initial=0)
            starts = list(zip(names, offsets, strict=False))
        case _:
            return []
    return starts if all(_fits(output, program.tensors[name], start) for name, start in starts) else []


def _fits(output: Tensor, source: Tensor, start: int) -> bool:
    """Whether the two store their common channels alike, and neither has padding where the other has data."""
    first, end = max(start, 0), min(start + source.features, output.features)
    ends_together = start + source.channels == output.channels
    if source.dtype != output.dtype or start != aligned(start, output):
        return False
    if end != aligned(end, output) and not ends_together:
        return False
    a, b = output.encoding, source.encoding
    return (
        a is None
        or b is None
        or all(
            (ours[first:end] == theirs[first - start : end - start]).all()
            for ours, theirs in ((a.scale, b.scale), (a.zero, b.zero))
        )
    )


def _share(program: Program, aliases: Aliases, output: str, starts: Sequence[tuple[str, int]]) -> None:
    """Join the buffers, unless a tensor would be in two places or two kernels would write one."""
    joined = {output: 0}
    for name, start in starts:
        buffer = aliases.buffers[name]
        for member, offset in buffer.items():
            place = start + offset - buffer[name]
            if joined.setdefault(member, place) != place:
                return
    written = sorted(
        (offset, offset + aligned(upper(program.tensors[name].channels), program.tensors[name]))
        for name, offset in joined.items()
        if name != output and name not in aliases.free
    )
    if all(end <= start for (_, end), (start, _) in pairwise(written)):
        buffer = {name: offset - written[0][0] for name, offset in joined.items()}
        aliases.buffers |= dict.fromkeys(buffer, buffer)
        aliases.free.add(output)
