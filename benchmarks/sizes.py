"""Time one build for a range of sizes: the first call at a new size, and later calls beside fixed builds.

    python benchmarks/sizes.py bert.onnx --sizes 8 32 128 256 512 --usual 128 --batch 8
    python benchmarks/sizes.py yolo11s.onnx --sizes 160 320 640 960 1280 --usual 640 --precision int8

Every free dimension of the inputs but the batch takes the same size. Exits with 1 if a target is missed.
Needs PyTorch.
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorgraft as tg
from tensorgraft.summary import table

import gpu_peers
from subjects import Subject, tensors

MOST_NEW_MS = 10  # that a new size may add to a call on a GPU; on the CPU, it may add one call's time
SLOWEST = 1.2  # as a multiple of a fixed build's time
HEADER = "Size", "New size adds, ms", "Any size, ms", "Fixed, ms", "Ratio", "Difference"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", required=True)
    parser.add_argument("--usual", type=int, required=True, help="the size to calibrate and warm up at")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--precision", choices=["fp32", "fp16", "int8", "fp8"], default="fp16")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--target", help="take tactics from the shipped table, and time none")
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache for --target")
    return parser.parse_args()


def waited_ms(engine: tg.Engine, inputs: tuple[Any, ...], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    engine(*inputs)
    wait()
    return 1000 * (time.perf_counter() - start)


def main() -> int:
    args = arguments()
    low, high = min(args.sizes), max(args.sizes)
    samples = {
        size: Subject(str(args.model), Path(), size).noise(args.batch, seed=size)
        for size in {*args.sizes, args.usual}
    }
    usual = Subject(str(args.model), Path(), args.usual)
    quantized = args.precision in ("int8", "fp8")
    data = tg.calibrate(args.model, [usual.noise(8, 0)], check=False) if quantized else None

    def build(*sizes: int) -> tg.Engine:
        shapes = {name: [samples[size][name].shape for size in sizes] for name in samples[low]}
        options = {"precision": args.precision, "calibration": data, "target": args.target, "check": False}
        device = "auto" if args.compile_only else args.device
        return tg.compile(args.model, shapes=shapes, device=device, build_at_runtime=False, **options)

    engine = build(low, args.usual, high)
    fixed = {size: build(size, size, size) for size in args.sizes}
    if args.compile_only:
        return 0

    rows, failed = [], False
    engine(*tensors(samples[args.usual], args.device))
    for size, other in fixed.items():
        inputs = tensors(samples[size], args.device)
        wanted = next(iter(other.run(inputs).values()))
        first, *later = (waited_ms(engine, inputs, args.device) for _ in range(4))
        added = first - min(later)
        found = next(iter(engine.run(inputs).values()))
        ours, theirs = (gpu_peers.median_ms(partial(each, *inputs), args.device) for each in (engine, other))
        error = float((found - wanted).norm() / wanted.norm())
        rows.append(
            (size, f"{added:.2f}", f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}", f"{error:.4f}")
        )
        missed = added > MOST_NEW_MS or ours > SLOWEST * theirs if args.device == "cuda" else added > ours
        failed |= missed or not error < 0.05
    print(table([HEADER, *rows]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
