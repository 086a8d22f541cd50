"""How the layers of a program bind the encodings of its tensors to each other."""

from collections.abc import Iterable, Iterator

from tensorgraft.layers.expression import Apply, Load, Result, walk
from tensorgraft.layers.layer import Conv, Copy, Layer, Pool
from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import INT8

Group = tuple[str, ...]


def convolving(program: Program, *names: str) -> list[Conv]:
    """The convolutions whose input is one of these tensors."""
    readers = (layer for name in names for layer in program.readers[name])
    return [layer for layer in readers if isinstance(layer, Conv) and layer.input in names]


def passes_values(layer: Layer) -> bool:
    """Whether each element that the layer stores is one that it read."""
    selects = isinstance(layer, Copy) or (isinstance(layer, Pool) and layer.kind == "max")
    return selects and isinstance(layer.epilogue, Result)


def families(program: Program) -> list[list[Group]]:
    """The int8 tensors, in groups that have one encoding, in families that are added to each other."""
    names = [name for name, tensor in program.tensors.items() if tensor.dtype == INT8]
    same = [(layer.reads[0], layer.output) for layer in program.layers if _keeps_encoding(program, layer)]
    added = [(name, layer.output) for layer in program.layers for name in _addends(program, layer)]
    return [_components(family, same) for family in _components(names, same + added)]


def _keeps_encoding(program: Program, layer: Layer) -> bool:
    moves_channels = isinstance(layer, Copy) and layer.order[-1] != len(layer.order) - 1
    return passes_values(layer) and not moves_channels and _has_channels_of(program, layer, layer.reads[0])


def _addends(program: Program, layer: Layer) -> Iterator[str]:
    for node in walk(layer.epilogue):
        if isinstance(node, Apply) and node.operator in ("Add", "Sub"):
            loaded = (operand.tensor for operand in node.operands if isinstance(operand, Load))
            yield from (name for name in loaded if _has_channels_of(program, layer, name))


def _has_channels_of(program: Program, layer: Layer, name: str) -> bool:
    return program.tensors[name].channels == program.tensors[layer.output].channels


def _components(names: Iterable[str], links: Iterable[tuple[str, str]]) -> list[Group]:
    group_of: dict[str, Group] = {name: (name,) for name in names}
    for first, second in links:
        if first in group_of and second in group_of and second not in group_of[first]:
            joined = group_of[first] + group_of[second]
            group_of.update(dict.fromkeys(joined, joined))
    return list(dict.fromkeys(group_of.values()))
