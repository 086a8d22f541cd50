"""Running benchmark workers in parallel processes, since compiling takes far longer than timing."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from contenders import Settings
from results import Row
from suites import Entry

_CORES_EACH = 4


def run(entries: Sequence[Entry], settings: Settings, workers: int, deadline: float | None) -> Iterator[Row]:
    """A row for every engine. Entries are built in parallel waves until the deadline, and then timed."""
    for first in range(0, len(entries), workers):
        yield from _wave(entries[first : first + workers], settings, deadline)


def _wave(entries: Sequence[Entry], settings: Settings, deadline: float | None) -> Iterator[Row]:
    """Build and time one wave of entries. Earlier ones get CPU priority."""
    # XLA keeps the others off the GPU while it compiles, which matters least before they need it.
    entries = sorted(entries, key=lambda entry: not entry[0][1].startswith("xla"))
    cores = sorted(os.sched_getaffinity(0))
    building = cores[1:] if len(entries) > 1 and len(cores) > _CORES_EACH else cores
    share = min(max(_CORES_EACH, len(building) // len(entries)), len(building))
    processes: list[subprocess.Popen[str]] = []

    def work(number: int, entry: Entry) -> list[Row]:
        order = {
            "entry": [(asdict(case), engine) for case, engine in entry],
            "crowded": len(entries) > len(cores),
            "settings": asdict(settings),
            "cores": [building[(number * share + step) % len(building)] for step in range(share)],
            "niceness": 4 * number // len(entries),
            "deadline": deadline,
        }
        with tempfile.TemporaryFile("w+") as log:
            with _start(order, share, log) as process:
                processes.append(process)
                rows = list(map(Row.from_line, process.stdout))
            log.seek(0)
            text = log.read()
        with Path(settings.folder, "log.txt").open("a") as file:
            file.write(f"== {entry}\n{text}\n")
        failure = f"status {process.returncode}: {' '.join(text.split())[-200:]}"
        return rows or [Row(case, engine, failure=failure) for case, engine in entry]

    with ThreadPoolExecutor(len(entries)) as threads:
        try:
            for done in as_completed([threads.submit(work, *each) for each in enumerate(entries)]):
                yield from done.result()
        finally:
            for process in processes:
                if process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)


def _start(order: dict[str, object], threads: int, log: object) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [sys.executable, Path(__file__).with_name("contenders.py"), json.dumps(order)],
        stdout=subprocess.PIPE,
        stderr=log,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": str(threads), "OMP_WAIT_POLICY": "passive"},
        process_group=0,
    )
