"""A problem as programs for the GPU backend, which pass arrays to each other by their ports' names."""

import math
from collections.abc import Mapping

import numpy as np

from tensorgraft.backends.aliases import ALIGNMENT
from tensorgraft.backends.cuda.jobs.weights import packing_order
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import Load
from tensorgraft.ir.layer import Conv, Copy, Layer, Resample
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import Origin, Tensor
from tensorgraft.ops.epilogue import epilogue
from tensorgraft.ops.problem import Problem
from tensorgraft.runtime.inputs import Shape
from tensorgraft.shapes.dim import BATCH, Dims, Scope

WEIGHTS = "weights"  # the filter as the kernel reads it; if no program writes it, it is the filter itself
OUTPUT = "output"


def programs(problem: Problem) -> list[Program]:
    """In running order. A filter has no batch, so its packing is a program apart."""
    main = _convolution(problem)
    return [each for each in (_packing(problem, main), main, _unpacking(problem)) if each]


def tensor(name: str, shape: Dims, problem: Problem) -> Tensor:
    return Tensor(shape, np.dtype(problem.dtype), Origin(name, len(shape) - 1))


def _program(problem: Problem, shapes: Mapping[str, Dims], *layers: Layer) -> Program:
    """Its inputs are the tensors that no layer writes, and its output is the last layer's."""
    tensors = {name: tensor(name, shape, problem) for name, shape in shapes.items()}
    inputs = tuple(name for name in shapes if all(layer.output != name for layer in layers))
    return Program(tensors, layers, inputs, (layers[-1].output,), problem.tf32)


def _with_batch(shapes: Mapping[str, Shape]) -> dict[str, Dims]:
    batch = Scope().symbol(BATCH)
    return {name: (shape[0] * batch, *shape[1:]) for name, shape in shapes.items()}


def _convolution(problem: Problem) -> Program:
    data, shapes, copies = problem.data_layout, {}, []

    def plain(port: str, shape: Shape, *, pad: bool = False) -> str:
        shapes[port] = data.shape(shape)
        if data.is_plain and not pad:
            return port
        copies.append(Copy(nodes=(), input=port, output=f"plain {port}", order=data.order))
        shapes[f"plain {port}"] = shape
        return f"plain {port}"

    # Each pixel is read many times, so one pass that aligns the rows pays for itself.
    row_bytes = problem.input[-1] * np.dtype(problem.dtype).itemsize
    source = plain("conv_input", problem.input, pad=row_bytes % ALIGNMENT != 0)
    side = Load(plain("side_input", problem.output)) if problem.side else None
    values = {name: np.zeros(shape, dtype) for name, shape, dtype in problem.parameters}
    conv = Conv(
        nodes=(),
        input=source,
        output=OUTPUT if data.is_plain else "plain output",
        weight=np.zeros(problem.filter, problem.dtype),
        bias=np.zeros(problem.filter[0], np.float32),
        window=problem.window,
        groups=problem.groups,
        supplied=WEIGHTS,
        epilogue=epilogue(problem.activation, problem.slope, values, side),
    )
    return _program(problem, _with_batch(shapes | {conv.output: problem.output}), *copies, conv)


def _packing(problem: Problem, main: Program) -> Program | None:
    layout, conv, size = problem.filter_layout, main.layers[-1], math.prod(problem.filter)
    assert isinstance(conv, Conv)
    given = np.arange(size, dtype=np.int32)
    plain = given.reshape(layout.shape(problem.filter)).transpose(layout.order).reshape(problem.filter)
    order = packing_order(Storage(main), conv, plain)
    if np.array_equal(order, given):
        return None
    layer: Layer
    if np.array_equal(order, plain.ravel()):
        shapes = {"filter": layout.shape(problem.filter), WEIGHTS: problem.filter}
        layer = Copy(nodes=(), input="filter", output=WEIGHTS, order=layout.order)
    else:
        shapes = {"filter": (1, size), WEIGHTS: (1, len(order))}
        layer = Resample(nodes=(), input="filter", output=WEIGHTS, axes=(None, Taps(order[:, None])))
    return _program(problem, shapes, layer)


def _unpacking(problem: Problem) -> Program | None:
    data = problem.data_layout
    if data.is_plain:
        return None
    shapes = {"plain output": data.split(problem.output), OUTPUT: data.shape(problem.output)}
    copy = Copy(nodes=(), input="plain output", output=OUTPUT, order=data.inverse)
    return _program(problem, _with_batch(shapes), copy)
