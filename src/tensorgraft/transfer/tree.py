"""Arrays nested in tuples, lists and dicts. None holds no data, like XLA's token."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorgraft.errors import InputError


def apply(function: Callable[..., Any], tree: Any, *others: Any, path: str = "") -> Any:
    """A tree of `function(path, leaf, *the others' leaves)`. All the trees must be nested alike."""
    for other in others:
        if _outline(other) != _outline(tree):
            raise InputError(
                f"The source{path} is {_outline(tree)}, but its destination is {_outline(other)}."
            )

    def child(key: Any) -> Any:
        return apply(function, tree[key], *(other[key] for other in others), path=f"{path}[{key!r}]")

    if isinstance(tree, Mapping):
        return {key: child(key) for key in tree}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(map(child, range(len(tree))))
    return None if tree is None else function(path, tree, *others)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    apply(lambda _, leaf: found.append(leaf), tree)
    return found


def _outline(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return f"a dict of {', '.join(sorted(map(repr, tree))) or 'nothing'}"
    if isinstance(tree, tuple | list):
        return f"a sequence of {len(tree)}"
    return "None" if tree is None else "an array"
