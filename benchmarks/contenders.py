"""A worker process of the GPU benchmark: it builds and checks some engines, then times each."""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensorgraft as tg
from tensorgraft import progress
from tensorgraft.runtime.device import resolve
from tensorgraft.runtime.memory import Memory

from results import OURS, Case, Row
from subjects import Batch, Subject, tensors
from turns import GpuLock
from workload_subjects import subject_for

_CALIBRATED = ("int8", "fp8")

Timer = Callable[[], float]  # gives the milliseconds for a call


@dataclass(frozen=True)
class Settings:
    folder: str
    device: str
    target: str | None
    pretrained: bool
    cold: bool
    layers: str | None  # the file that takes profiles


def options(subject: Subject, precision: str, inputs: Batch, settings: Settings) -> dict[str, Any]:
    """For `tg.compile`."""
    return {
        "precision": precision,
        "device": settings.device,
        "target": settings.target,
        "shapes": {name: array.shape for name, array in inputs.items()},
        "calibration": subject.calibration if precision in _CALIBRATED else None,
        "layer_precisions": subject.precisions(precision),
        "check": False,  # on noise, it would raise the precision of layers at random
    }


class Worker:
    def __init__(self, case: Case, settings: Settings, turns: GpuLock) -> None:
        self._case, self._settings, self._turns = case, settings, turns
        self._subject = subject_for(case, Path(settings.folder), settings.pretrained)
        self._inputs = self._subject.inputs(case.batch)

    def enter(self, row: Row) -> Timer:
        """Build the row's engine and check its answer."""
        build = self._ours if row.ours else self._xla if row.engine.startswith("xla") else self._pytorch
        outputs, timer = build(row)
        row.error = self._subject.error(outputs)
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()  # every worker stays on the GPU until all are built
        return timer

    def _timed(self, build: Callable[[], Any]) -> tuple[Any, float]:
        """The builder's result and its build time in seconds, less any wait for the GPU lock."""
        start = time.perf_counter() - self._turns.waited
        with progress.reporting(self._tuning_alone):
            built = build()
        return built, time.perf_counter() - self._turns.waited - start

    def _tuning_alone(self, items: Iterable[Any], description: str, total: int | None) -> Iterator[Any]:
        with self._turns.take() if description.startswith("Timing") else contextlib.nullcontext():
            yield from items

    def _ours(self, row: Row) -> tuple[list[Any], Timer]:
        import gpu_peers

        device, inputs = self._settings.device, tensors(self._inputs, self._settings.device)
        precision, _, route = row.engine.removeprefix(f"{OURS}-").partition("-")
        routes = {"cli": self._by_command_line, "module": self._by_module, "dynamo": self._by_dynamo}
        build = routes.get(route, self._by_api)(precision)
        before = _allocated(device)
        with tempfile.TemporaryDirectory() as cache:
            if self._settings.cold:
                os.environ["TENSORGRAFT_CACHE"] = cache
            (engine, summary), row.build_s = self._timed(build)
            if self._settings.cold and not route:
                row.cached_build_s = self._timed(build)[1]
        row.fallbacks, row.mac_fraction = len(summary.fallbacks), summary.mac_fraction
        found = engine(*inputs)
        outputs = [output.cpu().numpy() for output in (found if isinstance(found, tuple) else [found])]
        if not route:
            row.device_mib = (_allocated(device) - before + sum(each.nbytes for each in outputs)) / 2**20

        def timer() -> float:
            milliseconds = gpu_peers.median_ms(partial(engine, *inputs), device)
            if self._settings.layers and not route:
                with Path(self._settings.layers).open("a") as file:
                    file.write(f"== {row.case} {row.engine}\n{engine.profile(inputs, seconds=0.2)}\n\n")
            return milliseconds

        return outputs, timer

    def _by_api(self, precision: str) -> Callable[[], Any]:
        chosen = options(self._subject, precision, self._inputs, self._settings)
        compile_model = partial(tg.compile, self._subject.onnx, **chosen)
        return lambda: (engine := compile_model(), engine.summary())

    def _by_command_line(self, precision: str) -> Callable[[], Any]:
        """The command does not take the GPU lock, so run it after a build that has cached its tactics."""
        settings, file = self._settings, Path(self._settings.folder, f"{os.getpid()}.tge")
        chosen = options(self._subject, precision, self._inputs, settings)
        command = [sys.executable, "-m", "tensorgraft", "build", self._subject.onnx, "--no-check", "-o", file]
        command += [f"--shape={name}={'x'.join(map(str, x))}" for name, x in chosen.pop("shapes").items()]
        command += [f"--pin={node}={pinned}" for node, pinned in chosen.pop("layer_precisions").items()]
        command += [f"--{name}={value}" for name, value in chosen.items() if value]

        def build() -> Any:
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            engine = tg.load(file, settings.device, fallback=False)
            file.unlink()
            return engine, engine.summary()

        return build

    def _by_module(self, precision: str) -> Callable[[], Any]:
        """The engine of a compiled module, as it is loaded from its file."""
        subject, settings = self._subject, self._settings
        chosen = options(subject, precision, self._inputs, settings) | {"layer_precisions": None}
        chosen["shapes"] = tuple(chosen["shapes"].values())
        if precision in _CALIBRATED:
            chosen["calibration"] = [tensors(batch, settings.device) for batch in subject.calibration_data()]
        module, file = subject.module().to(settings.device), Path(settings.folder, f"{os.getpid()}.tge")

        def build() -> Any:
            tg.compile(module, tensors(self._inputs, settings.device), **chosen).save(file)
            engine = tg.load(file, settings.device, fallback=False)
            file.unlink()
            return engine, engine.summary()

        return build

    def _by_dynamo(self, precision: str) -> Callable[[], Any]:
        import torch

        torch.set_grad_enabled(False)
        subject, device = self._subject, self._settings.device
        chosen = {"precision": precision, "target": self._settings.target, "check": False}
        if precision in _CALIBRATED:
            chosen["calibration"] = subject.calibration_data()
        model = torch.compile(subject.module().to(device), backend=tg.pytorch.backend, options=chosen)

        def build() -> Any:
            model(*tensors(self._inputs, device))
            return model, tg.pytorch.summaries()[-1]

        return build

    def _pytorch(self, row: Row) -> tuple[list[Any], Timer]:
        import torch

        import gpu_peers

        torch.set_grad_enabled(False)
        device = self._settings.device
        if self._settings.cold:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=self._settings.folder)
        model, inputs = gpu_peers.half(self._subject.module(), tensors(self._inputs, device))
        gpu_peers.load_libraries(device)
        if "fp8" in row.engine:
            with self._turns.take():
                gpu_peers.use_fp8(model, inputs)
        if "compile" in row.engine:
            forward = partial(gpu_peers.compiled(model, self._turns.take), *inputs)
            row.build_s = self._timed(forward)[1]
        else:
            forward = partial(model, *inputs)
        with self._turns.take():
            output = forward().float().cpu().numpy()
            call = gpu_peers.captured(forward) if device == "cuda" else forward
        return [output], partial(gpu_peers.median_ms, call, device)

    def _xla(self, row: Row) -> tuple[list[Any], Timer]:
        import xla_peer

        build = partial(xla_peer.build, self._subject.onnx, self._inputs["x"])
        # XLA autotunes while it compiles. The lock is shared, or each such build would stall all others.
        with self._turns.take(shared=True):
            forward, row.build_s = self._timed(build)
        return [np.asarray(forward())], partial(xla_peer.median_ms, forward)


def _allocated(device: str) -> int:
    """The bytes of device memory that tensorgraft holds in this process."""
    gc.collect()
    blocks = (each for each in gc.get_objects() if type(each) is Memory)
    return sum(block.size for block in blocks if not resolve(device).platform.is_pinned(block.address))


@contextlib.contextmanager
def _failing(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        row.failure = " ".join(f"{type(error).__name__}: {error}".split())[:200]


@contextlib.contextmanager
def _until(deadline: float | None) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise TimeoutError("out of time")

    signal.signal(signal.SIGALRM, interrupt)
    if deadline:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.time(), 1e-3), 1)  # again, if it is caught
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def main(order: dict[str, Any]) -> None:
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever libraries print is no result
    os.nice(order["niceness"])
    # Inductor's helper processes each import PyTorch, which only pays where cores would stand idle.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1" if order["crowded"] else "4"
    settings = Settings(**order["settings"])
    turns = GpuLock(Path(settings.folder), order["cores"])
    rows, timers = [Row(Case(**case), engine) for case, engine in order["entry"]], []
    for row in rows:
        with _failing(row), _until(order["deadline"]):
            timers.append((row, Worker(row.case, settings, turns).enter(row)))
        print(f"{time.process_time():.0f} s of CPU by the end of {row.case} {row.engine}", flush=True)
    with turns.quiet():
        for row, timer in timers:
            with _failing(row):
                row.ms = timer()
    print(*(row.line() for row in rows), sep="\n", file=results)
    os._exit(0)  # the others are waiting, and PyTorch takes seconds to close


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
