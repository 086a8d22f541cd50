"""Detecting changes to a module other than to the values of its weights."""

import gc
import operator
from collections.abc import Iterator
from typing import Any

import torch

from tensorgraft.integrations.pytorch import internals

_CONTAINERS = torch.nn.ModuleDict, torch.nn.ModuleList, torch.nn.Sequential
_LARGEST = 256  # items: a larger container is a vocabulary or a log, and would slow every call


class StructureGuard:
    """Watches which submodules, parameters and buffers a module has, and their modes."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        self._tables = [
            table
            for module in modules
            for table in internals.registries(module).values()
            if isinstance(table, dict) and (table or isinstance(module, _CONTAINERS))
        ]
        self._attributes = [vars(module) for module in modules if "training" in vars(module)]
        self._items, self._modes = self._now()

    def unchanged(self) -> bool:
        items, modes = self._now()
        same_number = len(items) == len(self._items)
        return modes == self._modes and same_number and all(map(operator.is_, items, self._items))

    def _now(self) -> tuple[list[object], list[bool]]:
        """A dict's referents are its values, and nothing else lists those of many dicts in one call."""
        return gc.get_referents(*self._tables), list(map(operator.itemgetter("training"), self._attributes))


class AttributeGuard:
    """Watches the attributes and forward hooks of a module's submodules, and one level into each attribute.

    That covers flags, an adapter's scale and a `config`. A change need not affect the result.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        watched = {id(table): (label, table) for label, table in _tables(model)}
        self._labels, self._tables = map(list, zip(*watched.values(), strict=True))
        self._copies = [table.copy() for table in self._tables]
        # Nearly all are empty tables of hooks, or plain dicts. Both are checked without reading their items.
        self._empty = [table for table in self._tables if not table]
        self._dicts = [table for table in self._tables if table and type(table) is dict]
        self._versions: list[int] | None = None
        self._others = [table for table in self._tables if table and type(table) is not dict]
        self._other_copies = [table.copy() for table in self._others]

    def unchanged(self) -> bool:
        if any(self._empty) or not _equal(self._others, self._other_copies):
            return False
        # Each write gives a dict a new version. They are read first, in case another thread is writing.
        versions = internals.dict_version and list(map(internals.dict_version, self._dicts))
        if (versions is None or versions != self._versions) and not _equal(self._tables, self._copies):
            return False
        self._versions = versions
        return True

    def changed(self) -> list[str]:
        """The names of what has changed, for a message."""
        names = []
        for label, table, copy in zip(self._labels, self._tables, self._copies, strict=True):
            if not _equal(table, copy):
                keys = (
                    [k for k in table | copy if not _equal([table.get(k)], [copy.get(k)])]
                    if label.endswith(".")
                    else [""]
                )
                names += [f"{label}{key}".removeprefix(".") for key in keys]
        return names


def _tables(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Mutable containers, each with a label. One that ends in a dot is a `__dict__`."""
    standard = vars(torch.nn.Module()).keys()
    for prefix, module in model.named_modules():
        yield f"{prefix}.", vars(module)
        yield from ((f"the hooks of '{prefix}'", hooks) for hooks in internals.forward_hooks(module))
        for name in vars(module).keys() - standard:
            item = vars(module)[name]
            if isinstance(item, dict | list | set):
                if len(item) <= _LARGEST:
                    yield f"{prefix}.{name}", item
            elif hasattr(item, "__dict__") and not callable(item) and len(vars(item)) <= _LARGEST:
                yield f"{prefix}.{name}.", vars(item)


def _equal(first: object, second: object) -> bool:
    """Containers compare their items by identity first, so only one that was replaced can raise."""
    try:
        return first == second
    except (RuntimeError, ValueError):  # arrays have no single truth value
        return False
