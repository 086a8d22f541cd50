"""Runs the float model on data and records statistics."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import onnx_ir as ir

from tensorgraft.graph import serialise
from tensorgraft.graph.signature import signature
from tensorgraft.ir.tensor import Origin
from tensorgraft.progress import track
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch, count_samples, has_free_batch, split
from tensorgraft.quantize.fingerprint import fingerprint
from tensorgraft.quantize.recording.padding import mask_inputs, real_tokens
from tensorgraft.quantize.recording.tally import Tally
from tensorgraft.quantize.recording.taps import Role, taps
from tensorgraft.quantize.statistics import Statistics
from tensorgraft.runtime import cpus, host
from tensorgraft.runtime.variant import HostModel, Spec

logger = logging.getLogger(__name__)

_MOST_THREADS = 4
_BYTES_A_RUN = 256 << 20  # of recorded values, which all exist at once


def collect(model: ir.Model, batches: Iterable[Batch]) -> Calibration:
    """The calibration of a clean model on the batches."""
    recorder = Recorder(model)
    for batch in track(batches, "Calibrating"):
        recorder.record(batch)
    return recorder.calibration()


def is_recordable(batch: Batch) -> bool:
    """Whether a batch that had to be answered is finite. A warning is logged if not."""
    finite = all(np.isfinite(array).all() for array in batch.values() if array.dtype.kind == "f")
    if not finite:
        logger.warning("A batch that is not finite was answered, and left out of the calibration.")
    return finite


class Delegated(ABC):
    """Calibration data that brings its own way to be measured, such as on other machines."""

    @abstractmethod
    def data(self, inputs: Sequence[Spec]) -> object:
        """The data itself, in any form that `batches` reads."""

    @abstractmethod
    def collect(self, model: ir.Model, batches: Iterable[Batch]) -> Calibration:
        """What `collect` would return."""


class Recorder:
    """Gathers a calibration of a clean model a batch at a time, from any number of threads."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._inputs, self._outputs = signature(model)
        self._fingerprint = fingerprint(model)
        self._taps = {(str(value.name), axis): role for (value, axis), role in taps(model).items()}
        given = {spec.name for spec in self._inputs}
        self._computed = list(dict.fromkeys(name for name, _ in self._taps if name not in given))
        self._masks = mask_inputs(model)
        self._session = host.session(_exposing(model, self._computed))
        self.tally = Tally()
        self._growth = float(_BYTES_A_RUN)  # recorded bytes for each byte of input, once that is known

    def run(self, batch: Batch) -> Batch:
        """The float model's outputs. The batch is recorded, unless it holds NaN or an infinity."""
        outputs = host.run(self._plain_session, batch)
        if is_recordable(batch):
            self.record(batch)
        return {spec.name: array for spec, array in zip(self._outputs, outputs, strict=True)}

    def record(self, batch: Batch) -> None:
        """Add a batch of finite inputs, of any size."""
        samples = count_samples(batch)
        if not samples:
            return
        sample_bytes = max(1, _size(batch) / samples)
        size = max(1, int(_BYTES_A_RUN / (self._growth * sample_bytes)))
        for piece in split(batch, size) if has_free_batch(self._inputs) else [batch]:
            measured = Calibration(self._fingerprint, count_samples(piece), self._measure(piece))
            self.tally.note(piece)
            self.tally.add(measured)

    def calibration(self) -> Calibration:
        """What has been recorded so far. Recording may go on."""
        return self.tally.calibration()

    @cached_property
    def _plain_session(self) -> host.Session:
        # Exposing inner values stops ONNX Runtime from fusing, which would change the outputs' rounding.
        return host.session(serialise.whole(self._model))

    def _measure(self, batch: Batch) -> dict[Origin, Statistics]:
        values = dict(batch)
        if self._computed:
            values.update(zip(self._computed, host.run(self._session, batch, self._computed), strict=True))
        self._growth = max(1, _size(values) / max(1, _size(batch)))
        samples, real = count_samples(batch), real_tokens(self._masks, batch)

        def measure(array: np.ndarray, axis: int, role: Role) -> Statistics | None:
            axis += array.ndim
            by_token = real is not None and array.shape[:axis] in (real.shape, (real.size,))
            counted = real if by_token else None
            array = np.expand_dims(array, axis) if role == "float" else array  # all channels as one
            return Statistics.measure(array, axis, factor=role == "factor", samples=samples, counted=counted)

        with ThreadPoolExecutor(min(_MOST_THREADS, cpus.thread_count())) as threads:
            measuring = {
                Origin(name, array.ndim + axis): threads.submit(measure, array, axis, role)
                for (name, axis), role in self._taps.items()
                if (array := values[name]).size and array.ndim >= -axis
            }
        return {origin: found for origin, future in measuring.items() if (found := future.result())}


def _size(arrays: Mapping[str, np.ndarray]) -> int:
    return sum(array.nbytes for array in arrays.values())


def _exposing(model: ir.Model, names: list[str]) -> HostModel:
    """The model with these values among its outputs."""
    copy = model.clone()
    values = ir.convenience.create_value_mapping(copy.graph, include_subgraphs=False)
    copy.graph.outputs.extend([values[name] for name in names if not values[name].is_graph_output()])
    return serialise.whole(copy)
