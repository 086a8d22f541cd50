"""The array libraries whose current stream and allocator a call can use, so that it need not block."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from tensorgraft.runtime import foreign
from tensorgraft.runtime.device import Device

PER_THREAD = 2  # the one handle of every thread's own default stream, which could not share an arena


@dataclass(frozen=True)
class Library:
    """Its allocator reuses memory in stream order. Each function is the quickest that it offers."""

    stream: Callable[[int], int]  # the current one of a GPU
    address: Callable[[Any], int]
    is_dense: Callable[[Any], bool]
    dense: Callable[[Any], Any]
    allocator: Callable[[tuple[int, ...], np.dtype[Any], int], Callable[[], Any]]  # for a shape, on a GPU
    out_of_memory: type[Exception]
    graph_pools: bool  # whether what it allocates during a stream capture stays reserved for that graph


def library_of(arrays: Sequence[Any], device: Device) -> Library | None:
    """The library, if some of the arrays are on a GPU and all those are its own."""
    found = {_owner(array) for array in arrays if foreign.on_device(array)} if device.gpu else set()
    library = found.pop() if len(found) == 1 else None
    return library if library and library.stream(device.index) != PER_THREAD else None


def signature(inputs: tuple[Any, ...], out: tuple[Any, ...]) -> object:
    """Everything about a call's arrays that its checks depend on. None unless they are one library's."""
    try:
        return len(out), *[(tensor.get_device(), tensor.shape, tensor.dtype) for tensor in inputs + out]
    except AttributeError:
        pass
    try:
        return len(out), *[(type(array), array.device.id, array.shape, array.dtype) for array in inputs + out]
    except AttributeError:
        return None


def stream_getter(torch: Any) -> Any:
    # What torch.compile's own code calls; the public current_stream() takes microseconds longer.
    return torch._C._cuda_getCurrentRawStream


def _owner(array: Any) -> Library | None:
    if torch := foreign.torch_of(array):
        return _torch(torch)
    cupy = sys.modules.get("cupy")
    return _cupy(cupy) if cupy and isinstance(array, cupy.ndarray) else None


@functools.cache
def _torch(torch: Any) -> Library:
    def allocator(shape: tuple[int, ...], dtype: np.dtype[Any], index: int) -> Callable[[], Any]:
        strides = torch.empty(shape, device="meta").stride()
        kind = {"dtype": getattr(torch, dtype.name), "device": torch.device("cuda", index)}
        return functools.partial(torch.empty_strided, shape, strides, **kind)

    tensor = torch.Tensor
    return Library(
        stream_getter(torch),
        tensor.data_ptr,
        tensor.is_contiguous,
        tensor.contiguous,
        allocator,
        torch.OutOfMemoryError,
        graph_pools=True,
    )


@functools.cache
def _cupy(cupy: Any) -> Library:
    def stream(index: int) -> int:
        return int(cupy.cuda.get_current_stream(index).ptr)

    def dense(array: Any) -> Any:
        with array.device:
            return array if array.flags.c_contiguous else array.copy(order="C")

    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any], index: int) -> Any:
        with cupy.cuda.Device(index):
            return cupy.ndarray(shape, dtype)

    return Library(
        stream,
        attrgetter("data.ptr"),
        attrgetter("flags.c_contiguous"),
        dense,
        lambda *kind: functools.partial(allocate, *kind),
        cupy.cuda.memory.OutOfMemoryError,
        graph_pools=False,
    )
