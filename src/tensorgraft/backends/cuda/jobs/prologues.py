"""A pointwise layer inside the 1x1 convolution that reads it: a gate's scaling, or a pre-activation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cuda.arguments import Filter, Output, Tactic, value_of
from tensorgraft.backends.cuda.jobs import cost, weights
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.job import Grid, Job, power_above
from tensorgraft.backends.cuda.jobs.links import feeds, independent, private
from tensorgraft.backends.cuda.jobs.streaming import Streaming
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import Pointwise
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16, INT8

_WIDEST = 128  # one tile holds every output channel, so that the prologue is computed once
_DEPTH = 32  # deeper steps are slower: each thread then needs the vectors of more channels


@dataclass(frozen=True, eq=False, kw_only=True)
class Prologue(Job):
    arguments: tuple[Output, Filter, Output]

    def tactics(self, target: Target) -> list[Tactic]:
        columns = max(power_above(self.arguments[2].width), 16)
        return [Tactic(64 if columns > 64 else 128, columns, _DEPTH, dealt=True)]

    def grid(self, tactic: Tactic) -> Grid:
        return Grid(value_of(self.rows), tactic.rows, 1)

    def registers(self, tactic: Tactic) -> int | None:
        return None if self.arguments[0].pointer.dtype == INT8 else cost.FOUR_BLOCKS

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        block = cost.prologue(tactic, steps=-(-self.arguments[1].pitch // tactic.depth))
        return cost.microseconds(block, self.grid(tactic).blocks(batch), self.traffic * batch, target)


def prologues(jobs: Sequence[Job], target: Target) -> Iterator[Prologue]:
    match jobs:
        case [
            Streaming(layers=[Pointwise()], kernel="elements.pointwise") as first,
            Convolution() as second,
            *_,
        ]:
            source: Output = first.arguments[0]
        case _:
            return
    x, packed, out, cells = second.arguments
    if not source.side or source.side.pointer.dtype != x.pointer.dtype or first.storage.flexible:
        return
    plain = x.direct and packed.groups == 1 and not cells and x.pointer.dtype in (INT8, FLOAT16, BFLOAT16)
    linked = feeds(first, second) and private(first, second) and independent([first, second])
    if plain and linked and second.width <= _WIDEST:
        if x.pointer.dtype == INT8:
            packed = weights.for_lines(packed, _DEPTH, span=round_up(packed.span, _DEPTH))
        yield Prologue(
            kernel="prologues.with_prologue",
            storage=first.storage,
            layers=first.layers + second.layers,
            # The kernel takes the operand's type from a pointer that it never writes through.
            arguments=(source._replace(pointer=source.side.pointer), packed, out),
            rows=second.rows,
            shape=f"{first.shape}, then {second.shape}",
        )
