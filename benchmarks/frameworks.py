"""Time ResNet-50 on a GPU by each route into tensorgraft, against the ONNX route.

    python benchmarks/frameworks.py --batch 1 128 --engines tensorflow.tge mxnet.tge
    python benchmarks/frameworks.py --overhead

The engine files are ResNet-50s built from other frameworks in the same precision. Exits with 1 if a route is
wrong, is not one segment, or is too slow. Needs PyTorch on a GPU, and timm.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import tensorgraft as tg
from tensorgraft.summary import table

import gpu_peers
import subjects

SLOWEST = 1.05  # as a multiple of the ONNX route's time
MOST_ADDED_US = 60  # by torch.compile, at batch 1
LARGEST_ERROR = 0.2


def alone_ms(call: Callable[[], object]) -> float:
    """The time from a call on an idle GPU to its result."""
    times = []
    for _ in range(200):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def routes(args: argparse.Namespace, subject: subjects.Subject, model: Any, x: torch.Tensor) -> Iterator[Any]:
    """For each: its name, what to call, its summary, and the batch sizes that it serves."""
    data = subject.noise(32, seed=1)["x"] if args.precision == "int8" else None
    options = {"precision": args.precision, "calibration": data, "check": False}
    # Tuned for the same batch sizes, the routes share their kernels and tactics through the cache.
    shapes = [(batch, *x.shape[1:]) for batch in (min(args.batch), min(args.batch), max(args.batch))]
    sources = {"onnx": subject.onnx} | ({} if args.overhead else {"tg.compile(module)": model})
    for name, source in sources.items():
        engine = tg.compile(source, x[:1], shapes=shapes, **options)
        yield name, engine, engine.summary(), args.batch
    compiled = torch.compile(model, backend=tg.pytorch.backend, options=options)
    compiled(x[:1].clone())
    yield "torch.compile", compiled, tg.pytorch.summaries()[-1], [1]
    for path in args.engines:
        engine = tg.load(path)
        yield path.name, engine, engine.summary(), args.batch


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--precision", choices=["int8", "fp16"], default="int8")
    parser.add_argument("--engines", type=Path, nargs="*", default=[])
    parser.add_argument("--overhead", action="store_true", help="only what torch.compile adds at batch 1")
    args = parser.parse_args()
    args.batch = [1] if args.overhead else sorted({1, *args.batch})

    rows, base, failed = [], {}, False
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        subject = subjects.Subject("resnet50", Path(folder), 224)
        model = subject.module().cuda()
        images = torch.randn(max(args.batch), 3, 224, 224, device="cuda")
        expected = model(images)
        for name, call, summary, batches in routes(args, subject, model, images):
            foreign = name in (path.name for path in args.engines)  # other weights, and maybe channels last
            for batch in batches:
                (shape,) = summary.shapes_at(batch).values()
                x = images[:batch].reshape(shape).clone()
                found, wanted = call(x), expected[:batch]
                error = 0.0 if foreign else float((found - wanted).norm() / wanted.norm())
                queued, alone = gpu_peers.median_ms(partial(call, x)), alone_ms(partial(call, x))
                first = base.setdefault(batch, (queued, alone))
                ratio, added = queued / first[0], 1000 * max(queued - first[0], alone - first[1])
                quick = added <= MOST_ADDED_US if name == "torch.compile" else ratio <= SLOWEST
                passed = (
                    quick and error <= LARGEST_ERROR and len(summary.segments) == 1 and not summary.fallbacks
                )
                failed |= not passed
                figures = f"{queued:.3f}", f"{alone:.3f}", f"{ratio:.3f}", f"{added:+.0f}"
                checks = "" if foreign else f"{error:.3f}", len(summary.segments), "yes" if passed else "NO"
                rows.append((name, batch, *figures, *checks))
                print(*rows[-1], file=sys.stderr)
    heading = "Route", "Batch", "Queued ms", "Alone ms", "Ratio", "Added us", "Error", "Segments", "Passed"
    print(table([heading, *rows]))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
