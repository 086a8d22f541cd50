"""Other tools' engines for the CPU. Each builder returns a function from a batch to its outputs."""

import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from onnxruntime import quantization

from subjects import Batch, Subject, open_session

Runner = Callable[[Batch], Sequence[Any]]


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Batch | None:
        return next(self._batches, None)


def ort_fp32(subject: Subject, calibration: Sequence[Batch]) -> Runner:
    return partial(subject.session().run, None)


def ort_int8(subject: Subject, calibration: Sequence[Batch], **options: Any) -> Runner:
    """ONNX Runtime's static quantization, after the pre-processing that it recommends."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        prepared, quantized = Path(folder, "prepared.onnx"), Path(folder, "quantized.onnx")
        quantization.quant_pre_process(subject.onnx, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(prepared, quantized, _Reader(calibration), **options)
        return partial(open_session(quantized).run, None)


# Its defaults, signed activations and one scale a weight tensor, are both slower and less accurate on x86.
_TUNED = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
ort_int8_qdq = partial(ort_int8, quant_format=quantization.QuantFormat.QDQ, **_TUNED)
ort_int8_qoperator = partial(ort_int8, quant_format=quantization.QuantFormat.QOperator, **_TUNED)


def has_openvino() -> bool:
    return all(map(importlib.util.find_spec, ("openvino", "nncf")))


def openvino_int8(subject: Subject, calibration: Sequence[Batch]) -> Runner:
    """OpenVINO with NNCF's default quantization."""
    # Both packages send telemetry otherwise.
    os.environ.update(CI="true", NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1")
    with redirect_stdout(sys.stderr):
        import nncf
        import openvino

        nncf.set_log_level(logging.ERROR)
        core = openvino.Core()
        model = core.read_model(subject.onnx)
        model = nncf.quantize(model, nncf.Dataset(calibration), subset_size=len(calibration))
    request = core.compile_model(model, "CPU").create_infer_request()
    return lambda batch: request.infer(batch, share_inputs=True).to_tuple()
