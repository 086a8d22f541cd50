"""Running a plan on the CPU in Triton's interpreter: the same kernels, launches and arena, very slowly."""

import functools
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cuda.worker import Worker
from tensorgraft.runtime import fork
from tensorgraft.runtime.plan import Launch, Plan, Point, Schedule, resolve

_turn = fork.safe(threading.Lock())


@functools.cache
def _worker(process: int) -> Worker:
    """A forked child has another process id, and so a worker of its own."""
    return Worker(interpret=True)


def _latest_first(schedule: Schedule) -> Iterator[Launch]:
    """The allowed order that is farthest from the plan's own, so that a missing dependency shows."""
    sorter, ready = TopologicalSorter(dict(enumerate(schedule.dependencies))), list[int]()
    sorter.prepare()
    while sorter.is_active():
        *ready, step = sorted([*ready, *sorter.get_ready()])
        sorter.done(step)
        yield schedule.launches[step]


class InterpretedPlan:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def run(self, inputs: Sequence[NDArray[Any]], point: Point) -> list[NDArray[Any]]:
        plan, sizes = self._plan, self._plan.sizes(point)
        schedule = plan.schedule(sizes)
        outputs = [np.empty(port.shape_at(sizes), port.dtype) for port in plan.outputs]
        parts = [
            len(plan.weights),
            resolve(schedule.arena_bytes, sizes),
            *(a.nbytes for a in (*inputs, *outputs)),
        ]
        weights, arena, *ports, end = itertools.accumulate((round_up(n, 256) for n in parts), initial=0)
        values = [*ports]
        for number, (port, array) in enumerate(zip(plan.inputs, inputs, strict=True)):
            if port.by_value:
                values[number] = int(array.view(np.uint32))

        launches = [
            (
                plan.kernels[each.kernel].code.decode(),
                each.blocks(sizes, 1),
                each.values(weights, arena, values, sizes),
            )
            for each in _latest_first(schedule)
        ]
        with NamedTemporaryFile(prefix="tensorgraft-") as file:
            memory = np.memmap(file, mode="w+", shape=end)
            memory[:] = 0xFF  # NaN in every float type, so that reading what nothing wrote shows
            for start, data in [
                (weights, plan.weights),
                *zip(ports, (a.tobytes() for a in inputs), strict=False),
            ]:
                memory[start : start + len(data)] = np.frombuffer(data, np.uint8)
            with _turn:
                try:
                    _worker(os.getpid()).call("interpret", file=file.name, launches=launches)
                except BaseException:  # its reply may still be on the way, and is not the next caller's
                    _worker(os.getpid()).close()
                    _worker.cache_clear()
                    raise
            for start, array in zip(ports[len(inputs) :], outputs, strict=True):
                array.reshape(-1).view(np.uint8)[:] = memory[start : start + array.nbytes]
        return outputs
