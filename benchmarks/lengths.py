"""Time one build for every length on a GPU: a call at a new length, memory, and speed beside fixed builds.

    python benchmarks/lengths.py bert.onnx --precision fp16 --fixed 32 128

Every input must be integers of shape (batch, length). Exits with 1 if a target is missed. Needs PyTorch.
"""

import argparse
import random
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import onnx
import torch

import tensorgraft as tg
from tensorgraft.summary import table

import gpu_peers

MOST_NEW_MS = 10  # for the first call at a length
SLOWEST = 1.25  # as a multiple of a fixed build's time


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--precision", choices=["fp16", "int8", "fp8"], default="fp16")
    parser.add_argument("--longest", type=int, default=512)
    parser.add_argument("--fixed", type=int, nargs="*", default=[128], help="lengths to build apart")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--target", help="take tactics from the shipped table, and time none")
    args = parser.parse_args()

    count = len(onnx.load(args.model).graph.input)

    def tokens(batch: int, length: int) -> tuple[torch.Tensor, ...]:
        return (torch.ones(batch, length, dtype=torch.int64, device="cuda"),) * count

    data = None if args.precision == "fp16" else tg.calibrate(args.model, [tokens(8, 32)])

    def build(shortest: int, usual: int, longest: int) -> tg.Engine:
        corners = (min(args.batch), shortest), (min(args.batch), usual), (max(args.batch), longest)
        options = {"precision": args.precision, "calibration": data, "target": args.target, "check": False}
        return tg.compile(args.model, shapes=[corners] * count, build_at_runtime=False, **options)

    engine = build(1, min(128, args.longest), args.longest)
    print(*engine.summary().notes)
    engine(*tokens(1, args.longest))
    calls = [
        tokens(1, length) for length in random.Random(0).sample(range(1, args.longest), args.longest - 1)
    ]
    free, medians = torch.cuda.mem_get_info()[0], []
    for visit in ("first", "second"):
        times = []
        for inputs in calls:
            start = time.perf_counter()
            engine(*inputs)
            times.append(1000 * (time.perf_counter() - start))
            torch.cuda.synchronize()
        medians.append(statistics.median(times))
        grown = (free - torch.cuda.mem_get_info()[0]) >> 20
        print(f"Host time of {visit} calls: {medians[-1]:.3f} ms, at most {max(times):.1f}; +{grown} MiB")

    rows, failed = [], medians[0] > MOST_NEW_MS
    for length in args.fixed:
        with build(length, length, length) as fixed:
            for batch in args.batch:
                inputs = tokens(batch, length)
                found, wanted = (next(iter(each.run(inputs).values())) for each in (engine, fixed))
                ours, theirs = (gpu_peers.median_ms(partial(each, *inputs)) for each in (engine, fixed))
                error = float((found - wanted).norm() / wanted.norm())
                rows.append(
                    (length, batch, f"{ours:.3f}", f"{theirs:.3f}", f"{ours / theirs:.2f}", f"{error:.4f}")
                )
                failed |= ours > SLOWEST * theirs or not error < 0.05
    print(table([("Length", "Batch", "Any length, ms", "Fixed, ms", "Ratio", "Difference"), *rows]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
