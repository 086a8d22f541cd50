"""Jobs that are bound by memory bandwidth: pointwise layers, data movement, reductions and normalisation."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tensorgraft.backends.cuda.arguments import Axis, NormOperand, Output, Packed, Reduction, Tactic
from tensorgraft.backends.cuda.codegen import epilogue
from tensorgraft.backends.cuda.codegen.function import per_channel
from tensorgraft.backends.cuda.codegen.indexed import output as indexed_output
from tensorgraft.backends.cuda.jobs import cost, geometry
from tensorgraft.backends.cuda.jobs.job import Grid, Job, next_power_of_2
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.backends.scales import stored_zero
from tensorgraft.ir import terms
from tensorgraft.ir.expression import Constant, walk
from tensorgraft.ir.layer import Copy, Indexed, Layer, Window
from tensorgraft.shapes.dim import Dim, Values, ceil_divide, evaluate, is_free, product, shape_at

_FEW_LOADS = 5  # for each element; with more, a large tile would not fit in registers


class PointwiseArguments(NamedTuple):
    out: Output


class SpaceToDepthArguments(NamedTuple):
    down: Axis
    across: Axis
    padding: Packed  # what each channel stores outside the image
    out: Output


class ReductionArguments(NamedTuple):
    x: Reduction
    kind: str
    out: Output


class NormalisationArguments(NamedTuple):
    x: NormOperand
    out: Output
    again: Output | None  # a second output, computed from the first
    twice: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class MemoryBound(Job):
    """A job whose blocks tile the output."""

    arguments: PointwiseArguments | SpaceToDepthArguments | ReductionArguments | NormalisationArguments
    choices: tuple[Tactic, ...]
    width: Dim
    work: Dim = 1  # values read for each one written
    takes_packed: ClassVar[bool] = True

    @property
    def is_elementwise(self) -> bool:
        """Whether its epilogue is all that it does, and could be applied to any tile."""
        return (
            self.kernel == "elements.pointwise"
            and not self.storage.inlining.access(self.layers[0]).whole_rows
        )

    def tactics(self, target: Target) -> list[Tactic]:
        return list(self.choices)

    def grid(self, tactic: Tactic) -> Grid:
        return Grid(self.rows, tactic.rows, ceil_divide(self.width, tactic.columns))

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        elements, work = tactic.rows * tactic.columns, evaluate(self.work, at)
        block = cost.memory_bound(tactic, results=elements, loads=elements * work, taps=work)
        return self.microseconds(block, tactic, at, target)


def pointwise(storage: Storage, layer: Layer) -> MemoryBound:
    name, tensors = layer.output, storage.program.tensors
    tensor, axes = tensors[name], _axes_as_channels(storage, layer)
    out, repeats = epilogue.output(storage, layer, axes=axes), product(tensor.shape[-axes:-1])
    width = storage.width(name) * repeats
    order = f" by {layer.order}" if isinstance(layer, Copy) else ""

    def workload(at: Values) -> str:
        sources = ", ".join(f"{tensors[x].dtype} {shape_at(tensors[x].shape[1:], at)}" for x in layer.reads)
        return f"{kind} {sources} > {tensor.dtype} {shape_at(tensor.shape[1:], at)}{order}"

    arguments: PointwiseArguments | SpaceToDepthArguments
    if cells := storage.space_to_depth.get(name):
        reader = cells.reader.window
        window = Window(reader.stride[-2:], reader.stride[-2:], before=reader.before[-2:])
        down, across = geometry.axes(storage, window, reader.over(tensor)[-3:-1], (cells.height, cells.width))
        padding = per_channel(stored_zero(tensor).astype(np.float32))
        kernel, kind = "elements.space_to_depth", "space to depth"
        arguments = SpaceToDepthArguments(down, across, padding, out)
        choices = [Tactic(rows, 16) for rows in (128, 256)]
        if cells.channels > 32:
            choices.append(Tactic(32, 64))
    else:
        kernel, kind = "elements.pointwise", type(layer).__name__.lower()
        arguments = PointwiseArguments(out)
        # As wide as a row, or as a divisor of it. A transposition reads along the rows, and needs many.
        access = storage.inlining.access(layer)
        if not isinstance(width, int):
            widths = {32}
        elif access.whole_rows:
            widths = {next_power_of_2(width)}
        elif access.fast != len(tensor.shape) - 1:
            widths = {min(next_power_of_2(width), 32)}
        else:
            widths = {
                min(next_power_of_2(width), 128),
                min(max(width & -width, 32), next_power_of_2(width), 128),
            }
        counts: tuple[int, ...] = (1024, 2048, 4096) if access.loads <= _FEW_LOADS else (1024, 2048)
        if access.whole_rows:  # one tactic, and so one order of the sums
            counts = (max(2048, *widths),)
        choices = [Tactic(count // n, n) for n in sorted(widths) for count in counts]
    return MemoryBound(
        kernel=kernel,
        arguments=arguments,
        workload=workload,
        choices=tuple(choices),
        width=width,
        storage=storage,
        layers=(layer,),
        rows=storage.row_count(name) // repeats,
    )


def indexed(storage: Storage, layer: Indexed) -> MemoryBound:
    """It has one tactic, which spares a build the timing of many small kernels."""
    tensor, width = storage.program.tensors[layer.output], storage.width(layer.output)
    steps = terms.loop_steps(layer.body)
    columns = min(next_power_of_2(width), 64) if isinstance(width, int) else 32
    return MemoryBound(
        kernel="elements.indexed",
        arguments=PointwiseArguments(indexed_output(storage, layer)),
        workload=lambda at: (
            f"indexed > {tensor.dtype} {shape_at(tensor.shape[1:], at)} in {evaluate(steps, at)} steps"
        ),
        choices=(Tactic((1024 if steps == 1 else 128) // columns, columns),),
        width=width,
        work=steps,
        storage=storage,
        layers=(layer,),
        rows=tensor.rows,
    )


def _axes_as_channels(storage: Storage, layer: Layer) -> int:
    """How many of the output's last axes a tile's columns span. A transposition to NCHW needs several."""
    tensors = storage.program.tensors
    # A vector for several axes is repeated, which takes fixed sizes.
    vectors = any(isinstance(node, Constant) and node.value.ndim == 1 for node in walk(layer.epilogue))
    free = is_free(*tensors[layer.output].shape[-1:], *tensors[layer.output].shape[1:])
    if isinstance(layer, Copy) and layer.output in storage.ports and not (free and vectors):
        shape = tensors[layer.input].shape
        if tensors[layer.output].shape == tuple(shape[axis] for axis in layer.order):
            return max(len(shape) - 1 - layer.order.index(len(shape) - 1), 1)
    return 1
