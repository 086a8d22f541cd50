"""Timing kernels for autotuning. They run in `timer_process`, so one that faults or hangs ends only that."""

import base64
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cuda.arguments import (
    Packed,
    Stored,
    Tactic,
    TmaTensor,
    passed,
    pointers,
    run_arguments,
)
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.packing import full_index
from tensorgraft.backends.cuda.worker import Worker, WorkerError
from tensorgraft.errors import DeviceError, OutOfMemoryError
from tensorgraft.runtime.plan import Kernel
from tensorgraft.shapes.dim import Dim, Values, evaluate, shape_at

if TYPE_CHECKING:
    from tensorgraft.runtime.cuda.driver import Gpu

PROCESS = f"{__package__}.timer_process"
HUNG_SECONDS = 20.0  # a trial takes milliseconds, unless other processes hold the GPU
_STARTING_SECONDS = 120.0
_IDLE_SECONDS = 3.0  # for which the process keeps its context, in case another build follows


class NoTimerError(DeviceError):
    """The timing process cannot use the GPU: its compute mode may be exclusive, or its memory full."""


def footprint(job: Job, at: Values) -> dict[Stored | Packed, int]:
    """The bytes behind each pointer that a job passes."""
    return {
        leaf: round_up(
            leaf.array.nbytes
            if isinstance(leaf, Packed)
            else evaluate(job.storage.buffer_bytes(leaf.buffer), at),
            1024,
        )
        for leaf in pointers(job.arguments)
    }


def _turns(nbytes: int) -> int:
    """Launches per timed graph: enough to hide its launch latency, few enough to be seldom preempted."""
    return 12 if nbytes <= 1 << 25 else 4 if nbytes <= 1 << 28 else 2


class KernelTimer:
    """Times kernels on random data. After a failure, the next timing starts a new process."""

    def __init__(self, gpu: "Gpu") -> None:
        self._gpu = gpu
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self._idle: threading.Timer | None = None
        self._nbytes = 0
        self._loaded: dict[Kernel, str] | None = None  # None until the process has opened the GPU
        self._filled: tuple[Job, Values] | None = None
        self._launches: list[list[Any]] = []

    @contextmanager
    def session(self, nbytes: int) -> Iterator[None]:
        """Start the process, for trials of at most `nbytes`. It frees its memory when the block ends."""
        # This process takes its context first: where the GPU allows only one, the engine needs it more.
        with self._gpu.current(), self._lock:
            if self._idle:
                self._idle.cancel()
            self._worker, self._nbytes = self._worker or Worker(PROCESS), nbytes
            try:
                yield
                if self._worker and self._loaded is not None:
                    self._worker.call("close", timeout=HUNG_SECONDS)
            except BaseException:
                self._stop()
                raise
            self._loaded = self._filled = None
            self._idle = threading.Timer(_IDLE_SECONDS, self._stop_if_idle)
            self._idle.daemon = True
            self._idle.start()

    def microseconds(self, job: Job, at: Values, tactic: Tactic, kernel: Kernel) -> float:
        """Raises `WorkerError` if the kernel faults or hangs."""
        worker, loaded = self._opened()
        try:
            if self._filled != (job, at):
                self._filled, self._launches = (job, at), _fill(worker, job, at)
            if kernel not in loaded:
                loaded[kernel] = str(len(loaded))
                fields = vars(kernel) | {"code": base64.b64encode(kernel.code).decode()}
                worker.call("load", timeout=HUNG_SECONDS, key=loaded[kernel], **fields)
            trial = {"key": loaded[kernel], "blocks": job.blocks(tactic, at)}
            return float(worker.call("time", timeout=HUNG_SECONDS, launches=self._launches, **trial))
        except WorkerError:
            self._stop()
            raise

    def _opened(self) -> tuple[Worker, dict[Kernel, str]]:
        self._worker = self._worker or Worker(PROCESS)
        if self._loaded is None:
            gpu = {"index": self._gpu.index, "dependent_launch": self._gpu.dependent_launch}
            try:
                self._worker.call("open", timeout=_STARTING_SECONDS, nbytes=self._nbytes, **gpu)
            except (WorkerError, OutOfMemoryError) as error:
                raise NoTimerError(str(error)) from error
            self._loaded = {}
        return self._worker, self._loaded

    def _stop(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = self._loaded = self._filled = None

    def _stop_if_idle(self) -> None:
        with self._lock:
            if self._idle is threading.current_thread():
                self._stop()


def _fill(worker: Worker, job: Job, at: Values) -> list[list[Any]]:
    """Lay out the job's operands in the worker's memory, and return the arguments of each launch."""
    offsets, end, tables = {}, 0, []
    for leaf, nbytes in footprint(job, at).items():
        if isinstance(leaf, Packed) and leaf.array.dtype == np.int32:  # indices cannot be noise
            tables.append((end, base64.b64encode(leaf.array.tobytes()).decode()))
        elif isinstance(leaf, Stored) and leaf.buffer == job.storage.token_index and job.storage.packing:
            tables.append((end, base64.b64encode(full_index(job.storage.packing, at).tobytes()).decode()))
        offsets[leaf], end = end, end + int(nbytes)
    worker.call("fill", timeout=HUNG_SECONDS, nbytes=end, tables=tables)

    def value(leaf: Stored | Packed | TmaTensor | Dim) -> Any:
        if isinstance(leaf, TmaTensor):
            sizes = {
                "shape": shape_at(leaf.shape, at),
                "strides": shape_at(leaf.strides, at),
                "box": leaf.box,
                "spacing": leaf.spacing,
            }
            return {"offset": offsets[leaf.pointer], "map": {"itemsize": leaf.dtype.itemsize, **sizes}}
        return {"offset": offsets[leaf]} if isinstance(leaf, Stored | Packed) else evaluate(leaf, at) % 2**32

    arguments = list(map(value, passed(job.arguments)))
    return [
        [*arguments, *run_arguments(turn, {"offset": 0}), evaluate(job.row_factors[1], at)]
        for turn in range(_turns(end))
    ]


@functools.cache
def timer_for(gpu: "Gpu") -> KernelTimer:
    """Builds on one GPU take turns with its timer, so that they do not disturb each other's timings."""
    return KernelTimer(gpu)
