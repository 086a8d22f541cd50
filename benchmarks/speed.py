"""Time tensorgraft beside its peers in one run, after checking every output against the float model.

    python benchmarks/speed.py resnet50 mobilenetv2_100 --batch 1 128 --precision int8 fp16
    python benchmarks/speed.py --suite table --results table.jsonl --minutes 5
    python benchmarks/speed.py --suite wide --only 'swin*' '*:64:*' --skip '*-cli'

On a GPU, engines are built side by side and timed one at a time; --workers 1 gives true build times.
Exits with 1 if tensorgraft fails or is wrong. Needs PyTorch on a GPU, and timm for models given by name.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from functools import partial
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

import tensorgraft as tg
from tensorgraft.runtime.device import resolve

import cpu_peers
import parallel
import results
from contenders import Settings, options
from results import OURS, Case, Row
from subjects import usual_size
from suites import SUITES, Entry
from workload_subjects import WORKLOADS, subject_for

CPU_PEERS = {
    "ort-fp32": cpu_peers.ort_fp32,
    "ort-int8-qdq": cpu_peers.ort_int8_qdq,
    "ort-int8-qoperator": cpu_peers.ort_int8_qoperator,
    "openvino-int8": cpu_peers.openvino_int8,
}
GPU_PEERS = ("torch-compile-fp16", "torch-compile-fp8", "torch-eager-fp16", "xla-fp16")
ROUTES = ("api", "cli", "module", "dynamo")
LIBRARIES = {"torch", "triton", "jax", "timm", "transformers", "onnxruntime", "openvino", "nvidia-cudnn-cu13"}
CPU_ROUNDS = 15
CPU_ROUND_SECONDS = 0.1


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def on_cpu(entries: Sequence[Entry], settings: Settings) -> Iterator[Row]:
    wanted = list(chain.from_iterable(entries))
    for case in dict.fromkeys(case for case, _ in wanted):
        subject = subject_for(case, Path(settings.folder), settings.pretrained)
        inputs, contenders = subject.inputs(case.batch), []
        for name in (name for other, name in wanted if other == case):
            row = Row(case, name)
            if row.ours:
                chosen = options(subject, name.removeprefix(f"{OURS}-"), inputs, settings)
                run, row.build_s = timed(partial(tg.compile, subject.onnx, **chosen))
                row.fallbacks, row.mac_fraction = len(run.summary().fallbacks), run.summary().mac_fraction
                call, outputs = partial(run.run, inputs), run.run(inputs).values()
            else:
                run, row.build_s = timed(CPU_PEERS[name], subject, subject.calibration_data())
                call, outputs = partial(run, inputs), run(inputs)
            row.error = subject.error(list(outputs))
            contenders.append((row, call, []))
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


def compile_only(entries: Sequence[Entry], settings: Settings) -> None:
    for case, name in chain.from_iterable(entries):
        if (precision := name.removeprefix(f"{OURS}-")) in results.LIMITS:
            subject = subject_for(case, Path(settings.folder), settings.pretrained)
            chosen = options(subject, precision, subject.inputs(case.batch), settings)
            print(case, name, f"{timed(partial(tg.compile, subject.onnx, **chosen))[1]:.0f} s", flush=True)


def selected(args: argparse.Namespace) -> Iterator[Entry]:
    def wanted(case: Case, engine: str) -> bool:
        name = f"{case.model}:{case.size}:{case.batch}:{engine}"
        only, skip = (any(fnmatch(name, each) for each in patterns) for patterns in (args.only, args.skip))
        return only and not skip

    ours = [
        tuple(f"{OURS}-{p}-{route}".removesuffix("-api") for route in args.routes) for p in args.precision
    ]
    named = (
        tuple((Case(model, args.size or size, batch), engine) for engine in engines)
        for model in args.models
        for size, usual_batch in [WORKLOADS.get(model, (usual_size(model), 1))]
        for batch in args.batch or [usual_batch]
        for engines in (*ours, *zip(args.peers))
    )
    for entry in SUITES[args.suite]() if args.suite else named:
        if kept := tuple(pair for pair in entry if wanted(*pair)):
            yield kept


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("models", nargs="*", default=["resnet50"], help="timm names, ours, or ONNX files with a free batch")
    add("--batch", nargs="+", type=int, help="batch sizes (1, or a workload's own)")
    add("--size", type=int, help="the side of an image (224), tokens (128), or any other free dimension")
    add("--precision", nargs="+", choices=results.LIMITS, default=["int8"], help="tensorgraft's precisions")
    add("--routes", nargs="+", choices=ROUTES, default=["api"], help="into it, on a GPU")
    add("--peers", nargs="*", choices=[*GPU_PEERS, *CPU_PEERS], help="no name for none")
    add("--suite", choices=SUITES, help="in place of all the above, the cases and engines in suites.py")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="of MODEL:SIZE:BATCH:ENGINE")
    add("--skip", nargs="+", default=[], metavar="PATTERN")
    add("--list", action="store_true", help="show what would be timed")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--rehearse", action="store_true", help="run the GPU's contenders on the CPU, to test these scripts")
    add("--target", help="such as sm_90: take tactics from the shipped table instead of timing them")
    add("--compile-only", action="store_true", help="fill the kernel cache for --target; needs no GPU")
    add("--pretrained", action="store_true", help="download weights in place of random ones")
    add("--cold", action="store_true", help="build from an empty cache, and then again from the full one")
    add("--workers", type=int, default=len(os.sched_getaffinity(0)) * 5 // 2, help="builds at once")
    add("--minutes", type=float, help="stop building after so long, and time what is built")
    add("--results", type=Path, help="a file that takes each row at once, as a line of JSON")
    add("--layers", metavar="FILE", help="a file that takes the time of each of tensorgraft's kernels")
    add("--folder", type=Path, help="keeps the models for another run, and log.txt")
    args = parser.parse_args()

    args.place = resolve("cpu" if args.rehearse else args.device)
    args.in_parallel = bool(args.place.gpu) or args.rehearse
    installed = [name for name in CPU_PEERS if "openvino" not in name or cpu_peers.has_openvino()]
    available = GPU_PEERS if args.in_parallel else installed
    if args.peers is None:
        args.peers = available[:1] if args.in_parallel else available
    elif missing := set(args.peers) - set(available):
        parser.error(f"{', '.join(missing)} cannot run here; there are {', '.join(available)}")
    if args.compile_only and not args.target:
        parser.error("--compile-only needs --target")
    if not (args.in_parallel or args.list or args.compile_only) and (args.suite or args.routes != ["api"]):
        parser.error("--suite and --routes need a GPU, or --rehearse")
    if missing := [name for name in args.models if name.endswith(".onnx") and not Path(name).is_file()]:
        parser.error(f"there is no file '{missing[0]}'")
    return args


def main() -> None:
    args, rows, start = arguments(), [], time.monotonic()
    entries = list(selected(args))
    if args.list:
        print("\n".join(f"{c.model}:{c.size}:{c.batch}:{name}" for entry in entries for c, name in entry))
        return
    versions = sorted(f"{x.name} {x.version}" for x in metadata.distributions() if x.name in LIBRARIES)
    print(args.place.gpu.name if args.place.gpu else "CPU", *versions, sep=", ", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        settings = Settings(
            str(folder), args.place.kind, args.target, args.pretrained, args.cold, args.layers
        )
        if args.compile_only:
            compile_only(entries, settings)
            return
        deadline = args.minutes and time.time() + 60 * args.minutes
        run = partial(parallel.run, workers=args.workers, deadline=deadline)
        for row in (run if args.in_parallel else on_cpu)(entries, settings):
            rows.append(row)
            print(f"{time.monotonic() - start:3.0f} s", *row.cells(), file=sys.stderr, flush=True)
            if args.results:
                with args.results.open("a") as file:
                    print(row.line(), file=file)
    print(results.report(rows))
    sys.exit(any(row.ours and (row.wrong or row.failure) for row in rows))


if __name__ == "__main__":
    try:
        main()
    except tg.TensorgraftError as error:
        sys.exit(str(error))
