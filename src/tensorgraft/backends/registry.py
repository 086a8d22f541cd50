"""The backend for each target."""

from tensorgraft.backends.base import Backend
from tensorgraft.backends.cpu.backend import CPU_BACKEND
from tensorgraft.backends.cuda.backend import CudaBackend
from tensorgraft.backends.onnxruntime.backend import ONNXRUNTIME_BACKEND, TENSORRT_BACKEND
from tensorgraft.runtime.cpu import isa
from tensorgraft.runtime.device import CPU

_BY_NAME: dict[str, Backend] = {
    each.target: each for each in (CPU_BACKEND, ONNXRUNTIME_BACKEND, TENSORRT_BACKEND)
}


def named(name: str) -> Backend:
    """The backend whose `target` this is. Any other is a GPU's, such as "sm_90", or the interpreter's."""
    return _BY_NAME.get(name) or CudaBackend(name)


def backend_for(target: str, preferred: Backend | None = None) -> Backend:
    """What builds for a target on this machine. The CPU has two, of which ONNX Runtime's runs everywhere."""
    if target == CPU.target and (preferred is ONNXRUNTIME_BACKEND or not isa.chosen()):
        return ONNXRUNTIME_BACKEND
    return named(target)


def one_of_each_scheme() -> list[str]:
    """The targets that a calibration is checked for. A GPU's verdict holds for all that share its scales."""
    return list({backend_for(target).scheme.name: target for target in (CPU.target, "sm_90")}.values())
