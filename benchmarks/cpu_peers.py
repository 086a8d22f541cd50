"""Other tools' engines for the CPU. Each builder returns a function from a batch to its outputs.

A quantized model is kept in the subject's folder, and made only once.
"""

import functools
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

import onnx
from onnxruntime import quantization

from subjects import Batch, Subject, open_session

Runner = Callable[[Batch], Sequence[Any]]
_PER_CHANNEL_OPSET = 13

# OpenVINO and NNCF send telemetry otherwise.
os.environ.update(CI="true", NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1")


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Sequence[Batch]) -> None:
        self._batches = iter(batches)

    def get_next(self) -> Batch | None:
        return next(self._batches, None)


def ort_fp32(subject: Subject, calibration: Sequence[Batch]) -> Runner:
    return partial(subject.session().run, None)


def ort_int8(subject: Subject, calibration: Sequence[Batch], form: str = "default", **options: Any) -> Runner:
    """ONNX Runtime's static quantization, after the pre-processing that it recommends."""

    def quantize(path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            prepared = Path(folder, "prepared.onnx")
            model = onnx.load(subject.onnx)
            if model.opset_import[0].version < _PER_CHANNEL_OPSET:
                model = onnx.version_converter.convert_version(model, _PER_CHANNEL_OPSET)
            onnx.save(model, converted := Path(folder, "converted.onnx"))
            quantization.quant_pre_process(converted, prepared, skip_symbolic_shape=True)
            quantization.quantize_static(prepared, path, _Reader(calibration), **options)

    return partial(open_session(subject.made(f"{form}.onnx", quantize)).run, None)


# Its defaults, signed activations and one scale a weight tensor, are both slower and less accurate on x86.
_TUNED = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
ort_int8_qdq = partial(ort_int8, form="qdq", quant_format=quantization.QuantFormat.QDQ, **_TUNED)
ort_int8_qoperator = partial(
    ort_int8, form="qoperator", quant_format=quantization.QuantFormat.QOperator, **_TUNED
)


def ort_int8_dynamic(subject: Subject, calibration: Sequence[Batch]) -> Runner:
    """What ONNX Runtime recommends for transformers."""
    path = subject.made("dynamic.onnx", partial(quantization.quantize_dynamic, subject.onnx))
    return partial(open_session(path).run, None)


def has_openvino() -> bool:
    return all(map(importlib.util.find_spec, ("openvino", "nncf")))


def openvino_fp32(subject: Subject, calibration: Sequence[Batch]) -> Runner:
    return _openvino(subject.onnx, {"INFERENCE_PRECISION_HINT": "f32"})


def openvino_int8(subject: Subject, calibration: Sequence[Batch]) -> Runner:
    """OpenVINO with NNCF's default quantization."""
    import openvino

    def quantize(folder: Path) -> None:
        import nncf

        nncf.set_log_level(logging.ERROR)
        model = openvino.Core().read_model(subject.onnx)
        model = nncf.quantize(model, nncf.Dataset(calibration), subset_size=len(calibration))
        openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    with redirect_stdout(sys.stderr):
        return _openvino(subject.made("openvino", quantize) / "model.xml", {})


def _openvino(path: Path, config: dict[str, str]) -> Runner:
    """It is compiled for each call's shapes, since it is slower with free ones."""
    import openvino

    core = openvino.Core()

    @functools.lru_cache(1)
    def request(shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> Any:
        model = core.read_model(path)
        model.reshape({name: list(shape) for name, shape in shapes})
        return core.compile_model(model, "CPU", config).create_infer_request()

    def run(batch: Batch) -> Sequence[Any]:
        shapes = tuple((name, array.shape) for name, array in batch.items())
        return request(shapes).infer(batch, share_inputs=True).to_tuple()

    return run
