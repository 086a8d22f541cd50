"""Detecting that weights no longer hold the values that an engine was built from.

Version counters miss writes through `.data`, to batch norm's statistics and to inference tensors. PyTorch's
copy-on-write flag misses none: any access that could write clears it, and once the lazy clone that set it is
gone, that access copies nothing. So a call checks flags, and compares values only where one was cleared.

Memory that can be written from outside PyTorch has no such flag. `own_memory` replaces it where nothing else
could write to it, and what remains is compared on every call.
"""

import operator
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch

from tensorgraft.integrations.pytorch import internals

_NOTICEABLE = 2**22  # bytes: comparing more on every call costs about a millisecond
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WeightGuard:
    """Watches some places in a sequence of tensors. It keeps their memory alive, but not the tensors."""

    # Watches may share a tensor, and one that flags it again would hide the write from the others.
    _flaggings: ClassVar[WeakKeyDictionary[torch.UntypedStorage, object]] = WeakKeyDictionary()
    _latest_flagging = object()

    def __init__(self, tensors: Sequence[torch.Tensor], places: Sequence[int]) -> None:
        self._watched = getter(places)
        watched = self._watched(tensors)
        self._digests = list(map(digest, watched))
        self._aliases = [tensor.detach() for tensor in watched]
        # Where NumPy may already hold a view, no count of users shows that it has let go.
        self._users = [0 if _is_lent(tensor) else _users(tensor) for tensor in watched]
        self._copies: dict[int, torch.Tensor] = {}
        self._record(watched)

    def unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Takes microseconds, unless some tensor was open to a write: then its values are compared."""
        watched = self._watched(tensors)
        if (
            self._seen is WeightGuard._latest_flagging
            and self._views.unchanged(watched)
            and all(map(internals.is_copy_on_write or bool, self._flagged))
        ):
            return not self._copies or self._same_as_copies(watched)
        if is_capturing(watched):
            return True
        known = zip(watched, self._aliases, self._states, self._digests, strict=True)
        for place, (tensor, alias, state, recorded) in enumerate(known):
            untouched = place not in self._copies and tensor.is_set_to(alias) and _state(tensor) == state
            if not untouched and digest(tensor) != recorded:
                return False
        self._aliases = [tensor.detach() for tensor in watched]
        self._record(watched)
        return True

    def _same_as_copies(self, watched: Sequence[torch.Tensor]) -> bool:
        if is_capturing(watched):
            return True
        if not all(torch.equal(_bits(watched[place]), copy) for place, copy in self._copies.items()):
            return False
        if not all(self._is_exposed(place) for place in self._copies):
            self._record(watched)
        return True

    def _record(self, watched: Sequence[torch.Tensor]) -> None:
        for alias in self._aliases:
            if not _is_flagged(alias) and _flag(alias):
                WeightGuard._flaggings[alias.untyped_storage()] = WeightGuard._latest_flagging = object()
        exposed = [place for place in range(len(watched)) if self._is_exposed(place)]
        before = sum(copy.nbytes for copy in self._copies.values())
        self._copies = {place: _bits(watched[place]).clone() for place in exposed}
        self._flagged = [alias for place, alias in enumerate(self._aliases) if place not in self._copies]
        self._views, self._states = _Views(watched), list(map(_state, watched))
        self._seen = WeightGuard._latest_flagging
        if before <= _NOTICEABLE < (size := sum(copy.nbytes for copy in self._copies.values())):
            warnings.warn(
                f"{size / 1e6:.0f} MB of weights share their memory with NumPy, a state dict or another "
                "process, so every call compares their values. To save that time, compile a "
                "copy.deepcopy of the model.",
                stacklevel=2,
            )

    def _is_exposed(self, place: int) -> bool:
        """Whether the tensor could be written without its flag being cleared."""
        alias = self._aliases[place]
        return not _is_flagged(alias) or (_is_lent(alias) and _users(alias) > self._users[place])


class _Views:
    """Which elements of which storage some tensors are: `is_set_to` for them all, in half the time."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._storages = list(map(torch.Tensor.untyped_storage, tensors))
        if internals.TensorGuards:
            guards = internals.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._same_layouts = guards.check
        else:
            layouts = list(map(_layout, tensors))
            self._same_layouts = lambda *now: list(map(_layout, now)) == layouts
        # A tensor that fills its storage has no room to move in it.
        filled = (t.is_contiguous() and t.nbytes == t.untyped_storage().nbytes() for t in tensors)
        self._movable = getter([place for place, full in enumerate(filled) if not full])
        self._offsets = self._offsets_of(tensors)

    def unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        return (
            list(map(torch.Tensor.untyped_storage, tensors)) == self._storages
            and self._same_layouts(*tensors)
            and self._offsets_of(tensors) == self._offsets
        )

    def _offsets_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return list(map(torch.Tensor.storage_offset, self._movable(tensors)))


def own_memory(weights: Iterable[torch.Tensor]) -> None:
    """Move weights into ordinary memory if theirs cannot be watched, and only they can write to it.

    That is so for a private mapping of a file, as `from_pretrained` and `torch.load(mmap=True)` leave, and
    for memory that NumPy no longer has a view of.
    """
    by_storage = defaultdict(list)
    for weight in dict.fromkeys(weights):
        if weight.layout == torch.strided and _is_lent(weight):
            by_storage[weight.untyped_storage()].append(weight)
    mappings = _private_file_mappings() if by_storage else []
    while by_storage:  # one at a time, so that the old memory is freed as the new is taken
        storage, users = by_storage.popitem()
        if internals.tensors_sharing(storage) == len(users) and (
            _flag(users[0].detach()) or any(storage.data_ptr() in mapping for mapping in mappings)
        ):
            copy = storage.clone()
            for weight in users:
                with torch.inference_mode(weight.is_inference()), torch.no_grad():
                    layout = weight.storage_offset(), weight.shape, weight.stride()
                    weight.data = weight.new_empty(0).set_(copy, *layout)


def getter(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`operator.itemgetter`, but giving a tuple for any number of places."""
    if len(places) > 1:
        return operator.itemgetter(*places)
    return lambda items: (items[places[0]],) if places else ()


def _private_file_mappings() -> list[range]:
    """Their addresses. Only Linux lists them; elsewhere mapped weights are compared on every call."""
    with suppress(OSError):
        rows = map(bytes.split, Path("/proc/self/maps").read_bytes().splitlines())
        spans = (span for span, access, _, _, inode, *_ in rows if access.endswith(b"p") and int(inode))
        return [range(*(int(end, 16) for end in span.split(b"-"))) for span in spans]
    return []


def _is_lent(tensor: torch.Tensor) -> bool:
    """PyTorch forbids resizing host memory that it has borrowed, or has ever lent to NumPy."""
    return tensor.is_cpu and not tensor.untyped_storage().resizable()


def _users(tensor: torch.Tensor) -> float:
    return internals.tensors_sharing(tensor.untyped_storage()) or 0.5  # unknown, but more than none


def _is_flagged(tensor: torch.Tensor) -> bool:
    return bool(internals.is_copy_on_write and internals.is_copy_on_write(tensor))


def _flag(tensor: torch.Tensor) -> bool:
    """Set the copy-on-write flag, if the memory is PyTorch's own."""
    if internals.lazy_clone:
        with suppress(RuntimeError):
            internals.lazy_clone(tensor)
    return _is_flagged(tensor)


def is_capturing(tensors: Sequence[torch.Tensor]) -> bool:
    """Values cannot be read while a CUDA graph is captured."""
    return any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing()


def _state(tensor: torch.Tensor) -> object:
    return (
        _is_flagged(tensor),
        WeightGuard._flaggings.get(tensor.untyped_storage()),
        internals.version(tensor),
    )


def _layout(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, so that NaN equals itself."""
    return tensor.detach().resolve_conj().resolve_neg().view(_INTEGERS.get(tensor.itemsize, tensor.dtype))


def digest(tensor: torch.Tensor) -> object:
    values = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return tensor.device, tensor.dtype, tensor.shape, zlib.crc32(values.view(-1).view(torch.uint8).numpy())
