"""The backend for each target."""

from tensorgraft.backends.base import Backend
from tensorgraft.backends.cuda.backend import CudaBackend
from tensorgraft.backends.onnxruntime.backend import CPU_BACKEND, TENSORRT_BACKEND

_BY_NAME: dict[str, Backend] = {backend.target: backend for backend in (CPU_BACKEND, TENSORRT_BACKEND)}


def backend_for(target: str) -> Backend:
    """Any target without a backend of its own is a GPU's, such as "sm_90", or the Triton interpreter."""
    return _BY_NAME.get(target) or CudaBackend(target)


# The targets that a calibration is checked for. All GPUs choose the same int8 scales.
ONE_OF_EACH_SCHEME = ("cpu", "sm_90")
