"""Runs the float model on data and records statistics."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import onnx_ir as ir

from tensorgraft.errors import InputError
from tensorgraft.graph import serialise
from tensorgraft.graph.signature import signature
from tensorgraft.graph.symbols import batched_inputs
from tensorgraft.ir.tensor import Origin
from tensorgraft.progress import track
from tensorgraft.quantize import threads
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch, count_samples, has_free_batch, split
from tensorgraft.quantize.fingerprint import fingerprint
from tensorgraft.quantize.recording.padding import mask_inputs, real_tokens
from tensorgraft.quantize.recording.stages import STAGE_BYTES, Stages
from tensorgraft.quantize.recording.tally import Tally
from tensorgraft.quantize.recording.taps import Role, taps
from tensorgraft.quantize.statistics import Statistics
from tensorgraft.runtime import cpus, host
from tensorgraft.runtime.inputs import shapes_of
from tensorgraft.runtime.variant import Spec

logger = logging.getLogger(__name__)

# Of recorded values, which all exist at once. Each run has a serial part, which counts more on many cores.
_LEAST_BYTES_A_RUN, _BYTES_A_THREAD = 256 << 20, 64 << 20
_MOST_JOINED = 16  # samples


def collect(model: ir.Model, batches: Iterable[Batch]) -> Calibration:
    """The calibration of a clean model on the batches."""
    recorder = Recorder(model)
    recorder.record_all(track(batches, "Calibrating"))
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
        self._masks = mask_inputs(model)
        self._stages = Stages(model, {name for name, _ in self._taps})
        self.tally = Tally()
        self._bytes_a_run = min(max(_BYTES_A_THREAD * cpus.thread_count(), _LEAST_BYTES_A_RUN), STAGE_BYTES)
        self._growth = float(self._bytes_a_run)  # recorded bytes for each byte of input, once that is known

    def run(self, batch: Batch) -> Batch:
        """The float model's outputs. The batch is recorded, unless it holds NaN or an infinity."""
        outputs = host.run(self._plain_session, batch)
        if is_recordable(batch):
            self.record(batch)
        return {spec.name: array for spec, array in zip(self._outputs, outputs, strict=True)}

    def record(self, batch: Batch) -> None:
        """Add a batch of finite inputs, of any size."""
        if not count_samples(batch):
            return
        for piece in split(batch, self._run_size(batch)) if has_free_batch(self._inputs) else [batch]:
            measured = Calibration(self._fingerprint, count_samples(piece), self._measure(piece))
            self.tally.note(piece)
            self.tally.add(measured)

    def record_all(self, batches: Iterable[Batch]) -> None:
        """Lone samples, as from a folder of images, are joined: much of a run's cost is the same for many."""
        held: list[Batch] = []
        for batch in batches:
            full = held and len(held) >= min(self._run_size(held[0]), _MOST_JOINED)
            if full or (held and shapes_of(batch) != shapes_of(held[0])):
                self._record_joined(held)
                held = []
            separable = len(batched_inputs(self._inputs, shapes_of(batch))) == len(batch)
            if separable and all(len(array) == 1 for array in batch.values()):
                held.append({name: array.copy() for name, array in batch.items()})  # a loader may reuse it
            else:
                self.record(batch)
        if held:
            self._record_joined(held)

    def calibration(self) -> Calibration:
        """What has been recorded so far. Recording may go on."""
        return self.tally.calibration()

    def _run_size(self, batch: Batch) -> int:
        """How many such samples to run at once."""
        sample_bytes = max(1, _size(batch) / count_samples(batch))
        return max(1, int(self._bytes_a_run / (self._growth * sample_bytes)))

    def _record_joined(self, samples: Sequence[Batch]) -> None:
        try:
            self.record({name: np.concatenate([each[name] for each in samples]) for name in samples[0]})
        except InputError:  # an export may declare a free batch, and work with only one sample
            for sample in samples:
                self.record(sample)

    @cached_property
    def _plain_session(self) -> host.Session:
        # Exposing inner values stops ONNX Runtime from fusing, which would change the outputs' rounding.
        return host.session(serialise.whole(self._model))

    def _measure(self, batch: Batch) -> dict[Origin, Statistics]:
        samples, real = count_samples(batch), real_tokens(self._masks, batch)

        def measure(tap: tuple[np.ndarray, int, Role]) -> Statistics | None:
            array, axis, role = tap
            axis += array.ndim
            by_token = real is not None and array.shape[:axis] in (real.shape, (real.size,))
            counted = real if by_token else None
            array = np.expand_dims(array, axis) if role == "float" else array  # all channels as one
            return Statistics.measure(array, axis, factor=role == "factor", samples=samples, counted=counted)

        found: dict[Origin, Statistics | None] = {}
        most = 0
        for values in chain([batch], self._stages.run(batch)):
            most = max(most, _size(values))
            tapped = {
                Origin(name, array.ndim + axis): (array, axis, role)
                for (name, axis), role in self._taps.items()
                if name in values and (array := values[name]).size and array.ndim >= -axis
            }
            found |= threads.map_values(measure, tapped)
            del values, tapped  # before the next stage runs
        self._growth = max(1, most / max(1, _size(batch)))
        return {origin: statistics for origin, statistics in found.items() if statistics}


def _size(arrays: Mapping[str, np.ndarray]) -> int:
    return sum(array.nbytes for array in arrays.values())
