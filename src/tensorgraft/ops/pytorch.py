"""The fused convolution on PyTorch's CUDA tensors: asynchronous, on its current stream and allocator."""

import functools
from collections.abc import Mapping
from typing import Any

from tensorgraft.errors import DeviceError, OutOfMemoryError
from tensorgraft.ops import plans
from tensorgraft.ops.operands import on_host
from tensorgraft.ops.problem import Options, Signature, check, signature
from tensorgraft.ops.programs import OUTPUT
from tensorgraft.runtime import foreign
from tensorgraft.runtime.device import resolve
from tensorgraft.runtime.engine.libraries import stream_getter
from tensorgraft.runtime.executor import PORT_ALIGNMENT
from tensorgraft.runtime.inputs import Shape
from tensorgraft.runtime.memory import Pool


class _TorchScratch(plans.Scratch):
    """Scratch memory from PyTorch's caching allocator, which is stream-ordered and safe under capture."""

    def __init__(self, stream: int, pool: Pool, torch: Any, example: Any) -> None:
        super().__init__(stream, pool)
        self._torch, self._example = torch, example

    def arena(self, size: int) -> int:
        self.held.append(tensor := self._example.new_empty((size,), dtype=self._torch.uint8))
        return int(tensor.data_ptr())


def run(torch: Any, operands: Mapping[str, Any], options: Options) -> Any:
    x = operands["conv_input"]
    index, addresses, views = x.get_device(), {}, {}
    try:
        for name, value in operands.items():
            if not (isinstance(value, float) and name.endswith("_scale")) and not (
                isinstance(value, torch.Tensor)
                and value.get_device() == index
                and value.is_contiguous()
                and not value.data_ptr() % PORT_ALIGNMENT
            ):
                value = _on_same_gpu(torch, x, name, value)
            views[name] = value
            addresses[name] = plans.bits(value) if isinstance(value, float) else value.data_ptr()
        pipeline, shape, pool = _prepared(torch, index, signature(views), options)
        output = x.new_empty(shape)
        if pipeline:
            addresses[OUTPUT] = output.data_ptr()
            pipeline.run(addresses, shape[0], _TorchScratch(stream_getter(torch)(index), pool, torch, x))
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError("The GPU is out of memory. Free some, or use a smaller batch.") from error
    return output


def _on_same_gpu(torch: Any, x: Any, name: str, value: Any) -> Any:
    """An operand as a number, or as a contiguous, aligned tensor on the input's GPU."""
    if foreign.on_device(value):
        foreign.require_device(value, resolve(x.device), name)
        tensor = value.detach() if foreign.torch_of(value) else torch.from_dlpack(value)
        return tensor.clone(memory_format=torch.contiguous_format)
    value = on_host(name, value)
    return value if isinstance(value, float) else foreign.like(x, value).to(x.device)


@functools.lru_cache(plans.KEPT)
def _prepared(
    torch: Any, index: int, operands: Signature, options: Options
) -> tuple[plans.Pipeline | None, Shape, Pool]:
    problem, batch = check(operands, options)
    device, shape = resolve(f"cuda:{index}"), problem.output_shape(batch)
    if torch.cuda.is_current_stream_capturing():
        raise DeviceError(
            "The first call with these shapes and options cannot be captured in a CUDA graph, since it may "
            "compile and time kernels. Make the same call once before the capture."
        )
    pipeline = None if 0 in shape else plans.pipeline(device, problem, batch)
    return pipeline, shape, plans.resources(device).transfers.memory
