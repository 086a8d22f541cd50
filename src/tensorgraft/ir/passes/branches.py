"""Adds up the weights of convolutions that read one tensor and whose results are only added to each other.

A shortcut beside them stays a separate term: its gain is often far larger than any weight, and would leave
the others few of their 8 bits.
"""

from dataclasses import replace

import numpy as np

from tensorgraft.ir.expression import Apply, Load, Result, apply
from tensorgraft.ir.layer import Conv, Layer, Pointwise
from tensorgraft.ir.passes.rewriting import standing_for
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program


def with_branches_summed(program: Program, *, regroup: bool) -> Program:
    """For an unfused program. With `regroup`, `(a + conv) + conv` becomes `a + (conv + conv)`.

    No ONNX value holds that inner sum, so it has no scale, and only fusion can keep it in 8 bits.
    """
    tensors, writer = dict(program.tensors), dict(program.writer)

    def terms(layer: Layer | None) -> list[tuple[str, str]]:
        """Both ways round, if the layer is a sum of two tensors."""
        match layer:
            case Pointwise(epilogue=Apply("Add", (Load(a), Load(b)))) if a != b:
                return [(a, b), (b, a)]
        return []

    def private(name: str, layer: Layer) -> Layer | None:
        """The writer of a term of the layer's own shape and type, which nothing else needs."""
        term, total = tensors[name], tensors[layer.output]
        alone = len(program.readers[name]) == 1 and name not in program.outputs
        return writer.get(name) if alone and (term.shape, term.dtype) == (total.shape, total.dtype) else None

    for layer in program.layers:
        for a, b in terms(layer):
            first, second = private(a, layer), private(b, layer)
            if both := _summed(first, second):
                writer[layer.output] = replace(standing_for(both, layer), output=layer.output)
                break
            for other, inner in terms(first) if regroup else ():
                if first and (both := _summed(private(inner, layer), second)):
                    writer[b], tensors[b] = replace(both, output=b), replace(tensors[b], origin=None)
                    total = apply("Add", Load(other), Load(b))
                    writer[layer.output] = replace(standing_for(layer, first), epilogue=total)
                    break
            if writer[layer.output] is not layer:
                break
    return replace(program, tensors=tensors, layers=schedule(writer, program.outputs))


def _summed(first: Layer | None, second: Layer | None) -> Conv | None:
    if not (isinstance(first, Conv) and isinstance(second, Conv)):
        return None
    large, small = sorted((first, second), key=lambda conv: -conv.window.taps)
    plain = all(isinstance(x.epilogue, Result) and not x.window.transposed for x in (large, small))
    if not plain or len({(x.input, x.groups, x.window.stride) for x in (large, small)}) > 1:
        return None
    # Where each of the small window's taps lies in the large one.
    places = []
    for axis in range(large.window.rank):
        reach = np.arange(small.window.size[axis]) * small.window.dilation[axis] - small.window.before[axis]
        place, between = np.divmod(reach + large.window.before[axis], large.window.dilation[axis])
        if between.any() or place[0] < 0 or place[-1] >= large.window.size[axis]:
            return None
        places.append(place)
    weight = large.weight.copy()
    with np.errstate(over="ignore"):
        whole, part = (
            np.moveaxis(x, 0, -1)
            for x in (large.window.unfolded(weight), small.window.unfolded(small.weight))
        )
        whole[np.ix_(*places)] += part
    if not np.isfinite(weight).all():
        return None
    return replace(standing_for(large, small), weight=weight, bias=large.bias + small.bias)
