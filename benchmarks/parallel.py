"""Running contenders side by side, in processes of their own: compiling takes far longer than timing."""

import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from contenders import Settings
from results import Row
from suites import Entry

_CORES_EACH = 4
_OUT_OF_TIME = "out of time"


def run(entries: Sequence[Entry], settings: Settings, workers: int, seconds: float) -> Iterator[Row]:
    """A row for every engine, each as soon as it is known. Earlier entries have first call on the cores."""
    # XLA keeps the others off the GPU while it compiles, which matters least before they need it.
    entries = sorted(entries, key=lambda entry: not entry[0][1].startswith("xla"))
    cores, workers = sorted(os.sched_getaffinity(0)), min(workers, len(entries))
    building = cores[1:] if workers > 1 and len(cores) > _CORES_EACH else cores
    share = min(max(_CORES_EACH, len(building) // max(workers, 1)), len(building))
    rows: queue.SimpleQueue[Row] = queue.SimpleQueue()
    processes: list[subprocess.Popen[str]] = []
    deadline = time.monotonic() + seconds

    def work(number: int) -> None:
        entry = entries[number]
        order = {
            "entry": [(asdict(case), engine) for case, engine in entry],
            "crowded": len(entries) > 2 * len(cores),
            "settings": asdict(settings),
            "cores": [building[(number * share + step) % len(building)] for step in range(share)],
            "niceness": min(4 * number // workers, 19),
        }
        left, failure = list(entry), _OUT_OF_TIME
        try:
            if time.monotonic() < deadline:
                with tempfile.TemporaryFile("w+") as log:
                    with _start(order, share, log) as process:
                        processes.append(process)
                        for row in map(Row.from_line, process.stdout):
                            left.remove((row.case, row.engine))
                            rows.put(row)
                    log.seek(0)
                    text = log.read()
                if time.monotonic() < deadline:
                    failure = f"status {process.returncode}: {' '.join(text.split())[-200:]}"
                with Path(settings.folder, "log.txt").open("a") as file:
                    file.write(f"== {entry}\n{text}\n")
        finally:
            for case, engine in left:
                rows.put(Row(case, engine, failure=failure))

    def stop() -> None:
        for process in processes:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    with ThreadPoolExecutor(max(workers, 1)) as threads:
        try:
            for number in range(len(entries)):
                threads.submit(work, number)
            awaited = sum(map(len, entries))
            while awaited:
                with suppress(queue.Empty):
                    yield rows.get(timeout=1)
                    awaited -= 1
                if time.monotonic() > deadline:
                    stop()
        except BaseException:
            deadline = 0
            stop()
            raise


def _start(order: dict[str, object], threads: int, log: object) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, Path(__file__).with_name("contenders.py"), json.dumps(order)],
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"},
        process_group=0,
    )
