"""The CUDA driver API: starting it, checking its version, and turning return codes into errors.

It works with cuda-bindings 12.9 and 13, on drivers for CUDA 12.2 and later.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from tensorgraft.errors import DeviceError, NoGpuError, OutOfMemoryError
from tensorgraft.runtime import fork

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise NoGpuError(
        "Running on a GPU needs tensorgraft's 'cuda' extra. Install it, or use device='cpu'."
    ) from error

__all__ = ["Gpu", "check", "cu"]

Version = tuple[int, int]  # a CUDA release, such as (12, 2)

OLDEST_CUDA = (12, 2)
_TOO_OLD = "tensorgraft needs NVIDIA driver 535 (CUDA 12.2) or later. Update it, or use device='cpu'."
_ELSEWHERE = "Use device='cpu', or target='sm_90' to build for a GPU elsewhere."
_FORKED = (
    "CUDA was initialised before this process was forked, so the GPU cannot be used here. Start workers "
    "with multiprocessing's 'spawn' method, or use CUDA only after the fork."
)
_CAUSES = {
    "CUDA_ERROR_NOT_INITIALIZED": f"The usual cause: {_FORKED}",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": (
        "The driver's library and kernel module are of different releases. Reboot after a driver update; "
        "in a container, remove its own libcuda or cuda-compat package."
    ),
    "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE": (
        "A CUDA forward-compatibility library is loaded, which this GPU does not support. Remove the "
        "cuda-compat package, or update the driver."
    ),
    "CUDA_ERROR_SYSTEM_NOT_READY": "A service that the driver needs, such as Fabric Manager, is not running.",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "The GPU's compute mode is prohibited, or exclusive to another process.",
    "CUDA_ERROR_ECC_UNCORRECTABLE": "The GPU's memory has an uncorrectable ECC error. See nvidia-smi -q.",
    "CUDA_ERROR_UNKNOWN": "See nvidia-smi and the kernel log; the nvidia_uvm module may need reloading.",
}
_UNCHANGED = nullcontext()


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned beside its status."""
    status = result[0]
    if status:
        status = cu.CUresult(status)
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError("The GPU is out of memory. Free some, or use a smaller batch.")
        cause = _CAUSES.get(status.name, "")
        raise DeviceError(f"The CUDA driver reported {status.name} ({int(status)}). {cause}".rstrip())
    return result[1] if len(result) == 2 else result[1:]


@dataclass(eq=False)
class Gpu:
    """One device. Describing it takes no context, and so none of its memory."""

    index: int
    name: str
    target: str
    sm_count: int
    forked: bool = False  # opened by a parent process

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which frameworks in the same process share. It is retained on first use."""
        self._require_unforked()
        try:
            return check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(self.index))))
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"cuda:{self.index} ({self.name}) is out of memory, even for a CUDA context. Stop another "
                "process that uses it (see nvidia-smi), or choose another device."
            ) from error
        except DeviceError as error:
            raise DeviceError(f"cuda:{self.index} ({self.name}) cannot be used. {error}") from error

    @functools.cached_property
    def dependent_launch(self) -> bool:
        """Whether kernels may use programmatic dependent launch. Graphs have it from CUDA 12.3."""
        return int(self.target.removeprefix("sm_")) >= 90 and cuda_version() >= (12, 3)

    def current(self) -> AbstractContextManager[None]:
        """Make its context current in this thread, and restore the caller's afterwards."""
        self._require_unforked()
        # A framework's thread has the context current already, and asking is far quicker than switching.
        return _UNCHANGED if int(check(cu.cuCtxGetCurrent())) == int(self.context) else self._pushed()

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        check(cu.cuCtxPushCurrent(self.context))
        try:
            with relaxed_capture():  # this may be a copy thread, working for a caller who is capturing
                yield
        finally:
            cu.cuCtxPopCurrent()

    def _require_unforked(self) -> None:
        if self.forked:
            raise DeviceError(_FORKED)


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Let this thread allocate, and wait for our own streams, without invalidating a stream capture."""
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(previous)


@functools.cache
def cuda_version() -> Version:
    """The newest CUDA release that the installed driver supports."""
    try:
        status, number = cu.cuDriverGetVersion()
    except RuntimeError as error:  # the only type that all releases of the bindings share
        if "cuDriverGetVersion" in str(error) or "cuGetProcAddress" in str(error):
            raise DeviceError(f"The driver predates CUDA 12 ({error}). {_TOO_OLD}") from error
        raise NoGpuError(f"No NVIDIA driver is installed. {_ELSEWHERE}") from error
    _require_a_gpu(status)
    return number // 1000, number % 1000 // 10


@functools.cache
def gpu_count() -> int:
    """Start the driver. Raises `NoGpuError` if there is no GPU, and `DeviceError` if there is a fault."""
    cuda_version()
    _require_a_gpu(*cu.cuInit(0))
    return int(check(cu.cuDeviceGetCount()))


def _require_a_gpu(status: Any) -> None:
    if status in (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY):
        raise NoGpuError(f"No NVIDIA GPU is visible to this process ({status.name}). {_ELSEWHERE}")
    try:
        check((status,))
    except DeviceError as error:
        raise type(error)(f"CUDA cannot start. {error} To do without the GPU, use device='cpu'.") from error


def require_supported_driver() -> None:
    if (found := cuda_version()) < OLDEST_CUDA:
        raise DeviceError(f"The driver supports only CUDA {found[0]}.{found[1]}. {_TOO_OLD}")


@functools.cache
def open_gpu(index: int) -> Gpu:
    """Describe a GPU, whether or not kernels can be built for it."""
    if index >= (count := gpu_count()):
        raise DeviceError(f"There is no device 'cuda:{index}': the last GPU here is 'cuda:{count - 1}'.")
    attribute = functools.partial(device_attribute, index)
    gpu = Gpu(
        index=index,
        name=check(cu.cuDeviceGetName(256, check(cu.cuDeviceGet(index)))).partition(b"\0")[0].decode(),
        target=f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        sm_count=attribute("MULTIPROCESSOR_COUNT"),
    )
    return fork.reset_in_child(gpu, lambda gpu: setattr(gpu, "forked", True))


def device_attribute(index: int, name: str) -> int:
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(key, check(cu.cuDeviceGet(index)))))


@functools.cache
def entry_point(name: str, arguments: int) -> Any:
    """A driver function as CUDA 12.0 declares it, whose arguments are all pointers or handles.

    Under a few names, cuda-bindings 13 calls a later revision that older drivers do not export.
    """
    address, _ = check(cu.cuGetProcAddress(name.encode(), 12000, 0))
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * arguments)(int(address))


def elapsed_microseconds(start: Any, end: Any) -> float:
    """The time between two completed events."""
    milliseconds = ctypes.c_float()
    check((entry_point("cuEventElapsedTime", 3)(ctypes.byref(milliseconds), int(start), int(end)),))
    return 1000 * milliseconds.value
