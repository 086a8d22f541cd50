"""The two small products of squeeze-and-excitation, with the scaling after them.

Every block repeats the first product. That saves two launches where the batch is small.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorgraft.backends.cuda.arguments import Filter, Image, Output, Tactic
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.job import Grid, Job, power_above
from tensorgraft.backends.cuda.jobs.links import feeds, fixed_sizes, independent, private
from tensorgraft.backends.cuda.jobs.streaming import Streaming
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import Pointwise
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16

_WIDEST_HIDDEN = 128


@dataclass(frozen=True, eq=False, kw_only=True)
class Gated(Job):
    arguments: tuple[Image, Filter, Output, Filter, Output, Tactic, Output, int]

    def tactics(self, target: Target) -> list[Tactic]:
        *_, product, _, pixels = self.arguments
        tiles = [(64, 32), (256, 32)] if pixels > 64 else [(64, 32)]
        return [Tactic(rows, columns, stages=product.stages) for rows, columns in tiles]

    def grid(self, tactic: Tactic) -> Grid:
        *_, out, pixels = self.arguments
        return Grid(self.images, 1, -(-pixels // tactic.rows) * -(-out.channels // tactic.columns))

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        block = cost.gated(tactic, self.arguments[5], self.arguments[1].pitch)
        return cost.microseconds(block, self.grid(tactic).blocks(batch), self.traffic * batch, target)


def gated(jobs: Sequence[Job], target: Target) -> Iterator[Gated]:
    match jobs:
        case [Convolution() as first, Convolution() as second, Streaming(layers=[Pointwise()]) as last, *_]:
            if not (fixed_sizes(last) and _small_products(first, second) and _scales(second, last)):
                return
        case _:
            return
    (x, first_filter, hidden, _), (_, second_filter, gate, _) = first.arguments, second.arguments
    columns = max(power_above(first_filter.channels), 16)
    depth = max(power_above(first_filter.pitch), 16) if first_filter.pitch <= 256 else 128
    fitting = (target.shared_bytes - (16 << 10)) // ((16 + columns) * depth * first.itemsize)
    product = Tactic(16, columns, depth, stages=min(-(-first_filter.pitch // depth), fitting, 6))
    pixels = first.storage.program.tensors[last.layers[0].output].rows // first.images
    # The kernel takes the hidden tensor's type from a pointer that it never writes through.
    hidden = hidden._replace(pointer=x.pointer)
    yield Gated(
        kernel="gates.gated",
        storage=first.storage,
        layers=first.layers + second.layers + last.layers,
        arguments=(x, first_filter, hidden, second_filter, gate, product, last.arguments[0], pixels),
        rows=first.rows,
        shape=", then ".join(job.shape for job in (first, second, last)),
    )


def _small_products(first: Convolution, second: Convolution) -> bool:
    for x, packed, out, cells in (first.arguments, second.arguments):
        if not x.direct or packed.groups > 1 or cells or out.side:
            return False
        if x.pointer.dtype != first.arguments[2].pointer.dtype or x.pointer.dtype not in (FLOAT16, BFLOAT16):
            return False
    linked = feeds(first, second) and private(first, second) and independent([first, second])
    return linked and first.width <= _WIDEST_HIDDEN


def _scales(second: Convolution, last: Streaming) -> bool:
    """Whether the pointwise layer alone loads the gate, which has one value for each image and channel."""
    storage, name = second.storage, second.layers[0].output
    gate, output = (storage.program.tensors[each] for each in (name, last.layers[0].output))
    spread = gate.shape == (output.shape[0], *[1] * (len(output.shape) - 2), output.channels) != output.shape
    alone = private(second, last) and len(storage.aliases.buffers[name]) == 1
    return spread and alone and last.kernel == "elements.pointwise"
