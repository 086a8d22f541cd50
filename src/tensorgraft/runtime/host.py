"""ONNX Runtime on the CPU: the one place that opens its sessions."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime as ort

from tensorgraft.errors import InputError, ModelError

_FATAL_ONLY = 4  # its errors reach the user as ours, and need not be printed as well


def session(onnx: bytes, *, optimise: bool = True) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Each session has threads of its own, which would otherwise spin while the next session works.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return ort.InferenceSession(onnx, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # its exception types share no other base
        raise ModelError(f"ONNX Runtime cannot load the model: {error}") from error


def run(
    session: ort.InferenceSession, feeds: Mapping[str, Any], outputs: Sequence[str] | None = None
) -> list[Any]:
    try:
        return list(session.run(outputs, dict(feeds)))
    except Exception as error:
        raise InputError(f"ONNX Runtime cannot run the model on these inputs: {error}") from error
