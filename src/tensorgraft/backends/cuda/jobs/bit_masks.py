"""The job that evaluates an attention mask into bits."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tensorgraft.backends.cuda.arguments import MASK_BLOCK, Formula, Stored, Tactic, value_of
from tensorgraft.backends.cuda.bit_masks import BitMask
from tensorgraft.backends.cuda.codegen import epilogue
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.shapes.dim import Values, ceil_divide, evaluate, shape_at


class BitMaskArguments(NamedTuple):
    mask: Formula
    bits: Stored
    pitch: Any
    queries: Any
    keys: Any
    finite: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class BitMasking(Job):
    arguments: BitMaskArguments
    timed: ClassVar[bool] = False

    def tactics(self, target: Target) -> list[Tactic]:
        rows, columns = MASK_BLOCK
        return [Tactic(1, columns) if self.arguments.queries == 1 else Tactic(rows, columns, warps=8)]

    def grid(self, tactic: Tactic) -> Grid:
        return Grid(self.rows, 1, ceil_divide(value_of(self.arguments.queries), tactic.rows))

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        elements = tactic.rows * evaluate(value_of(self.arguments.keys), at)
        return self.microseconds(cost.memory_bound(tactic, 0, loads=elements, taps=1), tactic, at, target)


def bit_mask(storage: Storage, layer: BitMask) -> BitMasking:
    sequences, queries, keys = layer.shape
    pitch, rows, columns = map(storage.size, (storage.pitch(layer.output), queries, keys))
    mask = epilogue.formula(storage, layer.mask, (sequences, 1, queries, keys))
    return BitMasking(
        kernel="bit_masks.bit_mask",
        storage=storage,
        layers=(layer,),
        arguments=BitMaskArguments(mask, storage.pointer(layer.output), pitch, rows, columns, layer.finite),
        rows=sequences,
        workload=lambda at: f"bit mask {shape_at((queries, keys), at)}",
    )
