"""Detecting changes to a module other than to the values of its weights."""

import itertools
import operator
from collections.abc import Iterator

import torch

from tensorgraft.integrations.pytorch import internals

_CONTAINERS = torch.nn.ModuleDict, torch.nn.ModuleList, torch.nn.Sequential


class Structure:
    """Watches which submodules and tensors a module has, and their modes."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        tables = (t for m in modules for t in internals.registries(m).values() if isinstance(t, dict))
        empty = (internals.registries(m)["_modules"] for m in modules if isinstance(m, _CONTAINERS))
        self._views = [table.values() for table in (*filter(None, tables), *empty)]
        slots = [
            (own, name)
            for own in map(vars, modules)
            for name, item in own.items()
            if name == "training" or isinstance(item, torch.Tensor)
        ]
        self._owners, self._names = zip(*slots, strict=True)
        self._items = list(self._now())

    def unchanged(self) -> bool:
        return all(map(operator.is_, self._now(), self._items))

    def _now(self) -> Iterator[object]:
        return itertools.chain(*self._views, map(dict.get, self._owners, self._names))
