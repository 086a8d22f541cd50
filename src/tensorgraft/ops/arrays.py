"""The fused convolution on NumPy and DLPack arrays. These calls block until the result is ready."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorgraft.ops import plans
from tensorgraft.ops.operands import on_host
from tensorgraft.ops.problem import Options, check, signature
from tensorgraft.ops.programs import OUTPUT
from tensorgraft.runtime import foreign
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.device import Device
from tensorgraft.runtime.executor import PORT_ALIGNMENT


def on_cpu(operands: Mapping[str, Any], options: Options) -> Any:
    from tensorgraft.ops import cpu  # a process that uses only the GPU never pays for ONNX Runtime

    views = {name: on_host(name, value) for name, value in operands.items()}
    problem, batch = check(signature(views), options)
    shape = problem.output_shape(batch)
    result = np.empty(shape, problem.dtype) if 0 in shape else cpu.run(problem, views)
    return foreign.like(operands["conv_input"], result)


def in_kernels(operands: Mapping[str, Any], options: Options, device: Device) -> Any:
    """Run the Triton kernels, on a GPU or in the interpreter, uploading any operands that are on the host."""
    transfers = plans.resources(device).transfers
    with transfers.copier.streams.borrow() as stream:
        views = {
            name: foreign.device_view(value, device, stream, name)
            if foreign.on_device(value)
            else on_host(name, value)
            for name, value in operands.items()
        }
        problem, batch = check(signature(views), options)
        output = transfers.empty(problem.output_shape(batch), problem.dtype)
        scratch = plans.Scratch(stream, transfers.memory)

        def address(view: Any) -> int:
            if isinstance(view, float):
                return plans.bits(view)
            if isinstance(view, DeviceArray) and not view.address % PORT_ALIGNMENT:
                return view.address
            copy = DeviceArray(scratch.arena(view.nbytes), view.shape, view.dtype, device)
            transfers.copier.copy(copy, view, stream)
            return copy.address

        if output.nbytes:
            addresses = {name: address(view) for name, view in views.items()} | {OUTPUT: output.address}
            plans.pipeline(device, problem, batch).run(addresses, batch, scratch)
    example = operands["conv_input"]
    return foreign.like(example, output if foreign.on_device(example) else transfers.from_device(output))
