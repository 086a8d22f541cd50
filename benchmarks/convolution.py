"""Times the fused convolution beside cuDNN's, on an NVIDIA GPU with PyTorch and nvidia-cudnn-frontend.

python benchmarks/convolution.py [--batch 64] [--dtype int8 float16] [--padding SAME VALID]

Both sides compute scale, bias and ReLU on the same NHWC and OHWI tensors, replayed as a CUDA graph. cuDNN is
given the best of its first plans. Plans are built in parallel, and then timed with the GPU to themselves.
"""

import argparse
import itertools
import math
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

import tensorgraft as tg
from tensorgraft.backends.cuda.build import build
from tensorgraft.backends.cuda.jobs.job import next_power_of_2
from tensorgraft.ops.problem import Options, check
from tensorgraft.ops.programs import programs
from tensorgraft.runtime.device import resolve

# Height and width, channels in and out, and the kernel: ResNet-50's layers, then Inception-v3's.
SHAPES = [
    (55, 64, 256, 1, 1), (55, 64, 64, 3, 3), (55, 256, 64, 1, 1),
    (28, 128, 512, 1, 1), (28, 128, 128, 3, 3), (28, 512, 128, 1, 1),
    (14, 256, 1024, 1, 1), (14, 256, 256, 3, 3), (14, 1024, 256, 1, 1),
    (7, 512, 2048, 1, 1), (7, 512, 512, 3, 3), (7, 2048, 512, 1, 1),
    (35, 192, 64, 1, 1), (35, 256, 64, 1, 1), (35, 288, 64, 1, 1),
    (35, 64, 96, 3, 3), (35, 96, 96, 3, 3), (35, 48, 64, 5, 5),
    (17, 768, 128, 1, 1), (17, 768, 160, 1, 1), (17, 768, 192, 1, 1),
    (17, 128, 128, 1, 7), (17, 160, 160, 1, 7), (17, 160, 192, 1, 7), (17, 192, 192, 1, 7),
    (17, 128, 128, 7, 1), (17, 160, 160, 7, 1), (17, 160, 192, 7, 1), (17, 192, 192, 7, 1),
    (8, 384, 384, 1, 3), (8, 384, 384, 3, 1), (8, 448, 384, 3, 3),
]  # fmt: skip
MOST_PLANS = 10
CALLS_IN_A_GRAPH = 10
REPLAYS = 9


class Case(NamedTuple):
    dtype: str
    padding: str
    batch: int
    size: int
    channels: int
    outputs: int
    height: int
    width: int

    def __str__(self) -> str:
        layer = f"{self.size}x{self.size} {self.channels}>{self.outputs} {self.height}x{self.width}"
        return f"{self.dtype:8}{self.padding:6}{layer:20}"

    @property
    def input(self) -> tuple[int, ...]:
        return self.batch, self.size, self.size, self.channels

    @property
    def filter(self) -> tuple[int, ...]:
        return self.outputs, self.height, self.width, self.channels

    @property
    def pads(self) -> list[int]:
        return [self.height // 2, self.width // 2] if self.padding == "SAME" else [0, 0]

    @property
    def output(self) -> tuple[int, ...]:
        down, across = (
            self.size + 2 * pad - k + 1 for pad, k in zip(self.pads, self.filter[1:3], strict=True)
        )
        return self.batch, down, across, self.outputs

    @property
    def bias_dtype(self) -> str:
        return "float32" if self.dtype == "int8" else self.dtype


class Timing(NamedTuple):
    ours: float  # microseconds
    cudnn: float
    plans: int  # cuDNN's that were right, and timed


class Contest:
    """One case's tensors, and cuDNN's graph over them."""

    def __init__(self, case: Case, handle: int) -> None:
        self._case, self._handle = case, handle
        dtype, spread = getattr(torch, case.dtype), math.sqrt(math.prod(case.filter[1:]))
        if case.dtype == "int8":
            self._x, self._weight = (
                torch.randint(-127, 128, shape, dtype=dtype, device="cuda")
                for shape in (case.input, case.filter)
            )
            self._bias, self._scale = torch.rand(case.outputs, device="cuda") * 30 - 10, 0.01 / spread
        else:
            self._x = torch.randn(case.input, dtype=dtype, device="cuda")
            self._weight = torch.randn(case.filter, dtype=dtype, device="cuda") / spread
            self._bias, self._scale = torch.randn(case.outputs, dtype=dtype, device="cuda"), 1.0
        self._x.relu_()  # as in a network; zeros draw less power
        self._output = torch.empty(case.output, dtype=dtype, device="cuda")
        self._pack: dict[Any, torch.Tensor] = {}
        self._graph = self._describe()
        self._plans: list[int] = []
        self._replays: list[torch.cuda.CUDAGraph] = []  # ours first

    def _describe(self) -> Any:
        import cudnn

        kind, integer = cudnn.data_type, self._case.dtype == "int8"
        stored = kind.INT8 if integer else kind.HALF
        graph = cudnn.pygraph(
            io_data_type=stored,
            intermediate_data_type=kind.FLOAT,
            compute_data_type=kind.FLOAT,
            handle=self._handle,
        )

        def tensor(value: torch.Tensor) -> Any:
            value = value.permute(0, 3, 1, 2)
            node = graph.tensor(dim=list(value.shape), stride=list(value.stride()), data_type=value.dtype)
            self._pack[node] = value
            return node

        summed = kind.INT32 if integer else kind.FLOAT
        geometry = {"padding": self._case.pads, "stride": [1, 1], "dilation": [1, 1]}
        y = graph.conv_fprop(tensor(self._x), tensor(self._weight), **geometry, compute_data_type=summed)
        if integer:
            scales = torch.full_like(self._bias, self._scale)
            y = graph.mul(y.set_data_type(summed), tensor(scales.view(1, 1, 1, -1)))
        y = graph.relu(graph.add(y, tensor(self._bias.view(1, 1, 1, -1))))
        self._pack[y.set_output(True).set_data_type(stored)] = self._output
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.check_support()
        return graph

    def build_plan(self, index: int, deadline: float) -> None:
        if index < self._graph.get_execution_plan_count() and (time.time() < deadline or not self._plans):
            try:
                self._graph.build_plan_at_index(index)
            except Exception:  # its heuristics also list plans that do not apply
                return
            self._plans.append(index)

    def _ours(self) -> Any:
        return tg.ops.fused_conv2d_bias_activation(
            self._x, self._weight, self._bias, None, self._case.padding, self._scale, filter_format="OHWI"
        )

    def _cudnn(self, index: int) -> None:
        import cudnn

        cudnn.set_stream(handle=self._handle, stream=torch.cuda.current_stream().cuda_stream)
        self._graph.execute_plan_at_index(self._pack, self._workspace, index, handle=self._handle)

    def check_and_capture(self) -> None:
        """Our last image is held against float64, and each of cuDNN's plans against all of ours."""
        result, integer = self._ours().float(), self._case.dtype == "int8"
        x, weight = (t.cpu().double().permute(0, 3, 1, 2) for t in (self._x[-1:], self._weight))
        sums = torch.conv2d(x, weight, padding=self._case.pads).permute(0, 2, 3, 1)
        wanted = (sums * self._scale + self._bias.cpu()).clamp(0, 127 if integer else None)
        tolerance = 0.501 if integer else 0.01
        torch.testing.assert_close(result[-1:].cpu().double(), wanted, rtol=0, atol=tolerance)
        self._replays = [capture(self._ours)]
        size = max(map(self._graph.get_workspace_size_plan_at_index, self._plans), default=0)
        self._workspace = torch.empty(size + 1, dtype=torch.uint8, device="cuda")
        for index in self._plans:
            with reporting(f"{self._case} cuDNN's plan {index}"):
                self._output.zero_()
                self._cudnn(index)
                difference = float((self._output - result).abs().max())
                assert difference <= 2 * tolerance, f"it differs from ours by {difference}"
                self._replays.append(capture(partial(self._cudnn, index)))

    def time(self) -> Timing:
        ours, *theirs = map(microseconds, self._replays)
        return Timing(ours, min(theirs, default=math.nan), len(theirs))


def capture(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(CALLS_IN_A_GRAPH):
                call()
    return graph


def microseconds(graph: torch.cuda.CUDAGraph) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:  # the replay before the first event warms up
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return (
        statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) * 1000 / CALLS_IN_A_GRAPH
    )


@contextmanager
def reporting(what: object) -> Iterator[None]:
    """One failure must not hide the other results."""
    try:
        yield
    except Exception as error:
        print(f"{what} FAILED: {type(error).__name__}: {str(error)[-600:]}", flush=True)


contests: dict[Case, Contest] = {}  # in a worker, its share


def build_cudnn(cases: Sequence[Case], deadline: float) -> None:
    import cudnn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.zeros(1, device="cuda")  # a handle needs a context
    handle = cudnn.create_handle()
    for case in cases:
        with reporting(case):
            contests[case] = Contest(case, handle)
    for index, contest in itertools.product(range(MOST_PLANS), contests.values()):
        contest.build_plan(index, deadline)


def check_and_capture() -> None:
    for case, contest in list(contests.items()):
        with reporting(case):
            del contests[case]
            contest.check_and_capture()
            contests[case] = contest
    torch.cuda.synchronize()


def time_case(case: Case) -> Timing | None:
    return contests[case].time() if case in contests else None


def build_ours(cases: Sequence[Case]) -> None:
    """Fill the disk cache as each case's first call would, but compiling for all of them at once."""
    work = []
    for case in cases:
        operands = (
            ("conv_input", case.input, case.dtype),
            ("filter", case.filter, case.dtype),
            ("bias", (case.outputs,), case.bias_dtype),
            ("conv_input_scale", (), None),
        )
        options = Options((1,) * 4, case.padding, (1,) * 4, 1, "Relu", 0.2, "NHWC", "OHWI", False)
        work += programs(check(operands, options)[0])
    device, batch = resolve("cuda"), next_power_of_2(cases[0].batch)
    build(work, target=device.target, gpu=device.gpu, points=[{"batch": batch}])


def measure(cases: Sequence[Case], seconds: float) -> Iterator[tuple[Case, Timing]]:
    start, count = time.time(), min(len(cases), len(os.sched_getaffinity(0)))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "tensorgraft.ops"])

    def finish(stage: str, futures: Sequence[Any]) -> None:
        for future in futures:
            with reporting(stage):
                future.result()
        print(f"{stage} ended at {time.time() - start:.0f} s", file=sys.stderr, flush=True)

    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(count)]
        built = [w.submit(build_cudnn, cases[i::count], start + seconds) for i, w in enumerate(workers)]
        checked = []
        with reporting("Building our plans"):
            build_ours(cases)
        finish("Building our plans", [])
        finish("Building cuDNN's plans", built)
        for worker in workers:
            with reporting("A worker"):
                checked.append(worker.submit(check_and_capture))
        finish("Checking", checked)
        for number, case in enumerate(cases):
            with reporting(case):
                if timing := workers[number % count].submit(time_case, case).result():
                    yield case, timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--dtype", nargs="+", choices=["int8", "float16"], default=["int8", "float16"])
    parser.add_argument("--padding", nargs="+", choices=["SAME", "VALID"], default=["SAME"])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="time only every Nth shape")
    parser.add_argument("--seconds", type=float, default=45, help="when to stop building further cuDNN plans")
    args = parser.parse_args()
    import cudnn

    print(f"{resolve('cuda').gpu.name}, cuDNN {cudnn.backend_version()}, batch {args.batch}", flush=True)
    kinds = itertools.product(args.dtype, args.padding, SHAPES[:: args.every])
    cases = [Case(dtype, padding, args.batch, *shape) for dtype, padding, shape in kinds]
    speedups: dict[str, list[float]] = {dtype: [] for dtype in args.dtype}
    for case, (ours, theirs, plans) in measure(cases, args.seconds):
        print(
            f"{case} ours {ours:6.1f} us  cuDNN {theirs:6.1f} us ({plans:2} plans)  {theirs / ours:.2f}x",
            flush=True,
        )
        if plans:
            speedups[case.dtype].append(theirs / ours)
    count = len(cases) // len(speedups)
    for dtype, ratios in speedups.items():
        mean = statistics.geometric_mean(ratios) if ratios else math.nan
        print(f"{dtype}: {mean:.2f}x cuDNN's speed, geometric mean of {len(ratios)} of {count}")
    sys.exit(sum(map(len, speedups.values())) < len(cases))


if __name__ == "__main__":
    main()
