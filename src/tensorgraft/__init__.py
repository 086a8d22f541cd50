"""An inference compiler: calibrated INT8 GPU engines, grafted back into your model."""

import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

from tensorgraft.errors import (
    AccuracyError,
    CalibrationError,
    DeviceError,
    FileError,
    InputError,
    ModelError,
    OutOfMemoryError,
    TensorgraftError,
)

if TYPE_CHECKING:
    from tensorgraft import ops, transfer
    from tensorgraft import pytorch as pytorch
    from tensorgraft import ray as ray
    from tensorgraft import serving as serving
    from tensorgraft import tensorflow as tensorflow
    from tensorgraft.compiler.calibrate import LiveCalibration, calibrate
    from tensorgraft.compiler.compare import compare
    from tensorgraft.compiler.compile import compile
    from tensorgraft.compiler.export import export
    from tensorgraft.custom.definition import TensorType
    from tensorgraft.custom.registry import custom_op
    from tensorgraft.preprocessing import Preprocessing
    from tensorgraft.quantize.calibration import Calibration
    from tensorgraft.reporting.write import report
    from tensorgraft.runtime.engine.engine import Engine
    from tensorgraft.runtime.engine.file import load
    from tensorgraft.summary import Summary

# ONNX Runtime reads this as it is imported, and otherwise sends telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
logging.getLogger(__name__).addHandler(logging.NullHandler())

__all__ = [
    "AccuracyError",
    "Calibration",
    "CalibrationError",
    "DeviceError",
    "Engine",
    "FileError",
    "InputError",
    "LiveCalibration",
    "ModelError",
    "OutOfMemoryError",
    "Preprocessing",
    "Summary",
    "TensorType",
    "TensorgraftError",
    "calibrate",
    "compare",
    "compile",
    "custom_op",
    "export",
    "load",
    "ops",
    "report",
    "transfer",
]

# Imported on first use, so that a process that only runs saved engines never loads the compiler.
_HOMES = {
    "Calibration": "quantize.calibration",
    "Engine": "runtime.engine.engine",
    "LiveCalibration": "compiler.calibrate",
    "Preprocessing": "preprocessing",
    "Summary": "summary",
    "TensorType": "custom.definition",
    "calibrate": "compiler.calibrate",
    "compare": "compiler.compare",
    "compile": "compiler.compile",
    "custom_op": "custom.registry",
    "export": "compiler.export",
    "load": "runtime.engine.file",
    "report": "reporting.write",
}
_INTEGRATIONS = ("pytorch", "ray", "serving", "tensorflow")  # not in `__all__`, as most need an extra


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in (*__all__, *_INTEGRATIONS):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
