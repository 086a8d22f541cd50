"""Timing each kernel of a plan in context, with CUDA events.

Timed alone, a kernel would find its weights in L2 and have no other launch to overlap. An event after
every kernel would cost more than a small kernel takes. So the plan is replayed cyclically as short graphs
("windows") with events between them. A kernel's time is the difference between a window that ends with it and
the same window without it, in which the cost of the events cancels.
"""

import functools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

from tensorgraft.runtime.cuda.driver import Gpu, check, cu, device_attribute, elapsed_microseconds
from tensorgraft.runtime.cuda.graph import Call, Graph
from tensorgraft.runtime.peaks import Peaks

Window = tuple[int, int]  # the first kernel, and how many; after the last kernel comes the first again

_WARM_UP_KERNELS = 3  # those in a window before the one that is timed
_FEWEST_ROUNDS = 3
_QUEUEING_MICROSECONDS = 40  # ample for the host to queue a graph and an event


def peaks(gpu: Gpu) -> Peaks:
    kilohertz, memory_kilohertz, bus_bits = (
        device_attribute(gpu.index, name)
        for name in ("CLOCK_RATE", "MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH")
    )
    # Memory transfers twice in a cycle.
    return Peaks(gpu.target, gpu.sm_count * kilohertz / 1000, 2 * memory_kilohertz / 1000 * bus_bits / 8)


def microseconds(gpu: Gpu, calls: Sequence[Call], stream: int, seconds: float) -> tuple[list[float], float]:
    """The time of each call, and of one replay of them all. The caller makes the GPU current."""
    with ExitStack() as cleanup:

        @functools.cache
        def graph(first: int, length: int) -> Graph:
            made = Graph(gpu, [calls[(first + step) % len(calls)] for step in range(length)])
            cleanup.callback(made.close)
            return made

        @functools.cache
        def event(number: int) -> Any:
            made = check(cu.cuEventCreate(0))
            cleanup.callback(cu.cuEventDestroy, made)
            return made

        def run(windows: Sequence[Window]) -> list[float]:
            graphs = [graph(*window) for window in windows]
            events = [event(number) for number in range(len(graphs) + 1)]
            check(cu.cuEventRecord(events[0], stream))
            for each, end in zip(graphs, events[1:], strict=True):
                each.launch(stream)
                check(cu.cuEventRecord(end, stream))
            check(cu.cuStreamSynchronize(stream))
            return [elapsed_microseconds(*pair) for pair in pairwise(events)]

        return _marginal_times(len(calls), run, seconds)


def _marginal_times(
    count: int, run: Callable[[Sequence[Window]], list[float]], seconds: float
) -> tuple[list[float], float]:
    deadline = time.perf_counter() + seconds
    whole = (0, count)
    replay = min(run([whole] * 3))
    # Whole replays go first and keep the GPU busy until all is queued: any wait for the host would be timed.
    head_start = [whole] * math.ceil(count / _WARM_UP_KERNELS * _QUEUEING_MICROSECONDS / replay)
    laps = [
        [(0, start)] * (start > 0) + [(first, length) for first in range(start, count, length)]
        for length in (_WARM_UP_KERNELS, _WARM_UP_KERNELS + 1)
        for start in range(min(length, count))
    ]
    laps.append([(0, 2 * count), whole])
    samples: defaultdict[Window, list[float]] = defaultdict(list)
    rounds = 0
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds += 1
        for lap in laps:
            for window, taken in zip(lap, run(head_start + lap)[len(head_start) :], strict=True):
                samples[window].append(taken)

    def gain(first: int, shorter: int, longer: int) -> float:
        return statistics.median(samples[first, longer]) - statistics.median(samples[first, shorter])

    each = [
        gain((last - _WARM_UP_KERNELS) % count, _WARM_UP_KERNELS, _WARM_UP_KERNELS + 1)
        for last in range(count)
    ]
    return [max(taken, 0.0) for taken in each], gain(0, count, 2 * count)
