"""Squeeze-and-excitation in one kernel: its two small GEMMs, and the scaling after them.

Every block recomputes the first GEMM. That saves two launches, which pays at small batches.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorgraft.backends.cuda.arguments import Filter, Image, Number, Output, Tactic, value_of
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.fusibility import feeds, independent, private
from tensorgraft.backends.cuda.jobs.job import Grid, Job, next_power_of_2
from tensorgraft.backends.cuda.jobs.memory_bound import MemoryBound
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import Pointwise
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16
from tensorgraft.shapes.dim import (
    Values,
    ceil_divide,
    upper,
)

_WIDEST_HIDDEN = 128


class GateArguments(NamedTuple):
    x: Image
    first: Filter
    hidden: Output
    second: Filter
    gate: Output
    product: Tactic  # the tile of the first GEMM
    out: Output
    pixels: int | Number  # in one image


@dataclass(frozen=True, eq=False, kw_only=True)
class SqueezeExcitation(Job):
    arguments: GateArguments

    def tactics(self, target: Target) -> list[Tactic]:
        product, pixels = self.arguments.product, value_of(self.arguments.pixels)
        tiles = [(64, 32), (256, 32)] if upper(pixels) > 64 else [(64, 32)]
        return [Tactic(rows, columns, stages=product.stages) for rows, columns in tiles]

    def grid(self, tactic: Tactic) -> Grid:
        out, pixels = self.arguments.out, value_of(self.arguments.pixels)
        return Grid(self.images, 1, ceil_divide(pixels, tactic.rows) * -(-out.channels // tactic.columns))

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        block = cost.gated(tactic, self.arguments.product, self.arguments.first.pitch)
        return self.microseconds(block, tactic, at, target)


def gated(jobs: Sequence[Job], target: Target) -> Iterator[SqueezeExcitation]:
    match jobs:
        case [Convolution() as first, Convolution() as second, MemoryBound(layers=[Pointwise()]) as last, *_]:
            if not (_small_gemms(first, second) and _scales(second, last)):
                return
        case _:
            return
    x, first_filter = first.arguments.x, first.arguments.weights
    columns = max(next_power_of_2(first_filter.channels), 16)
    depth = max(next_power_of_2(first_filter.pitch), 16) if first_filter.pitch <= 256 else 128
    fitting = (target.shared_bytes - (16 << 10)) // ((16 + columns) * depth * first.itemsize)
    product = Tactic(16, columns, depth, stages=min(-(-first_filter.pitch // depth), fitting, 6))
    pixels = first.storage.size(first.storage.program.tensors[last.layers[0].output].rows // first.images)
    # The kernel takes the hidden tensor's type from a pointer that it never writes through.
    hidden = first.arguments.out._replace(pointer=x.pointer)
    yield SqueezeExcitation(
        kernel="gates.gated",
        storage=first.storage,
        layers=first.layers + second.layers + last.layers,
        arguments=GateArguments(
            x=x,
            first=first_filter,
            hidden=hidden,
            second=second.arguments.weights,
            gate=second.arguments.out,
            product=product,
            out=last.arguments.out,
            pixels=pixels,
        ),
        rows=first.rows,
        workload=lambda at: ", then ".join(job.workload(at) for job in (first, second, last)),
    )


def _small_gemms(first: Convolution, second: Convolution) -> bool:
    for job in first, second:
        dtype = job.arguments.x.pointer.dtype
        if not job.is_gemm or job.arguments.out.side:
            return False
        if dtype != first.arguments.out.pointer.dtype or dtype not in (FLOAT16, BFLOAT16):
            return False
    linked = feeds(first, second) and private(first, second) and independent([first, second])
    return linked and first.width <= _WIDEST_HIDDEN


def _scales(second: Convolution, last: MemoryBound) -> bool:
    """Whether the pointwise layer alone loads the gate, which has one value for each image and channel."""
    storage, name = second.storage, second.layers[0].output
    gate, output = (storage.program.tensors[each] for each in (name, last.layers[0].output))
    spread = gate.shape == (output.shape[0], *[1] * (len(output.shape) - 2), output.channels) != output.shape
    alone = private(second, last) and storage.is_alone(name)
    return spread and alone and last.is_elementwise
