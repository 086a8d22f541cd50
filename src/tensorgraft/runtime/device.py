"""Where an engine runs."""

import logging
import re
from collections.abc import Container
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from tensorgraft.errors import DeviceError, InputError, NoGpuError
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


def resolve(device: object, built: Container[str] = ()) -> Device:
    """The device of that name.

    "auto" is the first GPU that kernels can be built for here, or whose target is among those already
    `built`, and otherwise the CPU. A GPU that is there but does not work is an error, never the CPU.
    """
    name = str(device)  # a Device and a torch.device both print as their name
    if name == "cpu":
        return CPU
    if name == "interpreter":
        return Device("interpreter")
    if name == "auto":
        chosen, reason = choose(built)
        logger.info("Using %s: %s", chosen, reason)
        return chosen
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", name):
        from tensorgraft.runtime.cuda import driver

        gpu = driver.open_gpu(int(match[1] or 0))
        driver.require_supported_driver()
        return Device("cuda", gpu.index, gpu)
    raise InputError(f"There is no device {device!r}. Use 'auto', 'cpu', 'cuda', 'cuda:N' or 'interpreter'.")


def resolve_for_copies(device: object) -> Device:
    """The same, for work that needs no kernels: "auto" is the first GPU of any architecture."""
    try:
        return resolve("cuda" if device == "auto" else device)
    except NoGpuError:
        if device != "auto":
            raise
        return CPU


def choose(built: Container[str] = ()) -> tuple[Device, str]:
    """What "auto" means on this machine, and why."""
    try:
        from tensorgraft.runtime.cuda import driver

        count = driver.gpu_count()
    except NoGpuError as error:
        return CPU, str(error)
    reasons = []
    for gpu in map(driver.open_gpu, range(count)):
        if gpu.target in built or not (reason := why_unbuildable(gpu)):
            return resolve(f"cuda:{gpu.index}"), f"{gpu.name} is the first GPU that can run the kernels."
        reasons.append(reason)
    return CPU, " ".join(reasons) or "The driver reports no GPU."


def why_unbuildable(gpu: "Gpu") -> str | None:
    """Why kernels cannot be built for a GPU on this machine, or None if they can."""
    from tensorgraft.backends.cuda import targets

    try:
        targets.require(gpu.target)
    except DeviceError as error:
        return f"cuda:{gpu.index} ({gpu.name}): {error}"
    return None
