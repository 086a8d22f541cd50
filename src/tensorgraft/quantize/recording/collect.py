"""Runs the float model on data and records statistics."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property

import numpy as np
import onnx_ir as ir

from tensorgraft.graph import serialise
from tensorgraft.graph.signature import signature
from tensorgraft.progress import track
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch, count_samples
from tensorgraft.quantize.fingerprint import fingerprint
from tensorgraft.quantize.recording.pipeline import Pipeline
from tensorgraft.quantize.recording.probe import Probe
from tensorgraft.quantize.recording.tally import Tally
from tensorgraft.runtime import cpus, host
from tensorgraft.runtime.variant import Spec

logger = logging.getLogger(__name__)


def collect(model: ir.Model, batches: Iterable[Batch]) -> Calibration:
    """The calibration of a clean model on the batches."""
    recorder = Recorder(model)
    with recorder.recording() as record:
        for batch in track(batches, "Calibrating"):
            record(batch)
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
        self._outputs = signature(model)[1]
        self._fingerprint = fingerprint(model)
        self._probe = Probe(model)
        self.tally = Tally()

    def run(self, batch: Batch, record: Callable[[Batch], None] | None = None) -> Batch:
        """The float model's outputs. The batch is recorded, unless it holds NaN or an infinity."""
        outputs = host.run(self._plain_session, batch)
        if is_recordable(batch):
            (record or self.record)(batch)
        return {spec.name: array for spec, array in zip(self._outputs, outputs, strict=True)}

    def record(self, batch: Batch) -> None:
        """Add a batch of finite inputs, of any size."""
        with self.recording() as record:
            record(batch)

    @contextmanager
    def recording(self, share: float = 1) -> Iterator[Callable[[Batch], None]]:
        """A `record` for one thread, which works in the background on this share of the cores.

        The batches count once the block has ended without an error.
        """

        def record(batch: Batch) -> None:
            if count_samples(batch):
                self.tally.note(batch)
                pipeline.add(batch)

        with closing(Pipeline(self._probe, int(share * cpus.thread_count()))) as pipeline:
            yield record
            statistics = pipeline.finish()
        if pipeline.samples:
            self.tally.add(Calibration(self._fingerprint, pipeline.samples, statistics))

    def calibration(self) -> Calibration:
        """What has been recorded so far. Recording may go on."""
        return self.tally.calibration()

    @cached_property
    def _plain_session(self) -> host.Session:
        # Exposing inner values stops ONNX Runtime from fusing, which would change the outputs' rounding.
        return host.session(serialise.whole(self._model))
