"""Other libraries' arrays, seen in place. A library is found through the array's type, never imported."""

import sys
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import InputError
from tensorgraft.runtime import dlpack
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.device import CPU, Device


def torch_of(array: object) -> Any:
    """The torch module, if this is one of its tensors."""
    torch = sys.modules.get("torch")
    return torch if torch and isinstance(array, torch.Tensor) else None


def tensorflow_of(array: object) -> Any:
    """The tensorflow module, if this is one of its tensors."""
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow if isinstance(array, getattr(tensorflow, "Tensor", ())) else None


def is_foreign(array: object) -> bool:
    # TensorFlow's DLPack takes no stream, so its tensors go through NumPy.
    return (
        not isinstance(array, np.ndarray) and hasattr(array, "__dlpack_device__") and not tensorflow_of(array)
    )


def dtype_of(array: Any) -> np.dtype[Any]:
    return np.dtype(str(array.dtype).removeprefix("torch.") if torch_of(array) else array.dtype)


def gpu_index(array: Any) -> int | None:
    """The GPU that holds an array, or None if it is on the host."""
    if not is_foreign(array):
        return None
    kind, index = array.__dlpack_device__()
    if kind in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        return int(index)
    if kind not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise InputError(f"A {type(array).__name__} is on neither the CPU nor an NVIDIA GPU. Move it to one.")
    return None


def on_device(array: object) -> bool:
    return isinstance(array, DeviceArray) or gpu_index(array) is not None


def require_device(array: object, device: Device, what: str) -> None:
    index = gpu_index(array)
    if index != (device.index if device.gpu else None):
        found = "the host" if index is None else f"cuda:{index}"
        raise InputError(f"{what} is on {found}, not on {device}. Move it there, or pass a NumPy array.")


def host_view(array: Any, what: str) -> NDArray[Any]:
    """An array as NumPy sees it. One on a GPU is first copied by its own library."""
    if not is_foreign(array):
        try:
            return np.asarray(array)
        except ValueError as error:
            raise InputError(f"{what} is not an array: {error}") from error
    if torch_of(array):
        array = array.detach().cpu().resolve_conj().resolve_neg()
    found = dlpack.read(array) if gpu_index(array) is None else dlpack.read(array, dl_device=(dlpack.CPU, 0))
    return dlpack.view(found.address, found.shape, found.dtype, found.capsule, found.strides)


def device_view(array: Any, device: Device, stream: int, what: str, *, writing: bool = False) -> DeviceArray:
    """An array on the device, with the work queued on it ordered before `stream`'s."""
    require_device(array, device, what)
    if isinstance(array, DeviceArray):
        return array
    stream = stream or 1  # DLPack's name for the default stream
    torch = torch_of(array)
    with torch.cuda.device(device.index) if torch else nullcontext():
        found = dlpack.read(array.detach() if torch else array, stream=stream)
        if found.strides is not None and not writing:
            found = dlpack.read(_contiguous(array), stream=stream)
    if found.strides is not None:
        raise InputError(f"{what} is a strided view on the device. Pass a contiguous array.")
    return DeviceArray(found.address, found.shape, found.dtype, device, found.capsule)


def view(array: Any, device: Device, stream: int, what: str) -> NDArray[Any] | DeviceArray:
    return device_view(array, device, stream, what) if on_device(array) else host_view(array, what)


def writable_view(array: Any, device: Device, stream: int, what: str) -> NDArray[Any] | DeviceArray:
    if on_device(array):
        return device_view(array, device, stream, what, writing=True)
    if not is_foreign(array) and not isinstance(array, np.ndarray):
        raise InputError(f"{what} is a {type(array).__name__}. Pass an array to write into.")
    found = host_view(array, what)
    if not found.flags.writeable:
        raise InputError(f"{what} is read-only. Pass an array that can be written.")
    return found


def like(example: object, array: NDArray[Any] | DeviceArray) -> Any:
    """An array as one of the example's library, if that can take DLPack, sharing its memory."""
    if tensorflow := tensorflow_of(example):
        return tensorflow.constant(array) if isinstance(array, np.ndarray) else array
    library = _library(example)
    if library is None or array.dtype not in dlpack.DTYPES:
        return array
    if isinstance(array, np.ndarray):
        dense = np.asarray(array, order="C")
        array = DeviceArray(dense.ctypes.data, dense.shape, dense.dtype, CPU, dense)
    return library.from_dlpack(array)


def _library(array: Any) -> Any:
    if not is_foreign(array):
        return None
    modules = [sys.modules.get(base.__module__.partition(".")[0]) for base in type(array).__mro__]
    if hasattr(array, "__array_namespace__"):
        modules.append(array.__array_namespace__())
    return torch_of(array) or next((module for module in modules if hasattr(module, "from_dlpack")), None)


def _contiguous(array: Any) -> Any:
    if torch_of(array):
        return array.detach().contiguous()
    library = _library(array)
    return library.ascontiguousarray(array) if hasattr(library, "ascontiguousarray") else array
