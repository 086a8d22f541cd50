"""Calibrating apart from a build: on stored data, or on live traffic."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tensorgraft import sources
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.checked_calibration import calibrate_model
from tensorgraft.compiler.compile import compile
from tensorgraft.compiler.frameworks import hosting, is_pytorch
from tensorgraft.compiler.holdout import HoldOut
from tensorgraft.compiler.prepared_model import Model, open_model
from tensorgraft.compiler.request import Names, Request
from tensorgraft.compiler.variety import Variety
from tensorgraft.graph.signature import signature
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.recording.collect import Recorder, is_recordable
from tensorgraft.runtime import fork
from tensorgraft.runtime.device import CPU
from tensorgraft.runtime.engine.contents import Policy
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import host_inputs


@sources.recording()
def calibrate(
    model: Model | Any,
    calibration: Any,
    *,
    example_inputs: Any = None,
    inputs: Names | None = None,
    outputs: Names | None = None,
    preprocessing: Preprocessing | None = None,
    uint8_images: bool | Names = False,
    skip_padding: bool = False,
    check: Any = True,
) -> Calibration:
    """Statistics of the model on the data, for any number of builds with any method, precision or device.

    The arguments are as in `compile`, which must get the same `inputs`, `outputs`, `uint8_images` and
    `skip_padding`. Only a `torch.nn.Module` needs `example_inputs`. Unless `check` is False, the default int8
    builds for the CPU and for GPUs are checked and repaired here, so that they need no data later.
    """
    request = Request(
        example_inputs=example_inputs, calibration=calibration, inputs=inputs, outputs=outputs,
        preprocessing=preprocessing, uint8_images=uint8_images, skip_padding=skip_padding, check=check,
    )  # fmt: skip
    if is_pytorch(model) and (host := hosting(model)):
        found: Calibration = host.calibrate(model, request)
        return found
    return calibrate_model(open_model(model, request)[0], request)


class LiveCalibration:
    """Serves a model in float on the CPU and calibrates it on the calls, which may come from many threads.

    A few samples stay in memory, uncalibrated, for the accuracy check. `options` are those of `calibrate`.
    """

    def __init__(self, model: Model, **options: Any) -> None:
        self._model, self._options = model, options
        graph, _ = open_model(model, Request.of(options))
        self._inputs, outputs = signature(graph)
        self._float = Engine(Recipe(graph), CPU, self._inputs, outputs, policy=Policy(build_at_runtime=False))
        self._recorder = Recorder(graph)
        self._held = HoldOut(self._inputs)
        self._variety = Variety()
        self._lock = fork.safe(threading.Lock())

    def __call__(self, *inputs: Any) -> Any:
        results = self._float(*inputs)
        self._record(inputs)
        return results

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        results = self._float.run(inputs)
        self._record(inputs)
        return results

    def calibration(self) -> Calibration:
        """The statistics so far. The held-out calls stay with them in memory, to check builds on."""
        with self._lock:
            kept = self._held.batches()
        return replace(self._recorder.calibration(), kept=kept)

    def compile(self, **options: Any) -> Engine:
        """The INT8 engine for the traffic so far, which may go on. `options` are those of `compile`."""
        defaults: dict[str, Any] = {"calibration": self.calibration(), "precision": "int8"}
        if options.get("check", True) is True:
            with self._lock:
                self._variety.require()
                options["check"] = self._held.batches()
        return compile(self._model, **defaults | self._options | options)

    def _record(self, inputs: Any) -> None:
        batch = host_inputs(inputs, self._inputs)
        if not is_recordable(batch):
            return
        with self._lock:
            pieces = list(self._held.sift(self._variety.watch([batch])))
        for piece in pieces:
            self._recorder.record(piece)
