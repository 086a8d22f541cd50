"""How the layers of a program bind the types and encodings of its tensors to each other."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import Apply, Load, Result, walk
from tensorgraft.ir.layer import Concat, Conv, Copy, Layer, Normalise, Pool, Resample
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import INT8
from tensorgraft.shapes.dim import is_free

Group = tuple[str, ...]


def convolving(program: Program, *names: str) -> list[Conv]:
    """The convolutions whose input is one of these tensors."""
    readers = (layer for name in names for layer in program.readers[name])
    return [layer for layer in readers if isinstance(layer, Conv) and layer.input in names]


def passes_values(layer: Layer) -> bool:
    """Whether each element that the layer stores is one that it read, or a constant."""
    match layer:
        case Copy() | Concat() | Pool(kind="max") | Resample(selects=True):
            return isinstance(layer.epilogue, Result)
    return False


def picked_channels(program: Program, layer: Layer) -> NDArray[np.int32] | None:
    """If a layer only joins or picks channels, the place of each among all the channels that it reads."""
    channels = program.tensors[layer.output].channels
    if not isinstance(channels, int) or is_free(*(program.tensors[name].channels for name in layer.reads)):
        return None
    match layer:
        case Concat(axis=axis) if axis == len(program.tensors[layer.output].shape) - 1:
            return np.arange(channels, dtype=np.int32)
        case Resample(axes=(*_, Taps() as last), fills=False) if passes_values(layer):
            return last.index[:, 0]
    return None


def normalised_tensors(program: Program) -> set[str]:
    """The results of normalisations, and the tensors that their values are passed on to."""
    names: set[str] = set()
    for layer in program.layers:
        if isinstance(layer, Normalise) or (passes_values(layer) and names.issuperset(layer.reads)):
            names.add(layer.output)
    return names


def sharing_memory(program: Program) -> list[Group]:
    """The inner tensors that a backend can hold as runs of channels in one buffer, if they have one type."""
    names = [name for name in program.writer if name not in program.outputs]
    picking = (layer for layer in program.layers if picked_channels(program, layer) is not None)
    return components(names, ((name, layer.output) for layer in picking for name in layer.reads))


@dataclass(frozen=True, eq=False)
class Bundle:
    """Int8 tensors that have channels in common, and give each channel one scale and zero point.

    The tensors of a group have the same channels. A group is a source, or has its channels from others.
    """

    places: Mapping[Group, NDArray[np.int32]]  # which of the bundle's channels each group has
    sources: Sequence[Group]
    channels: int


def bundles(program: Program) -> list[Bundle]:
    groups = _groups(program)
    group_of = {name: group for group in groups for name in group}
    pickers = {group: _picker(program, group) for group in groups}
    links = [(name, layer.output) for layer in pickers.values() if layer for name in layer.reads]
    position = {layer.output: index for index, layer in enumerate(program.layers)}
    found = []
    for names in components(group_of, [*links, *((group[0], name) for group in groups for name in group)]):
        members = dict.fromkeys(group_of[name] for name in names)
        sources = [group for group in members if pickers[group] is None]
        places, channels = {}, 0
        for group in sources:
            places[group] = channels + np.arange(program.tensors[group[0]].features, dtype=np.int32)
            channels += len(places[group])
        for layer in sorted(
            filter(None, map(pickers.get, members)), key=lambda layer: position[layer.output]
        ):
            inputs = layer.inputs if isinstance(layer, Concat) else layer.reads
            read = np.concatenate([places[group_of[name]] for name in inputs])
            places[group_of[layer.output]] = read[picked_channels(program, layer)]
        found.append(Bundle(places, sources, channels))
    return found


def families(program: Program) -> list[list[Group]]:
    """The groups of int8 tensors, in families that are added to each other."""
    groups = _groups(program)
    same = [(group[0], name) for group in groups for name in group]
    added = [(name, layer.output) for layer in program.layers for name in _addends(program, layer)]
    joined = components((name for _, name in same), same + added)
    found: list[list[Group]] = [[] for _ in joined]
    family_of = {name: family for family, names in zip(found, joined, strict=True) for name in names}
    for group in groups:
        family_of[group[0]].append(group)
    return found


def _groups(program: Program) -> list[Group]:
    """The int8 tensors, in groups that have one encoding."""
    names = [name for name, tensor in program.tensors.items() if tensor.dtype == INT8]
    keeping = (layer for layer in program.layers if keeps_channels(program, layer))
    return components(names, ((name, layer.output) for layer in keeping for name in layer.reads))


def _picker(program: Program, group: Group) -> Layer | None:
    """The layer that takes all of the group's values from the channels of other int8 tensors."""
    writers = [program.writer[name] for name in group]
    from_int8 = all(program.tensors[name].dtype == INT8 for layer in writers for name in layer.reads)
    adds_a_fill = any(isinstance(layer, Resample) and layer.fills and layer.fill != 0 for layer in writers)
    match [layer for layer in writers if not keeps_channels(program, layer)]:
        case [first] if from_int8 and not adds_a_fill and picked_channels(program, first) is not None:
            return first
    return None


def keeps_channels(program: Program, layer: Layer) -> bool:
    match layer:
        case Copy(order=order) if order[-1] != len(order) - 1:
            return False
        case Resample(axes=(*_, last)) if last:
            return False
    return passes_values(layer) and all(_has_channels_of(program, layer, name) for name in layer.reads)


def _addends(program: Program, layer: Layer) -> Iterator[str]:
    if isinstance(layer, Conv) and layer.window.taps > 1 and not layer.depthwise:
        return  # beside so many products, rescaling each channel of a shortcut costs nothing
    for node in walk(layer.epilogue):
        if isinstance(node, Apply) and node.operator in ("Add", "Sub"):
            loaded = (operand.tensor for operand in node.operands if isinstance(operand, Load))
            yield from (name for name in loaded if _has_channels_of(program, layer, name))


def _has_channels_of(program: Program, layer: Layer, name: str) -> bool:
    return program.tensors[name].channels == program.tensors[layer.output].channels


def components(names: Iterable[str], links: Iterable[tuple[str, str]]) -> list[Group]:
    group_of = {name: deque([name]) for name in names}
    for first, second in links:
        left, right = group_of.get(first), group_of.get(second)
        if left and right and left is not right:
            # The smaller group moves, or a long chain of residual sums would take quadratic time.
            if len(left) >= len(right):
                left.extend(right)
                group_of.update(dict.fromkeys(right, left))
            else:
                right.extendleft(reversed(left))
                group_of.update(dict.fromkeys(left, right))
    return list(map(tuple, {id(group): group for group in group_of.values()}.values()))
