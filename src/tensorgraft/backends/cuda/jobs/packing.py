"""The jobs that index packed tokens, and the rule for jobs that compute them."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tensorgraft.backends.cuda.arguments import Number, Rows, Stored, Tactic
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.packing import FindSpans, IndexTokens
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.shapes.dim import Values, evaluate


class SpanArguments(NamedTuple):
    mask: Rows
    spans: Stored
    length: Any
    padding: Number
    real: Number | None
    keeps_first: bool


class IndexArguments(NamedTuple):
    spans: Stored
    table: Stored
    sequences: Any
    length: Any


@dataclass(frozen=True, eq=False, kw_only=True)
class BySequence(Job):
    """A block for each sequence."""

    timed: ClassVar[bool] = False  # noise would be no valid span

    def tactics(self, target: Target) -> list[Tactic]:
        return [Tactic(1, 256)]

    def grid(self, tactic: Tactic) -> Grid:
        return Grid(self.rows, 1, 1)

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        block = cost.memory_bound(tactic, results=tactic.columns, loads=tactic.columns, taps=1)
        return self.microseconds(block, tactic, at, target)


def indexing(storage: Storage, layer: FindSpans | IndexTokens) -> BySequence:
    assert storage.packing
    batch, output = storage.packing.batch, storage.pointer(layer.output)
    length = storage.size(batch.length)
    arguments: SpanArguments | IndexArguments
    if isinstance(layer, FindSpans):
        kernel, real = "find_spans", None if batch.real is None else Number(batch.real)
        marks = Number(batch.padding), real, storage.packing.keeps_first
        arguments = SpanArguments(storage.rows(layer.input), output, length, *marks)
    else:
        kernel = "index_tokens"
        arguments = IndexArguments(
            storage.pointer(layer.input), output, storage.size(batch.sequences), length
        )
    return BySequence(
        kernel=f"packing.{kernel}",
        storage=storage,
        layers=(layer,),
        arguments=arguments,
        rows=batch.sequences,
        workload=lambda at: f"{kernel.replace('_', ' ')} of {evaluate(batch.length, at)}",
    )


def suits_layout(job: Job) -> bool:
    """Whether it writes no packed tensor, or only packed ones with a kernel that stops at their count."""
    packed = [job.storage.is_packed(layer.output) for layer in job.layers]
    return not any(packed) or (all(packed) and job.takes_packed)
