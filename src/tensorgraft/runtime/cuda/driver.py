"""The CUDA driver, with return codes turned into errors."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from tensorgraft.errors import DeviceError, OutOfMemoryError
from tensorgraft.runtime import fork

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise DeviceError(
        "Running on a GPU needs tensorgraft's 'cuda' extra. Install it, or use device='cpu'."
    ) from error

__all__ = ["Gpu", "check", "cu", "device_attribute", "open_gpu"]

_UNCHANGED = nullcontext()
_FORKED = (
    "CUDA was initialised before this process was forked, so the GPU cannot be used here. Start workers "
    "with multiprocessing's 'spawn' method, or load the engine only after the fork."
)


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned beside its status."""
    status = result[0]
    if status:
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError("The GPU is out of memory. Free some, or use a smaller batch.")
        raise DeviceError(f"The CUDA driver reported {status.name}.")
    return result[1] if len(result) == 2 else result[1:]


@dataclass(eq=False)
class Gpu:
    """One device and its primary context, which frameworks in the same process share."""

    index: int
    name: str
    target: str
    processors: int
    context: Any
    forked: bool = False  # opened by a parent process

    @property
    def overlaps(self) -> bool:
        """Whether a kernel may start while the one before it runs. It waits before it touches any tensor."""
        return int(self.target.removeprefix("sm_")) >= 90

    def current(self) -> AbstractContextManager[None]:
        """Direct this thread's driver calls here, and leave the caller's own device as it was."""
        if self.forked:
            raise DeviceError(_FORKED)
        # A framework's thread has the GPU current already, and asking is far quicker than switching.
        return _UNCHANGED if int(check(cu.cuCtxGetCurrent())) == int(self.context) else self._pushed()

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        check(cu.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()


def device_attribute(index: int, name: str) -> int:
    key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(key, check(cu.cuDeviceGet(index)))))


@functools.cache
def open_gpu(index: int) -> Gpu:
    try:
        check(cu.cuInit(0))
    except (RuntimeError, DeviceError) as error:  # the bindings raise the first when there is no driver
        raise DeviceError(
            "No NVIDIA GPU was found, or its driver is not installed. Use device='cpu', "
            "or target='sm_90' to build for a GPU elsewhere."
        ) from error
    count = check(cu.cuDeviceGetCount())
    if index >= count:
        raise DeviceError(f"There is no device 'cuda:{index}': the last GPU here is 'cuda:{count - 1}'.")
    device = check(cu.cuDeviceGet(index))
    attribute = functools.partial(device_attribute, index)
    gpu = Gpu(
        index=index,
        name=check(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode(),
        target=f"sm_{attribute('COMPUTE_CAPABILITY_MAJOR')}{attribute('COMPUTE_CAPABILITY_MINOR')}",
        processors=attribute("MULTIPROCESSOR_COUNT"),
        context=check(cu.cuDevicePrimaryCtxRetain(device)),
    )
    return fork.reset_in_child(gpu, lambda gpu: setattr(gpu, "forked", True))
