"""Prologue fusion: a 1x1 convolution that computes its input, a gate's scaling or a pre-activation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cuda.arguments import (
    Filter,
    Output,
    Tactic,
)
from tensorgraft.backends.cuda.jobs import cost, weights
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.fusibility import feeds, independent, private
from tensorgraft.backends.cuda.jobs.job import Grid, Job, next_power_of_2
from tensorgraft.backends.cuda.jobs.memory_bound import MemoryBound
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import Pointwise
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16, INT8
from tensorgraft.shapes.dim import (
    Values,
)

_WIDEST = 128  # one tile holds every output channel, so that the prologue is computed once
_DEPTH = 32  # deeper steps are slower: each thread then needs the vectors of more channels


class PrologueArguments(NamedTuple):
    source: Output  # the pointwise layer
    weights: Filter
    out: Output


@dataclass(frozen=True, eq=False, kw_only=True)
class Prologue(Job):
    arguments: PrologueArguments

    def tactics(self, target: Target) -> list[Tactic]:
        columns = max(next_power_of_2(self.arguments.out.width), 16)
        return [Tactic(64 if columns > 64 else 128, columns, _DEPTH, permuted=True)]

    def grid(self, tactic: Tactic) -> Grid:
        return Grid(self.rows, tactic.rows, 1)

    def registers(self, tactic: Tactic) -> int | None:
        return None if self.arguments.source.pointer.dtype == INT8 else cost.FOUR_BLOCKS

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        block = cost.prologue(tactic, steps=-(-self.arguments.weights.pitch // tactic.depth))
        return self.microseconds(block, tactic, at, target)


def prologues(jobs: Sequence[Job], target: Target) -> Iterator[Prologue]:
    match jobs:
        case [
            MemoryBound(layers=[Pointwise()], is_elementwise=True) as first,
            Convolution() as second,
            *_,
        ]:
            source = first.arguments.out
        case _:
            return
    x, packed, out = second.arguments.x, second.arguments.weights, second.arguments.out
    if not source.side or source.side.pointer.dtype != x.pointer.dtype:
        return
    plain = second.is_gemm and x.pointer.dtype in (INT8, FLOAT16, BFLOAT16)
    linked = feeds(first, second) and private(first, second) and independent([first, second])
    if plain and linked and second.width <= _WIDEST:
        if x.pointer.dtype == INT8:
            packed = weights.for_lines(packed, _DEPTH, span=round_up(packed.span, _DEPTH))
        yield Prologue(
            kernel="prologues.with_prologue",
            storage=first.storage,
            layers=first.layers + second.layers,
            # The kernel takes the operand's type from a pointer that it never writes through.
            arguments=PrologueArguments(source._replace(pointer=source.side.pointer), packed, out),
            rows=second.rows,
            workload=lambda at: f"{first.workload(at)}, then {second.workload(at)}",
        )
