"""PyTorch on the GPU in FP16, channels last, replayed as a CUDA graph; and the clock for all GPU timings."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

_ROUNDS = 15
_QUEUED_CALLS = 20
_forward: Callable[[], torch.Tensor]  # in a peer's own process, its model applied to its input


def median_ms(call: Callable[[], object]) -> float:
    """The time for a call, with several queued on the current stream between two CUDA events."""
    times = []
    for _ in range(1 + _ROUNDS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(_QUEUED_CALLS):
            call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / _QUEUED_CALLS)
    return statistics.median(times[1:])  # the first round warms up


class Peer:
    """Starts to build at once, in a process of its own, and then leaves the GPU alone until it is timed."""

    def __init__(self, module: Path, images: NDArray[Any], *, compiled: bool) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.built = self._process.submit(_build, module, images, compiled)

    def median_ms(self) -> float:
        with self._process:
            return self._process.submit(_time).result()


def _build(module: Path, images: NDArray[Any], compiled: bool) -> tuple[float, NDArray[Any]]:
    """The seconds that it took, and the output."""
    global _forward
    place = {"device": "cuda", "dtype": torch.half, "memory_format": torch.channels_last}
    model = torch.load(module, weights_only=False).to(**place)
    x = torch.from_numpy(images).to(**place)
    start = time.perf_counter()
    if compiled:
        from torch._inductor import config

        config.freezing = True
        config.compile_threads = 4
        model = torch.compile(model, dynamic=False)

    def forward() -> torch.Tensor:
        with torch.no_grad():
            return model(x)

    _forward = forward
    output = forward().float().cpu().numpy()
    return time.perf_counter() - start, output


def _time() -> float:
    torch.backends.cudnn.benchmark = True
    # cuDNN remembers its kernels by thread: a new one chooses them again, now that the GPU is quiet.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_time_replay).result()


def _time_replay() -> float:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for _ in range(3):
            _forward()
        with torch.cuda.graph(graph, stream=stream):
            _forward()
        return median_ms(graph.replay)
