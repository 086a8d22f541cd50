"""DLPack capsules: reading other libraries', and making our own. The layouts are those of dlpack.h."""

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import InputError

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13

_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_TYPES: dict[tuple[int, int], np.dtype[Any]] = {
    **{(_CODES[dtype.kind], 8 * dtype.itemsize): dtype for dtype in map(np.dtype, "?bhilBHILefdFD")},
    (4, 16): np.dtype(ml_dtypes.bfloat16),
    (10, 8): np.dtype(ml_dtypes.float8_e4m3fn),
    (12, 8): np.dtype(ml_dtypes.float8_e5m2),
}
DTYPES = {dtype: key for key, dtype in _TYPES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> _Tensor:
    name = _capsule_name(capsule)
    return _Tensor.from_address(_capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name])


@dataclass(frozen=True)
class Imported:
    """Another library's array. The capsule is never consumed: it keeps the array alive, then releases it."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None  # in bytes; None if dense and row-major
    capsule: object


def read(array: Any, **options: Any) -> Imported:
    """Describe an array, passing the options to its `__dlpack__`."""
    try:
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # a producer older than DLPack 1.0
            capsule = array.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"A {type(array).__name__} cannot be read through DLPack: {error}") from error
    tensor = _tensor_in(capsule)
    dtype = _TYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise InputError(f"A {type(array).__name__} has a type that is not supported: {array.dtype}.")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = (
        tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    )
    if strides is not None and _is_dense(shape, strides, dtype.itemsize):
        strides = None
    return Imported(tensor.data + tensor.byte_offset, shape, dtype, strides, capsule)


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    expected = itemsize
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return 0 in shape
        expected *= size
    return True


def view(
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    owner: object,
    strides: tuple[int, ...] | None = None,
) -> NDArray[Any]:
    """A NumPy array over memory that `owner` keeps alive."""
    if not address:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "strides": strides,
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def export(
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    owner: object,
    device: tuple[int, int],
    max_version: tuple[int, int] | None,
) -> object:
    """A capsule for dense memory on any device.

    A deleter has to be written in C, so NumPy makes the capsule, for an array that it never reads.
    """
    carrier = dtype if dtype.kind == "c" else np.dtype(f"u{dtype.itemsize}")
    capsule = view(address, shape, carrier, owner).__dlpack__(max_version=max_version)
    tensor = _tensor_in(capsule)
    tensor.device_type, tensor.device_id = device
    tensor.code, tensor.bits = DTYPES[dtype]
    return capsule
