"""Measures the runtime against its targets, on an NVIDIA GPU with PyTorch as the peer.

python benchmarks/runtime.py resnet50.onnx [--parts copies,stream] [--engines FOLDER]
"""

import argparse
import functools
import itertools
import mmap
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import tensorgraft as tg
from tensorgraft.runtime.cuda.driver import check, cu
from tensorgraft.runtime.cuda.graph import Graph

MIB = 1 << 20
IMAGE = (224, 224, 3)
PIXELS = {
    "uint8_images": True,
    "preprocessing": tg.Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
}
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]

Rows = Iterator[tuple[bool, str]]  # whether a target was met, and what was measured


def images(count: int) -> np.ndarray:
    return np.random.default_rng(count).integers(0, 256, (count, *IMAGE), np.uint8)


@dataclass(frozen=True)
class Engines:
    """INT8 engines of one model, kept in a folder. Speed does not depend on the scales, so noise will do."""

    model: Path
    folder: Path
    sizes: tuple[int, ...]

    @functools.cached_property
    def calibration(self) -> tg.Calibration:
        return tg.calibrate(self.model, images(32), **PIXELS)

    def load(self, batches: tuple[int, int, int] = (1, 16, 128)) -> tg.Engine:
        """An engine tuned for these batch sizes, for which compiling or falling back is an error."""
        path = self.folder / f"{self.model.stem}-{'-'.join(map(str, batches))}.tge"
        if not path.exists():
            shapes = tuple((size, *IMAGE) for size in batches)
            options = {"precision": "int8", "device": "cuda", "check": False, "shapes": shapes, **PIXELS}
            with tg.compile(self.model, calibration=self.calibration, **options) as engine:
                engine.save(path)
        return tg.load(path, "cuda", build_at_runtime=False, fallback=False)


def seconds(work: Callable[[], object], repeats: int, *, until_done: bool = True) -> float:
    """The median time of some work on an idle GPU, until the GPU has done it or until the call returns."""
    times = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = work()  # kept, as a caller would, so that freeing it is not timed
        if until_done:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times)


def device_seconds(engine: tg.Engine, batch: int) -> float:
    x = torch.from_numpy(images(batch)).cuda()
    return seconds(lambda: [engine(x) for _ in range(20)], 5) / 20


def passes(command: list[str]) -> tuple[bool, str]:
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    lines = (result.stdout + result.stderr).strip().splitlines()
    return result.returncode == 0, "\n     ".join(lines[-30 if result.returncode else -1 :])


def round_trips(engines: Engines) -> Rows:
    yield passes([*PYTEST, "tests/transfer"])


def sanitizer(engines: Engines) -> Rows:
    # Left out: allocations that fail on purpose, and tests that mostly time a framework or a compiler.
    chosen = ["-m", "gpu", "-k", "not (out_of_memory or 5000 or frameworks or test_file)"]
    tests = [*PYTEST, *chosen, "tests/runtime", "tests/transfer", "tests/engine", "tests/backends/cuda"]
    # Its backtraces keep Python's frames alive, and with them memory that the tests expect to be freed.
    yield passes(["compute-sanitizer", "--error-exitcode", "1", "--show-backtrace", "no", *tests])


def copies(engines: Engines) -> Rows:
    size = 64 * MIB

    def compare(what: str, ours: Callable[[], object], peer: Callable[[], object], target: float) -> Any:
        mine, theirs = size / seconds(ours, 21) / 1e9, size / seconds(peer, 21) / 1e9
        text = f"{what}: {mine:.1f} and {theirs:.1f} GB/s, {mine / theirs:.2f}x (target {target}x)"
        return mine >= target * theirs, text

    def raw(destination: int, source: int) -> None:
        check(cu.cuMemcpyAsync(destination, source, size, 0))

    with tg.transfer.TransferManager("cuda") as manager:
        pageable, pinned = (
            np.random.default_rng(0).integers(0, 256, size, np.uint8),
            manager.pinned([size], "u1"),
        )
        buffer, tensor = manager.to_device(pageable), torch.from_numpy(pageable).cuda()
        assert np.array_equal(manager.from_device(buffer), pageable)
        host, device = pinned.ctypes.data, buffer.address
        up, down = manager.to_device, manager.from_device
        yield compare("pinned up, cuMemcpyAsync", lambda: up(pinned, buffer), lambda: raw(device, host), 0.95)
        yield compare(
            "pinned down, cuMemcpyAsync", lambda: down(buffer, pinned), lambda: raw(host, device), 0.95
        )
        yield compare(
            "pageable up, torch", lambda: up(pageable), lambda: torch.from_numpy(pageable).to("cuda"), 2
        )
        yield compare("pageable down, torch", lambda: down(buffer), lambda: tensor.to("cpu"), 2)


def overhead(engines: Engines) -> Rows:
    with engines.load() as engine:
        inputs = itertools.cycle([torch.from_numpy(images(1)).cuda() for _ in range(2)])
        latest = [None]

        def call() -> None:
            latest[0] = engine(next(inputs))  # so that both addresses change on every call

        whole = seconds(call, 2000, until_done=False)
        with mock.patch.object(Graph, "launch", autospec=True, side_effect=Graph.launch) as spy:
            call()
        graph, stream = spy.call_args.args
        launch = seconds(lambda: graph.launch(stream), 2000, until_done=False)
    added = (whole - launch) * 1e6
    yield added <= 15, f"a call adds {added:.1f} us to a graph launch of {launch * 1e6:.1f} us (target 15)"


def stream(engines: Engines) -> Rows:
    with engines.load() as engine:
        batches, count = [np.roll(images(128), shift, 0) for shift in range(8)], 400
        assert all(np.array_equal(y, engine(x)) for x, y in zip(batches, engine.stream(batches), strict=True))
        endless = itertools.cycle(batches)
        streamed = seconds(lambda: sum(1 for _ in engine.stream(itertools.islice(endless, count))), 3) / count
        share = device_seconds(engine, 128) / streamed
    yield share >= 0.9, f"{128 / streamed:,.0f} images/s, {share:.1%} of the on-device rate (target 90%)"


def batches(engines: Engines) -> Rows:
    with engines.load() as engine:
        x = torch.from_numpy(images(128)).cuda()
        sizes = np.random.default_rng(0).permutation(128) + 1
        first = [seconds(functools.partial(engine, x[:size]), 1) * 1e3 for size in sizes]
        yield (
            True,
            f"no build; first calls: median {statistics.median(first):.1f} ms, most {max(first):.1f} ms",
        )
        for size in engines.sizes:
            with engines.load((size,) * 3) as exact:
                ours, best = device_seconds(engine, size), device_seconds(exact, size)
            text = (
                f"batch {size}: {ours * 1e3:.3f} ms, {ours / best:.2f}x an engine built for it (target 1.25x)"
            )
            yield ours <= 1.25 * best, text


def threads(engines: Engines) -> Rows:
    def memory() -> np.ndarray:
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return np.array([resident, -torch.cuda.mem_get_info()[0]]) / MIB

    with engines.load() as engine, ThreadPoolExecutor(8) as pool:
        cases = [(x, engine(x)) for x in map(images, (1, 2, 3, 5, 8, 13))]

        def mistakes(seed: int) -> int:
            chosen = (cases[index] for index in np.random.default_rng(seed).integers(len(cases), size=1250))
            return sum(not np.array_equal(engine(x), y) for x, y in chosen)

        wrong = sum(pool.map(mistakes, range(8)))  # which also gives each thread its arena and graphs
        before = memory()
        wrong += sum(pool.map(mistakes, range(8, 16)))
        host, device = memory() - before
    yield wrong == 0, f"{wrong} of 20,000 answers from 8 threads differ from one thread's"
    yield (
        max(host, device) <= 4,
        f"the last 10,000 added {host:.1f} MiB of host, {device:.1f} MiB of GPU memory",
    )


PARTS = {part.__name__: part for part in (copies, overhead, stream, threads, batches, round_trips, sanitizer)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="ResNet-50 as ONNX, with a free batch")
    parser.add_argument("--parts", default=",".join(PARTS), help="default: %(default)s")
    parser.add_argument(
        "--sizes", default="1,3,7,12,24,45,80,128", help="batch sizes to build exact engines for"
    )
    parser.add_argument("--engines", type=Path, help="a folder that keeps the engines between runs")
    arguments = parser.parse_args()
    names = arguments.parts.split(",")
    if unknown := set(names) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()!r}")

    print(torch.cuda.get_device_name(), flush=True)
    all_met = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.engines or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        engines = Engines(arguments.model, folder, tuple(map(int, arguments.sizes.split(","))))
        for name in names:
            try:
                for met, text in PARTS[name](engines):
                    print(f"{'ok  ' if met else 'MISS'} {name}: {text}", flush=True)
                    all_met &= bool(met)
            except Exception:
                print(f"FAIL {name}: {traceback.format_exc()}", flush=True)
                all_met = False
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
