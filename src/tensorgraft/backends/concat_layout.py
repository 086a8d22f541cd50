"""Pads and reorders channels so that more concatenations are aliases of one buffer and need no kernel.

Each part is padded to an aligned size by repeating its last channel, and a slice is placed so that its cut
edge faces away from the other parts. Channel-wise layers take the same order, up to the convolutions on
either side, whose weights are permuted to compensate. No result changes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends import aliases
from tensorgraft.backends.aliases import aligned
from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import Constant, Expression, Parameter, loads, substitute, walk
from tensorgraft.ir.layer import Concat, Conv, Copy, Layer, Pointwise, Pool, Resample
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import Encoding, Tensor
from tensorgraft.quantize.links import components
from tensorgraft.shapes.dim import is_free, per_sample

Channels = NDArray[np.intp]  # for each new channel, the old one that it holds
Group = tuple[str, ...]  # tensors that must have their channels in one order
Change = dict[str, Channels]

_WORTH = 2  # bytes of added traffic for each that a concatenation moved: it is slow, and a launch


def with_concats_in_place(program: Program) -> Program:
    needing = _needing_kernels(program)
    if not needing:
        return program
    groups = _free_groups(program)
    joined = dict.fromkeys(groups[name] for name in needing if name in groups)
    changes = [change for group in joined if (change := _change(program, group, groups))]
    while changes:
        changed = _changed(program, {name: order for change in changes for name, order in change.items()})
        left = set(_needing_kernels(changed))
        if len(working := [change for change in changes if left.isdisjoint(change)]) == len(changes):
            return changed
        changes = working
    return program


def _joins_channels(program: Program, layer: Layer | None) -> bool:
    return isinstance(layer, Concat) and layer.axis == len(program.tensors[layer.output].shape) - 1


def _needing_kernels(program: Program) -> list[str]:
    free = aliases.find(program, apart={*program.inputs, *program.outputs}).free
    return [x.output for x in program.layers if _joins_channels(program, x) and x.output not in free]


def _alike(program: Program, layer: Layer) -> Sequence[str] | None:
    """The tensors whose channels are the output's, or None if the layer cannot take another order."""
    output = program.tensors[layer.output]
    if any(isinstance(leaf, Parameter) for leaf in walk(layer.epilogue)):
        return None
    loaded = [name for name in loads(layer.epilogue) if program.tensors[name].channels == output.channels]
    match layer:
        case Pointwise() | Conv(groups=1, supplied=None):
            return loaded
        case Conv(depthwise=True, supplied=None) | Pool() | Resample(axes=(*_, None)):
            return [layer.input, *loaded]
        case Copy(order=order) if order[-1] == len(order) - 1:
            return (
                [layer.input, *loaded] if program.tensors[layer.input].channels == output.channels else None
            )
        case Concat():
            return [] if _joins_channels(program, layer) else layer.inputs
    return None


def _free_groups(program: Program) -> dict[str, Group]:
    """For each tensor whose channels may take any order, those that would have to take the same."""
    fixed, links = {*program.inputs, *program.outputs}, []
    fixed |= {name for name, x in program.tensors.items() if is_free(x.channels) or x.channels == 1}
    for layer in program.layers:
        if (alike := _alike(program, layer)) is None:
            fixed |= {layer.output, *layer.reads}
        links += [(name, layer.output) for name in alike or ()]
    groups = (group for group in components(program.tensors, links) if fixed.isdisjoint(group))
    return {name: group for group in groups for name in group}


def _change(program: Program, group: Group, groups: Mapping[str, Group]) -> Change | None:
    """New channels for a group that concatenations write, and for their parts."""
    tensors, writer = program.tensors, program.writer
    joins = [x for x in map(writer.get, group) if isinstance(x, Concat) and _joins_channels(program, x)]
    change: Change = {}
    for part in (name for join in joins for name in join.inputs):
        if (channels := _grown(tensors[part])).size > tensors[part].features:
            if part not in groups or any(_joins_channels(program, writer.get(x)) for x in groups[part]):
                return None
            change |= dict.fromkeys(groups[part], channels)
    joining = {x for name in (*group, *change) for x in program.readers[name] if _joins_channels(program, x)}
    if not joining <= set(joins) or any(name in group for join in joins for name in join.inputs):
        return None
    first, *others = (_joined(program, join, change) for join in joins)
    if not all(np.array_equal(first, other) for other in others):
        return None
    change |= dict.fromkeys(group, first)

    def size(name: str, channels: int) -> int:
        return (
            per_sample(tensors[name].rows) * aligned(channels, tensors[name]) * tensors[name].dtype.itemsize
        )

    saved = sum(size(name, tensors[name].features) for join in joins for name in (join.output, *join.inputs))
    added = sum(
        (size(name, len(channels)) - size(name, tensors[name].features)) * (1 + len(program.readers[name]))
        for name, channels in change.items()
    )
    return change if added <= _WORTH * saved else None


def _grown(tensor: Tensor) -> Channels:
    return np.arange(aligned(tensor.features, tensor)).clip(max=tensor.features - 1)


def _in_turn(program: Program, join: Concat) -> list[int]:
    """A slice from the end of a tensor goes first, and one from its start last."""

    def place(number: int) -> int:
        match program.writer.get(join.inputs[number]):
            case Resample(axes=(*_, Taps(start=int(start)))):
                return 1 if start == 0 else -1
        return 0

    return sorted(range(len(join.inputs)), key=place)


def _joined(program: Program, join: Concat, change: Change) -> Channels:
    sizes = [program.tensors[name].features for name in join.inputs]
    starts = list(accumulate(sizes, initial=0))
    parts = (starts[n] + change.get(join.inputs[n], np.arange(sizes[n])) for n in _in_turn(program, join))
    return np.concatenate(list(parts))


def _changed(program: Program, change: Change) -> Program:
    tensors = dict(program.tensors)
    for name, channels in change.items():
        old = tensors[name]
        encoding = old.encoding and Encoding(old.encoding.scale[channels], old.encoding.zero[channels])
        tensors[name] = Tensor((*old.shape[:-1], len(channels)), old.dtype, None, encoding)
    layers = []
    for layer in program.layers:
        if isinstance(layer, Conv) and layer.groups == 1 and layer.input in change:
            channels = change[layer.input]
            weight = layer.weight[..., channels]
            weight[..., np.diff(channels, prepend=-1) == 0] = 0
            layer = replace(layer, weight=np.ascontiguousarray(weight))
        layers.append(_writing(program, layer, change[layer.output]) if layer.output in change else layer)
    return replace(program, tensors=tensors, layers=tuple(layers))


def _writing(program: Program, layer: Layer, channels: Channels) -> Layer:
    def taken(leaf: Expression) -> Expression:
        by_channel = isinstance(leaf, Constant) and leaf.value.shape[-1:] > (1,)
        return Constant(leaf.value[..., channels]) if isinstance(leaf, Constant) and by_channel else leaf

    if isinstance(layer, Concat) and _joins_channels(program, layer):
        return replace(layer, inputs=tuple(layer.inputs[n] for n in _in_turn(program, layer)))
    if isinstance(layer, Conv):
        layer = replace(
            layer,
            weight=layer.weight[channels],
            bias=layer.bias[channels],
            scale=None if layer.scale is None else layer.scale[channels],
            groups=len(channels) if layer.depthwise else 1,
        )
    return replace(layer, epilogue=substitute(layer.epilogue, taken))
