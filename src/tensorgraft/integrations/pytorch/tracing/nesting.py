"""Flattening nested arguments and results into named tensors, and rebuilding them.

PyTorch's pytrees cover containers and registered classes. Plain objects, such as a Hugging Face cache, are
opened too, by their attributes.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch

from tensorgraft.integrations.pytorch.internals import pytree

Path: TypeAlias = tuple[object, ...]  # keys, indices and attribute names

_TRACED_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ARRAY_LIKE = (list, int, float, np.generic)  # a tokenizer gives lists by default, and a scheduler numbers


@dataclass(frozen=True)
class Slot:
    """The place of a value that differs from call to call."""

    path: Path


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.admits(other.value)

    def admits(self, value: Any) -> bool:
        return value is self.value or (type(value) is type(self.value) and bool(value == self.value))


@dataclass(frozen=True)
class Branch:
    kind: type
    keys: tuple[object, ...]
    children: tuple["Layout", ...]
    spec: Any  # the pytree spec of this one level, if the class is registered


Layout: TypeAlias = Slot | Constant | Branch


def flatten(
    tree: Any,
    path: Path,
    found: dict[Path, Any],
    slots: Collection[Path] = (),
    aliases: Mapping[int, Path] | None = None,
) -> Layout:
    """The layout of a tree, whose slots' values are added to `found`.

    At the paths in `slots`, a number or a list counts as an array. An object whose id is in `aliases`
    becomes a slot with that path, and is not added.
    """

    def visit(item: Any, path: Path, ancestors: tuple[int, ...]) -> Layout:
        if aliases and id(item) in aliases:
            return Slot(aliases[id(item)])
        if (
            is_array(item)
            or isinstance(item, _TRACED_NUMBERS)
            or (path in slots and isinstance(item, _ARRAY_LIKE))
        ):
            found[path] = item
            return Slot(path)
        if id(item) in ancestors or (opened := _open(item)) is None:
            return Constant(item)
        items, spec = opened
        children = (visit(child, (*path, key), (*ancestors, id(item))) for key, child in items.items())
        return Branch(type(item), tuple(items), tuple(children), spec)

    return visit(tree, path, ())


def match(layout: Layout, tree: Any, found: dict[Path, Any]) -> bool:
    """Whether the tree has this layout. Its slots' values are added to `found`."""
    if isinstance(layout, Slot):
        found[layout.path] = tree
        return is_array(tree) or isinstance(tree, _ARRAY_LIKE)
    if isinstance(layout, Constant):
        return layout.admits(tree)
    if type(tree) is not layout.kind:
        return False
    if layout.spec is not None:
        try:
            children = layout.spec.flatten_up_to(tree)
        except ValueError:
            return False
    elif tuple(items := _items(tree)) == layout.keys:
        children = items.values()
    else:
        return False
    return all(match(own, child, found) for own, child in zip(layout.children, children, strict=True))


def build(layout: Layout, value_at: Callable[[Path], Any]) -> Any:
    """A new tree with this layout."""
    if isinstance(layout, Slot):
        return value_at(layout.path)
    if isinstance(layout, Constant):
        return layout.value
    children = [build(child, value_at) for child in layout.children]
    if layout.spec is not None:
        return layout.spec.unflatten(children)
    kind: Any = layout.kind
    if issubclass(kind, tuple | list):
        return kind(children)
    items = dict(zip(layout.keys, children, strict=True))
    if issubclass(kind, Mapping):
        return kind(items)
    vars(tree := kind.__new__(kind)).update(items)
    return tree


def assign(tree: Any, new: Any) -> None:
    """Give a mutable tree the contents of another of its class."""
    if isinstance(tree, list):
        tree[:] = new
    else:
        target, source = (tree, new) if isinstance(tree, Mapping) else (vars(tree), vars(new))
        target.clear()  # type: ignore[union-attr]
        target.update(source)  # type: ignore[union-attr]


def walk(layout: Layout, path: Path) -> Iterator[tuple[Path, Layout]]:
    """Every part of a layout, parents first."""
    yield path, layout
    if isinstance(layout, Branch):
        for key, child in zip(layout.keys, layout.children, strict=True):
            yield from walk(child, (*path, key))


def is_array(item: object) -> bool:
    return isinstance(item, torch.Tensor | np.ndarray) or hasattr(type(item), "__dlpack__")


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _open(tree: Any) -> tuple[dict[object, Any], Any] | None:
    """A container's items by key, and its pytree spec if it has one. None for anything else."""
    children, spec = pytree.tree_flatten(tree, is_leaf=lambda item: item is not tree)
    if not spec.is_leaf():
        return dict(zip(_keys(tree, len(children)), children, strict=True)), spec
    kind: Any = type(tree)
    plain = kind.__new__ is object.__new__ and hasattr(tree, "__dict__") and not callable(tree)
    return (
        (_items(tree), None) if plain or isinstance(tree, Mapping | tuple | list | SimpleNamespace) else None
    )


def _items(tree: Any) -> dict[object, Any]:
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    return dict(tree if isinstance(tree, Mapping) else vars(tree))


def _keys(tree: Any, count: int) -> Sequence[object]:
    if isinstance(tree, Mapping) and len(tree) == count:
        return list(tree)
    with suppress(ValueError):  # a class may be registered without keys
        children, _ = pytree.tree_flatten_with_path(tree, is_leaf=lambda item: item is not tree)
        return [str(key).strip(".[]'") for (key,), _ in children]
    return range(count)
