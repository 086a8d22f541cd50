"""Timing each node of a host model, with ONNX Runtime's own profiler."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx

from tensorgraft.profile import KernelTime
from tensorgraft.runtime import host
from tensorgraft.runtime.variant import HostModel

_FEWEST_RUNS, _MOST_RUNS = 3, 30
# The trace is not always valid JSON: version 1.30 does not escape the names in it.
_EVENT = re.compile(r'"dur" ?: ?(\d+),.*?"name" ?: ?"((?s:.*?))","args" ?:(.*)')
_OP = re.compile(r'"op_name" ?: ?"(.*?)"')
_ENDING = "_kernel_time"


def profile(
    model: HostModel, feeds: Mapping[str, Any], seconds: float
) -> tuple[list[KernelTime], float, list[Any]]:
    """Each node's time, the microseconds of a whole run without the profiler, and the outputs."""
    with TemporaryDirectory(prefix="tensorgraft-") as folder:
        session = host.session(model, trace=Path(folder, "graph.onnx"))
        run = partial(host.run, session, feeds, model.outputs)
        if isinstance(session, host.ChainedSession):
            results, whole = run(), statistics.median(_microseconds(run, seconds))
            return [KernelTime("nodes with custom operators", "", whole)], whole, results
        try:
            results = run()
            runs = 1 + len(_microseconds(run, seconds / 2))
        finally:
            trace = Path(session.native.end_profiling())
        events = _EVENT.findall(trace.read_text("utf-8", "replace"))
        graph = onnx.load(Path(folder, "graph.onnx"), load_external_data=False).graph

    # A node that comes out of an `If` with a constant condition has lost its name, but its output has not.
    names = {node.name: node.output[0] for node in graph.node if node.name.startswith("_if_")}
    times: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for taken, event, arguments in events:
        if event.endswith(_ENDING) and (op := _OP.search(arguments)):
            name = event.removesuffix(_ENDING)
            times[names.get(name, name), op[1]].append(int(taken))
    # A node in a loop runs many times in a call.
    kernels = [KernelTime(*node, statistics.median(each) * len(each) / runs) for node, each in times.items()]
    return kernels, statistics.median(_microseconds(run, seconds / 2)), results


def _microseconds(run: Callable[[], object], seconds: float) -> list[float]:
    times: list[float] = []
    while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < 1e6 * seconds):
        start = time.perf_counter()
        run()
        times.append(1e6 * (time.perf_counter() - start))
    return times
