"""Dispatching a fused convolution to the CPU, to PyTorch's stream, or to our own."""

from typing import Any

from tensorgraft.errors import InputError
from tensorgraft.ops import arrays, pytorch
from tensorgraft.ops.operands import on_host
from tensorgraft.ops.problem import Options
from tensorgraft.runtime import foreign
from tensorgraft.runtime.device import CPU, resolve


def run(operands: dict[str, Any], options: Options, device: str | None) -> Any:
    operands, x = _used(operands), operands["conv_input"]
    torch = foreign.torch_of(x)
    if torch and x.is_cuda:
        if device is not None:
            foreign.require_device(x, resolve(device), "conv_input")
        return pytorch.run(torch, operands, options)
    if device is None:
        index = foreign.gpu_index(x)
        place = CPU if index is None else resolve(f"cuda:{index}")
    else:
        place = resolve(device)
    if place is not CPU:
        return arrays.in_kernels(operands, options, place)
    for name, value in operands.items():
        foreign.require_device(value, CPU, name)
    return arrays.on_cpu(operands, options)


def _used(operands: dict[str, Any]) -> dict[str, Any]:
    """The operands, without the side input and its scale if that scale is a zero on the host."""
    scale = operands["side_input_scale"]
    if not isinstance(scale, float) and not foreign.on_device(scale):
        scale = on_host("side_input_scale", scale)
    if isinstance(scale, float) and scale == 0:
        del operands["side_input"], operands["side_input_scale"]
    elif operands["side_input"] is None:
        raise InputError("side_input_scale is given, but side_input is not. Pass both, or neither.")
    return operands
