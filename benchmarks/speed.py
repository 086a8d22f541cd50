"""Time tensorgraft beside its peers in one run, after checking every output against the float model.

    python benchmarks/speed.py resnet50 mobilenetv2_100 --batch 1 128 --precision int8 fp16

Exits with 1 if an output is wrong. Needs PyTorch on a GPU, and timm for models given by name.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensorgraft as tg
from tensorgraft.runtime.device import resolve
from tensorgraft.summary import table

import cpu_peers
import subjects
from subjects import Batch, Subject

CPU_PEERS = {
    "ort-fp32": cpu_peers.ort_fp32,
    "ort-int8-qdq": cpu_peers.ort_int8_qdq,
    "ort-int8-qoperator": cpu_peers.ort_int8_qoperator,
    "openvino-int8": cpu_peers.openvino_int8,
}
GPU_PEERS = ("torch-compile-fp16", "torch-eager-fp16")
# The relative error beyond which an output is taken for a fault rather than for rounding.
LIMITS = {"int8": 0.2, "bf16": 0.1, "fp16": 0.03, "fp32": 0.001}
DISTINCT_SAMPLES = 7  # repeated to fill a batch; no tile size is a multiple of it
CPU_ROUNDS = 15
CPU_ROUND_SECONDS = 0.1


@dataclass(frozen=True)
class Case:
    subject: Subject
    batch: int
    calibration: list[Batch]
    inputs: Batch
    expected: list[Any]

    def error(self, outputs: Sequence[Any]) -> float:
        """The largest relative error of any output."""
        pairs = [(np.float64(a), np.float64(e)) for a, e in zip(outputs, self.expected, strict=True)]
        return float(np.max([np.linalg.norm(a - e) / (np.linalg.norm(e) or 1) for a, e in pairs]))


@dataclass
class Row:
    model: str
    batch: int
    engine: str
    build_s: float
    cached_build_s: float | None = None
    fallbacks: int | None = None
    mac_fraction: dict[str, float] = field(default_factory=dict)
    error: float = np.nan
    ms: float = np.nan

    @property
    def wrong(self) -> bool:
        return not self.error <= next(limit for name, limit in LIMITS.items() if name in self.engine)


def cases(subject: Subject, args: argparse.Namespace) -> Iterator[Case]:
    calibration = [subject.noise(8, args.size, seed) for seed in range(1, 7)]
    samples = subject.noise(DISTINCT_SAMPLES, args.size, seed=0)
    answers = subject.session().run(None, samples)
    for batch in args.batch:
        rows = np.arange(batch) % DISTINCT_SAMPLES
        inputs = {name: array[rows] for name, array in samples.items()}
        yield Case(subject, batch, calibration, inputs, [answer[rows] for answer in answers])


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def build(case: Case, precision: str, args: argparse.Namespace) -> tuple[tg.Engine, Row]:
    compile_model = partial(
        tg.compile,
        case.subject.onnx,
        shapes={name: array.shape for name, array in case.inputs.items()},
        calibration=case.calibration if precision == "int8" else None,
        precision=precision,
        device=args.device,
        target=args.target,
        check=False,  # on noise, it would raise the precision of layers at random
    )
    if args.cold:
        os.environ["TENSORGRAFT_CACHE"] = tempfile.mkdtemp(dir=args.folder)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=args.folder)
    engine, seconds = timed(compile_model)
    row = Row(case.subject.name, case.batch, f"tensorgraft-{precision}", seconds)
    row.fallbacks, row.mac_fraction = len(engine.summary().fallbacks), engine.summary().mac_fraction
    if args.cold:
        row.cached_build_s = timed(lambda: compile_model().close())[1]
    return engine, row


def on_gpu(all_cases: Sequence[Case], args: argparse.Namespace) -> Iterator[Row]:
    import torch

    import gpu_peers

    # These builds time their own tactics, so they come before any peer's process starts.
    for case in all_cases:
        inputs = [torch.from_numpy(array).cuda() for array in case.inputs.values()]
        for precision in args.precision:
            engine, row = build(case, precision, args)
            with engine:
                row.error = case.error([output.cpu().numpy() for output in engine.run(inputs).values()])
                row.ms = gpu_peers.median_ms(partial(engine, *inputs))
            yield row

    peers = [
        (case, name, gpu_peers.Peer(case.subject.module, case.inputs["x"], compiled="compile" in name))
        for case in all_cases
        for name in args.peers
        if case.subject.module
    ]
    built = [peer.built.result() for _, _, peer in peers]
    for (case, name, peer), (seconds, output) in zip(peers, built, strict=True):
        yield Row(
            case.subject.name, case.batch, name, seconds, error=case.error([output]), ms=peer.median_ms()
        )


def on_cpu(all_cases: Sequence[Case], args: argparse.Namespace) -> Iterator[Row]:
    for case in all_cases:
        contenders = []
        for precision in args.precision:
            engine, row = build(case, precision, args)
            row.error = case.error(list(engine.run(case.inputs).values()))
            contenders.append((row, partial(engine.run, case.inputs), []))
        for name in args.peers:
            run, seconds = timed(CPU_PEERS[name], case.subject, case.calibration)
            row = Row(case.subject.name, case.batch, name, seconds, error=case.error(run(case.inputs)))
            contenders.append((row, partial(run, case.inputs), []))
        # Taking turns spreads whatever else the machine is doing over all of them.
        for _ in range(CPU_ROUNDS):
            for _, call, times in contenders:
                call()
                deadline = time.perf_counter() + CPU_ROUND_SECONDS
                while time.perf_counter() < deadline:
                    times.append(timed(call)[1])
        for row, _, times in contenders:
            row.ms = 1000 * statistics.median(times)
            yield row


def cells(row: Row) -> tuple[object, ...]:
    cached = "" if row.cached_build_s is None else f" cold, {row.cached_build_s:.1f} cached"
    return (
        row.model,
        row.batch,
        row.engine,
        f"{row.ms:.4g}",
        f"{1000 * row.batch / row.ms:,.0f}",
        f"{row.error:.2g}{' WRONG' if row.wrong else ''}",
        f"{row.build_s:.1f}{cached}",
        "" if row.fallbacks is None else row.fallbacks,
        ", ".join(f"{share:.1%} {name}" for name, share in row.mac_fraction.items()),
    )


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=["resnet50"], help="timm names, or ONNX files with a free batch")
    add("--batch", nargs="+", type=int, default=[1], help="batch sizes")
    add("--precision", nargs="+", choices=LIMITS, default=["int8"], help="tensorgraft's precisions")
    add("--peers", nargs="*", choices=[*GPU_PEERS, *CPU_PEERS], help="all by default; no name for none")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--target", help="such as sm_90: take tactics from the shipped table instead of timing them")
    add("--size", type=int, default=224, help="the side of an image, and any other free dimension")
    add("--pretrained", action="store_true", help="download timm's weights in place of random ones")
    add("--cold", action="store_true", help="build from an empty cache, and then again from the full one")
    add("--json", action="store_true")
    args = parser.parse_args()

    args.device = resolve(args.device).kind
    installed = [name for name in CPU_PEERS if "openvino" not in name or cpu_peers.has_openvino()]
    available = GPU_PEERS if args.device == "cuda" else installed
    if args.peers is None:
        args.peers = available
    elif missing := set(args.peers) - set(available):
        parser.error(
            f"{', '.join(missing)} cannot run here; on {args.device} there are {', '.join(available)}"
        )
    return args


def main() -> None:
    args, rows = arguments(), []
    with tempfile.TemporaryDirectory() as args.folder:
        load = partial(subjects.load, folder=Path(args.folder), size=args.size, pretrained=args.pretrained)
        all_cases = [case for name in args.models for case in cases(load(name), args)]
        for row in (on_gpu if args.device == "cuda" else on_cpu)(all_cases, args):
            print(*cells(row), sep="  ", file=sys.stderr, flush=True)  # progress, on a run of minutes
            rows.append(row)
    rows.sort(key=lambda row: (row.model, row.batch))
    if args.json:
        print(json.dumps({"device": args.device, "rows": [asdict(r) | {"wrong": r.wrong} for r in rows]}))
    else:
        header = "Model", "Batch", "Engine", "ms", "Samples/s", "Error", "Build s", "Fallbacks", "MACs"
        print(table([header, *map(cells, rows)]))
    sys.exit(any(row.wrong for row in rows if row.engine.startswith("tensorgraft")))


if __name__ == "__main__":
    try:
        main()
    except tg.TensorgraftError as error:
        sys.exit(str(error))
