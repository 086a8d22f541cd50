"""An array in a device's memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tensorgraft.errors import InputError
from tensorgraft.runtime import dlpack
from tensorgraft.runtime.device import Device
from tensorgraft.runtime.memory import Lease


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """Dense and row-major. Any library's `from_dlpack` takes it without a copy."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: Device
    owner: object = field(default=None, repr=False)  # keeps the memory alive

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, shape: Sequence[int]) -> "DeviceArray":
        """The first elements, in another shape: a buffer allocated for a bound holds anything smaller."""
        if any(size < 0 for size in shape) or math.prod(shape) > math.prod(self.shape):
            raise InputError(f"Shape {tuple(shape)} does not fit in a device array of shape {self.shape}.")
        return replace(self, shape=tuple(shape))

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA if self.device.gpu else dlpack.CPU, self.device.index

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # No stream has to wait: an array is complete by the time a call or a future hands it out.
        device = self.__dlpack_device__()
        if copy or dl_device not in (None, device):
            raise BufferError("A DeviceArray is only shared in place. Copy it with a TransferManager.")
        if isinstance(self.owner, Lease):
            self.owner.memory.lent = True
        return dlpack.export(self.address, self.shape, self.dtype, self.owner, device, max_version)
