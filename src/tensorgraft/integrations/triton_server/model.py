"""What runs inside the server. Tensors pass both ways as DLPack, so those on the GPU stay there."""

import importlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from tensorgraft.errors import InputError, TensorgraftError
from tensorgraft.integrations.serving.batcher import Answer, Batcher
from tensorgraft.integrations.serving.batching import Batching
from tensorgraft.runtime import foreign
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.engine import codec
from tensorgraft.runtime.engine.file import load
from tensorgraft.summary import printable

ENGINE_FILE, BATCHING_FILE = "model.tge", "batching.json"


class TritonPythonModel:
    """The class and the methods that the Python backend looks for."""

    def initialize(self, arguments: Mapping[str, str]) -> None:
        self._backend: Any = importlib.import_module("triton_python_backend_utils")  # the server provides it
        folder = Path(arguments["model_repository"], arguments["model_version"])
        on_gpu = arguments["model_instance_kind"] == "GPU"
        device = f"cuda:{arguments['model_instance_device_id']}" if on_gpu else "cpu"
        # A client's odd shape must neither stall the others with a build nor get the float model's answer.
        engine = load(folder / ENGINE_FILE, device, build_at_runtime=False, fallback=False)
        engine.prepare(engine.summary().shapes_at(1))
        batching = codec.decode(Batching, json.loads((folder / BATCHING_FILE).read_text()), str.encode)
        self._batcher = Batcher(engine, batching)
        self._scalars = {spec.name for spec in engine.inputs if spec.shape == ()}

    def execute(self, requests: Sequence[Any]) -> list[Any]:
        batches = [
            {tensor.name(): self._received(tensor) for tensor in request.inputs()} for request in requests
        ]
        return list(map(self._response, requests, self._batcher.run(batches)))

    def finalize(self) -> None:
        self._batcher.engine.close()

    def _received(self, tensor: Any) -> Any:
        is_scalar = tensor.name() in self._scalars
        return foreign.host_view(tensor, "A scalar input").reshape(()) if is_scalar else tensor

    def _response(self, request: Any, answer: Answer) -> Any:
        backend = self._backend
        if isinstance(answer, TensorgraftError):
            errors = backend.TritonError
            code = errors.INVALID_ARG if isinstance(answer, InputError) else errors.INTERNAL
            return backend.InferenceResponse(error=errors(printable(str(answer).replace("\n", " ")), code))
        names = request.requested_output_names()
        return backend.InferenceResponse(
            [backend.Tensor.from_dlpack(n, self._sendable(answer[n])) for n in names]
        )

    def _sendable(self, array: Any) -> Any:
        """The array in the type and the rank that the configuration declares."""
        widened = array.dtype == ml_dtypes.bfloat16
        if isinstance(array, DeviceArray):
            if array.nbytes and not widened:
                return array.view(array.shape or (1,))
            array = self._batcher.transfers.from_device(array)
        array = np.require(np.atleast_1d(array), np.float32 if widened else None, ("C", "W"))
        # Triton checks every stride, even along an axis of one element or in an empty array.
        strides = [array.itemsize * math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        return np.lib.stride_tricks.as_strided(array, strides=strides)
