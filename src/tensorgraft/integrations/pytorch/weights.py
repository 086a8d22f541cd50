"""Noticing that tensors no longer hold the values that an engine was built from."""

import itertools
import operator
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch._C._dynamo.guards import TensorGuards

# Version counters miss writes through `.data`, to batch norm's statistics and to inference tensors. The
# copy-on-write mark is cleared by any access that could write, and once the lazy clone that set it is gone,
# that access copies nothing.
_is_marked = torch._C._is_cow_tensor
_version = operator.attrgetter("_version")
_CONTAINERS = torch.nn.ModuleDict, torch.nn.ModuleList, torch.nn.Sequential


class Watch:
    """Watches some places in a sequence of tensors. It keeps their memory alive, but not the tensors."""

    # Watches may share a tensor, and one that marks it again would hide the write from the others.
    _markings: ClassVar[WeakKeyDictionary[torch.UntypedStorage, object]] = WeakKeyDictionary()
    _latest_marking = object()

    def __init__(self, tensors: Sequence[torch.Tensor], places: Sequence[int]) -> None:
        self._places, self._watched = places, getter(places)
        self._digests = list(map(_digest, self._watched(tensors)))
        self._note(tensors)

    def unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Takes microseconds, unless some tensor was open to a write: then its values are compared."""
        if (
            self._seen is Watch._latest_marking
            and self._views.unchanged(self._watched(tensors))
            and all(map(_is_marked, self._marked))
            and list(map(_version, self._counted(tensors))) == self._versions
        ):
            return True
        known = zip(self._watched(tensors), self._aliases, self._states, self._digests, strict=True)
        for tensor, alias, state, digest in known:
            if not (tensor.is_set_to(alias) and _state(tensor) == state) and _digest(tensor) != digest:
                return False
        self._note(tensors)
        return True

    def _note(self, tensors: Sequence[torch.Tensor]) -> None:
        aliases = [tensor.detach() for tensor in self._watched(tensors)]
        for alias in aliases:
            if not _is_marked(alias):
                with suppress(RuntimeError):  # the memory is NumPy's, a mapped file's or shared
                    torch._lazy_clone(alias)
                    Watch._markings[alias.untyped_storage()] = Watch._latest_marking = object()
        self._aliases, self._marked = aliases, list(filter(_is_marked, aliases))
        self._views = _Views(self._watched(tensors))
        self._states = list(map(_state, self._watched(tensors)))
        self._counted = getter(
            [i for i in self._places if not (_is_marked(t := tensors[i]) or t.is_inference())]
        )
        self._versions = list(map(_version, self._counted(tensors)))
        self._seen = Watch._latest_marking


class _Views:
    """Which elements of which storage some tensors are: `is_set_to` for them all, in half the time."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._storages = list(map(torch.Tensor.untyped_storage, tensors))
        self._layouts = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        # A tensor that fills its storage has no room to move in it.
        filled = (t.is_contiguous() and t.nbytes == t.untyped_storage().nbytes() for t in tensors)
        self._movable = getter([place for place, full in enumerate(filled) if not full])
        self._offsets = self._offsets_of(tensors)

    def unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        return (
            list(map(torch.Tensor.untyped_storage, tensors)) == self._storages
            and self._layouts.check(*tensors)
            and self._offsets_of(tensors) == self._offsets
        )

    def _offsets_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return list(map(torch.Tensor.storage_offset, self._movable(tensors)))


class Structure:
    """Watches which submodules and tensors a module has, and their modes."""

    def __init__(self, model: torch.nn.Module) -> None:
        modules = list(model.modules())
        tables = (table for m in modules for table in (m._modules, m._parameters, m._buffers))
        empty = (m._modules for m in modules if isinstance(m, _CONTAINERS) and not m._modules)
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


def getter(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`operator.itemgetter`, but giving a tuple for any number of places."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda items: (items[places[0]],) if places else ()


def _state(tensor: torch.Tensor) -> object:
    version = None if tensor.is_inference() else tensor._version
    return _is_marked(tensor), Watch._markings.get(tensor.untyped_storage()), version


def _digest(tensor: torch.Tensor) -> object:
    values = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return tensor.device, tensor.dtype, tensor.shape, zlib.crc32(values.view(-1).view(torch.uint8).numpy())
