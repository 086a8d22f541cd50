"""Where an engine runs."""

import logging
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from tensorgraft.errors import DeviceError, InputError
from tensorgraft.runtime.plan import INTERPRETER
from tensorgraft.runtime.platform import HostPlatform, Platform

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda", "interpreter"]
    index: int = 0
    gpu: "Gpu | None" = field(default=None, repr=False)

    @property
    def target(self) -> str:
        """What code for this device is built for."""
        if self.gpu:
            return self.gpu.target
        return INTERPRETER if self.kind == "interpreter" else "cpu"

    @cached_property
    def platform(self) -> Platform:
        if not self.gpu:
            return HostPlatform()
        from tensorgraft.runtime.cuda.platform import CudaPlatform

        return CudaPlatform(self.gpu)

    def __str__(self) -> str:
        return f"cuda:{self.index}" if self.gpu else self.kind


CPU = Device("cpu")


def resolve(device: object) -> Device:
    """The device of that name. "auto" is the first GPU if it can be used, and otherwise the CPU."""
    name = str(device)  # a Device and a torch.device both print as their name
    if name == "cpu":
        return CPU
    if name == "interpreter":
        return Device("interpreter")
    if name == "auto":
        try:
            return resolve("cuda")
        except DeviceError as error:
            logger.info("Using the CPU: %s", error)
            return CPU
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", name):
        from tensorgraft.runtime.cuda.driver import open_gpu

        index = int(match[1] or 0)
        return Device("cuda", index, open_gpu(index))
    raise InputError(f"There is no device {device!r}. Use 'auto', 'cpu', 'cuda', 'cuda:N' or 'interpreter'.")
