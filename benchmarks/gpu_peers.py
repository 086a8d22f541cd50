"""The PyTorch baselines (FP16 or FP8, channels last, replayed as a CUDA graph), and CUDA event timing."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_ROUNDS = 15
_ROUND_MS = 30
_FEWEST_CALLS, _MOST_CALLS = 2, 20
_FP8 = torch.float8_e4m3fn
_FP8_LARGEST = torch.finfo(_FP8).max


def median_ms(call: Callable[[], object], device: str = "cuda") -> float:
    """The time for a call, with several queued on the current stream between two CUDA events."""

    def round_ms(calls: int) -> float:
        if device == "cpu":
            began = time.perf_counter()
            call()
            return 1000 * (time.perf_counter() - began)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        call()  # so that the GPU is not waiting for the host as the clock starts
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / calls

    calls = min(max(round(_ROUND_MS / round_ms(_FEWEST_CALLS)), _FEWEST_CALLS), _MOST_CALLS)
    return statistics.median(round_ms(calls) for _ in range(_ROUNDS))


def load_libraries(device: str) -> None:
    """Start cuDNN and cuBLAS, which takes seconds and need not hold the GPU lock."""
    x = torch.ones(8, 8, 8, 8, dtype=torch.half, device=device).to(memory_format=torch.channels_last)
    nn.functional.linear(nn.functional.conv2d(x, x).flatten(1), x[0, 0], x[0, 0, 0])


def half(model: nn.Module, inputs: Sequence[Tensor]) -> tuple[nn.Module, list[Tensor]]:
    def converted(x: Tensor) -> Tensor:
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim, torch.preserve_format)
        return x.to(torch.half, memory_format=layout) if x.is_floating_point() else x

    return model.to(inputs[0].device)._apply(converted), list(map(converted, inputs))


class Fp8Linear(nn.Module):
    """With one fixed scale for the input and one for the weight, which is PyTorch's fastest form."""

    def __init__(self, linear: nn.Linear, largest_input: Tensor) -> None:
        super().__init__()
        self.bias = linear.bias
        self.input_scale = largest_input.float() / _FP8_LARGEST
        self.inverse_scale = 1 / float(self.input_scale)
        self.weight_scale = linear.weight.abs().max().float() / _FP8_LARGEST
        self.narrow = (linear.weight.float() / self.weight_scale).to(_FP8)

    def forward(self, x: Tensor) -> Tensor:
        rows = (x.flatten(0, -2) * self.inverse_scale).clamp(-_FP8_LARGEST, _FP8_LARGEST).to(_FP8)
        scales = self.input_scale, self.weight_scale
        y = torch._scaled_mm(
            rows, self.narrow.t(), *scales, self.bias, out_dtype=x.dtype, use_fast_accum=True
        )
        return y.unflatten(0, x.shape[:-1])


def use_fp8(model: nn.Module, samples: Sequence[Tensor]) -> None:
    """Replace each linear layer whose sizes allow it, with the range that its input has on these samples."""
    largest: dict[str, Tensor] = {}

    def record(name: str, _: nn.Module, arguments: tuple[Tensor]) -> None:
        largest[name] = arguments[0].abs().max()

    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and not layer.in_features % 16 and not layer.out_features % 16:
            layer.register_forward_pre_hook(partial(record, name))
    model(*samples)
    for name, value in largest.items():
        model.set_submodule(name, Fp8Linear(model.get_submodule(name), value))


def compiled(model: nn.Module, turn: Callable[[], AbstractContextManager[None]]) -> Callable[..., Tensor]:
    """`torch.compile` with frozen weights. It runs under the GPU lock, since its first run autotunes."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx

    config.freezing = True
    torch.backends.cudnn.benchmark = False  # until `captured`

    def backend(graph: torch.fx.GraphModule, example: list[Tensor]) -> Callable[..., Any]:
        run = compile_fx(graph, example)

        def in_turn(*arguments: Any) -> Any:
            with turn():
                return run(*arguments)

        return in_turn

    return torch.compile(model, backend=backend, dynamic=False)


def captured(forward: Callable[[], object]) -> Callable[[], None]:
    """Capture a function in a CUDA graph, and return a call that replays it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def capture() -> None:
        with torch.no_grad(), torch.cuda.stream(stream):
            for _ in range(3):
                forward()
            with torch.cuda.graph(graph, stream=stream):
                forward()

    torch.cuda.synchronize()
    torch.backends.cudnn.benchmark = True
    # cuDNN remembers its kernels by thread: a new one chooses them again, by timing them.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(capture).result()
    return lambda _keeps_its_tensors=forward: graph.replay()
