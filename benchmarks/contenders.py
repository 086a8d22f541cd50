"""One process of a run on the GPU: it builds some engines for one case, then checks and times each."""

import contextlib
import gc
import json
import os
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
from tensorgraft.runtime.memory import Memory

from results import OURS, Case, Row
from subjects import Batch, Subject, tensors
from turns import Turns

_CALIBRATED = ("int8", "fp8")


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


class Contest:
    def __init__(self, case: Case, settings: Settings, turns: Turns) -> None:
        self._case, self._settings, self._turns = case, settings, turns
        self._subject = Subject(case.model, Path(settings.folder), case.size, settings.pretrained)
        self._inputs = self._subject.inputs(case.batch)

    def enter(self, engine: str) -> Row:
        row = Row(self._case, engine)
        run = self._ours if row.ours else self._xla if engine.startswith("xla") else self._pytorch
        try:
            row.error = self._subject.error(run(row))
        except Exception as error:
            traceback.print_exc()
            row.ms, row.failure = None, " ".join(f"{type(error).__name__}: {error}".split())[:200]
        return row

    def _timed(self, build: Callable[[], Any]) -> tuple[Any, float]:
        """What it built, and the seconds that took, less any wait for the GPU."""
        start = time.perf_counter() - self._turns.waited
        with progress.reporting(self._tuning_alone):
            built = build()
        return built, time.perf_counter() - self._turns.waited - start

    def _tuning_alone(self, items: Iterable[Any], description: str, total: int | None) -> Iterator[Any]:
        with self._turns.take() if description.startswith("Timing") else contextlib.nullcontext():
            yield from items

    def _ours(self, row: Row) -> list[Any]:
        import gpu_peers

        device, inputs = self._settings.device, tensors(self._inputs, self._settings.device)
        precision, _, route = row.engine.removeprefix(f"{OURS}-").partition("-")
        build = {"": self._by_api, "cli": self._by_command_line, "dynamo": self._by_dynamo}[route](precision)
        with tempfile.TemporaryDirectory() as cache:
            if self._settings.cold:
                os.environ["TENSORGRAFT_CACHE"] = cache
            (engine, summary), row.build_s = self._timed(build)
            if self._settings.cold and not route:
                row.cached_build_s = self._timed(build)[1]
        row.fallbacks, row.mac_fraction = len(summary.fallbacks), summary.mac_fraction
        with self._turns.quiet():
            found = engine(*inputs)
            row.ms = gpu_peers.median_ms(partial(engine, *inputs), device)
        outputs = [output.cpu().numpy() for output in (found if isinstance(found, tuple) else [found])]
        if not route:
            row.device_mib = (_allocated(engine) + sum(output.nbytes for output in outputs)) / 2**20
            self._profile(engine, row, inputs)
        return outputs

    def _by_api(self, precision: str) -> Callable[[], Any]:
        chosen = options(self._subject, precision, self._inputs, self._settings)
        compile_model = partial(tg.compile, self._subject.onnx, **chosen)
        return lambda: (engine := compile_model(), engine.summary())

    def _by_command_line(self, precision: str) -> Callable[[], Any]:
        """The command cannot take turns on the GPU, so it should follow a build that leaves its tactics."""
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

    def _profile(self, engine: tg.Engine, row: Row, inputs: Any) -> None:
        if self._settings.layers:
            with self._turns.quiet(), Path(self._settings.layers).open("a") as file:
                file.write(f"== {row.case} {row.engine}\n{engine.profile(inputs, seconds=0.2)}\n\n")

    def _pytorch(self, row: Row) -> list[Any]:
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
        with self._turns.quiet():
            output = forward().float().cpu().numpy()
            row.ms = (
                gpu_peers.replay_ms(forward) if device == "cuda" else gpu_peers.median_ms(forward, device)
            )
        return [output]

    def _xla(self, row: Row) -> list[Any]:
        import xla_peer

        build = partial(xla_peer.build, self._subject.onnx, self._inputs["x"])
        # It times kernels in the midst of compiling. Alone, each would hold everyone else up for that long.
        with self._turns.take(shared=True):
            forward, row.build_s = self._timed(build)
        with self._turns.quiet():
            output = np.asarray(forward())
            row.ms = xla_peer.median_ms(forward)
        return [output]


def _allocated(engine: tg.Engine) -> int:
    """The bytes of device memory that tensorgraft holds in this process."""
    gc.collect()
    blocks = (each for each in gc.get_objects() if type(each) is Memory)
    return sum(block.size for block in blocks if not engine.device.platform.is_pinned(block.address))


def main(order: dict[str, Any]) -> None:
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever libraries print is no result
    os.nice(order["niceness"])
    # Inductor's helper processes each import PyTorch, which only pays where cores would stand idle.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1" if order["crowded"] else "4"
    settings = Settings(**order["settings"])
    turns = Turns(Path(settings.folder), order["cores"])
    for case, engine in order["entry"]:
        turns.start_building()
        print(Contest(Case(**case), settings, turns).enter(engine).line(), file=results)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
