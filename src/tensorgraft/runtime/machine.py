"""What a bug report needs to say about this machine. It holds no host name, user name or path."""

import os
import platform
import re
from importlib import metadata
from importlib.util import find_spec

from tensorgraft.errors import DeviceError
from tensorgraft.runtime import cpus
from tensorgraft.runtime.cpu import isa

_PACKAGES = (
    *("tensorgraft", "numpy", "onnx", "onnx-ir", "onnxruntime", "llvmlite"),
    *("cuda-bindings", "triton", "torch", "tensorflow", "ray"),
)
# The extensions that decide which integer and float kernels run, on x86 and Arm.
_EXTENSIONS = {
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16"),
    *("asimd", "asimddp", "i8mm", "bf16", "sve", "sve2"),
}
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", isa.VARIABLE)


def describe() -> dict[str, str]:
    """Facts by name. A fault in the driver is one of them, and is not raised."""
    cpuinfo = cpus.kernel_file("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    facts = {
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "CPU": f"{model[1] if model else platform.processor()} ({platform.machine()})".strip(),
        "Instructions": " ".join(sorted(_EXTENSIONS.intersection(cpuinfo.split()))) or "unknown",
        "CPU kernels": _cpu_kernels(),
        "Threads": f"{cpus.thread_count(physical=True)}, of {os.cpu_count()} logical CPUs",
    }
    facts |= {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    facts |= _gpus()
    for name in _PACKAGES:
        facts[name] = next((found.version for found in metadata.distributions(name=name)), "not installed")
    return facts | _assemblers()


def _cpu_kernels() -> str:
    try:
        return chosen.name if (chosen := isa.chosen()) else "none, so ONNX Runtime's operators are used"
    except DeviceError as error:
        return str(error)


def _gpus() -> dict[str, str]:
    facts = {}
    if release := cpus.kernel_file("/sys/module/nvidia/version"):
        facts["Kernel module"] = release
    try:
        from tensorgraft.runtime.cuda import driver

        facts["Driver"] = "supports CUDA {}.{}".format(*driver.cuda_version())
        for gpu in map(driver.open_gpu, range(driver.gpu_count())):
            size = driver.check(driver.cu.cuDeviceTotalMem(driver.check(driver.cu.cuDeviceGet(gpu.index))))
            facts[f"cuda:{gpu.index}"] = f"{gpu.name}, {gpu.target}, {gpu.sm_count} SMs, {size >> 20:,} MiB"
    except DeviceError as error:
        facts["GPU"] = str(error)
    return facts


def _assemblers() -> dict[str, str]:
    if find_spec("triton") is None:
        return {}
    try:
        from triton.knobs import nvidia

        return {
            "ptxas": f"CUDA {nvidia.ptxas.version}; for sm_100 and later, {nvidia.ptxas_blackwell.version}"
        }
    except (ImportError, AttributeError, RuntimeError) as error:
        return {"ptxas": f"{type(error).__name__}: {error}"}
