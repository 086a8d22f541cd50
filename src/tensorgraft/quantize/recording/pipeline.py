"""Spreading a stream of batches over the cores.

Batches are cut or joined into runs of a set size. Where memory allows, each run has a thread to itself, which
scales far better than sharing out the operators and tensors of one run.
"""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from tensorgraft.errors import InputError
from tensorgraft.graph.symbols import batched_inputs
from tensorgraft.ir.tensor import Origin
from tensorgraft.quantize.accumulator import Accumulator, Sums
from tensorgraft.quantize.data.batches import Batch, count_samples, has_free_batch
from tensorgraft.quantize.recording.probe import Probe, size_of
from tensorgraft.quantize.recording.stages import Stages
from tensorgraft.quantize.statistics import Statistics
from tensorgraft.runtime.inputs import shapes_of

_BYTES_A_RUN, _BYTES_A_THREAD = 64 << 20, 256 << 20  # of recorded values
_MOST_THREADS = 32
_MOST_JOINED = 16  # samples

_Measured = list[dict[Origin, Sums]]


class Pipeline:
    """For one thread to feed."""

    def __init__(self, probe: Probe, threads: int) -> None:
        self.samples = 0
        self._probe, self._threads = probe, min(max(threads, 1), _MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads)
        self._running: deque[Future[_Measured]] = deque()
        self._held: list[Batch] = []
        self._accumulators: dict[Origin, Accumulator] = {}
        self._in_every_run: dict[Origin, None] | None = None

    def add(self, batch: Batch) -> None:
        """Lone samples, as from a folder of images, are joined: much of a run's cost is the same for many."""
        held, shapes = self._held, shapes_of(batch)
        if held and (len(held) >= min(self._run_size(held[0]), _MOST_JOINED) or shapes != shapes_of(held[0])):
            self._flush()
        separable = len(batched_inputs(self._probe.inputs, shapes)) == len(batch)
        if separable and len(self._probe.stages) == 1 and all(len(array) == 1 for array in batch.values()):
            self._held.append(_copied(batch))
            return
        if not has_free_batch(self._probe.inputs) or count_samples(batch) == 1:
            self._start([_copied(batch)])
            return
        start = 0
        while start < count_samples(batch):  # the first run shows how large the others can be
            end = start + self._run_size(batch)
            self._start([_copied({name: array[start:end] for name, array in batch.items()})])
            start = end

    def finish(self) -> dict[Origin, Statistics]:
        """A tensor that some run could not measure has no range that holds for all the data."""
        self._flush()
        self._await(0)
        return {origin: self._accumulators.pop(origin).statistics() for origin in self._in_every_run or ()}

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _flush(self) -> None:
        if held := self._held:
            self._held = []
            self._start(held)

    def _run_size(self, batch: Batch) -> int:
        """How many such samples to run at once."""
        sample_bytes = self._probe.growth * size_of(batch) / count_samples(batch)
        return max(1, int(_BYTES_A_RUN / sample_bytes)) if sample_bytes else 1

    def _start(self, parts: list[Batch]) -> None:
        probe, room = self._probe, self._threads * _BYTES_A_THREAD
        at_once = min(int(room / max(probe.growth * sum(map(size_of, parts)), 1)), self._threads)
        # The first run may be the only one. The serial sessions hold a second copy of the weights.
        if self.samples and at_once > max(self._threads / 4, 1) and probe.weight_bytes < room:
            self._await(2 * at_once - 1 if at_once == self._threads else at_once - 1)
            self._running.append(self._pool.submit(self._measure, parts, probe.serial_stages))
        else:
            self._await(0)
            self._keep(self._measure(parts, probe.stages))
        self.samples += sum(map(count_samples, parts))

    def _measure(self, parts: list[Batch], stages: Stages) -> _Measured:
        if len(parts) > 1:
            joined = {name: np.concatenate([each[name] for each in parts]) for name in parts[0]}
            with suppress(InputError):  # an export may declare a free batch, and work with only one sample
                return [self._probe.measure(joined, stages, self._accumulator)]
        return [self._probe.measure(each, stages, self._accumulator) for each in parts]

    def _accumulator(self, origin: Origin) -> Accumulator:
        return self._accumulators.get(origin) or self._accumulators.setdefault(origin, Accumulator())

    def _await(self, most_running: int) -> None:
        while len(self._running) > most_running:
            self._keep(self._running.popleft().result())

    def _keep(self, runs: _Measured) -> None:
        for run in runs:
            earlier = run if self._in_every_run is None else self._in_every_run
            self._in_every_run = {origin: None for origin in earlier if origin in run}
            for origin in self._in_every_run:
                self._accumulators[origin].add(run[origin])


def _copied(batch: Batch) -> Batch:
    """A loader may reuse its arrays."""
    return {name: np.array(array, order="C") for name, array in batch.items()}
