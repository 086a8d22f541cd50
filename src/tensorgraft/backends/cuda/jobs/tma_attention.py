"""The job of FlashAttention-3, for Hopper (sm_90)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from tensorgraft.backends.cuda.arguments import Rows, Tactic, TmaTensor, value_of
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.attention import LONG_STEP, AttentionArguments, FlashAttention
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.shapes.dim import Values, ceil_divide, evaluate

_ROWS = 64  # queries for each consumer warpgroup


@dataclass(frozen=True, eq=False, kw_only=True)
class TmaAttention(Job):
    arguments: AttentionArguments
    columns: int
    sm_count: int
    optional: ClassVar[bool] = True
    compile_cost: ClassVar[float] = 2.5

    def tactics(self, target: Target) -> list[Tactic]:
        narrow = self.columns == 64
        # Three consumers have too few registers for a wide head, or for a tile of mask values.
        groups = (3, 2) if narrow and self.arguments.scores.mask is None else (2,)
        return [Tactic(count * _ROWS, self.columns, LONG_STEP, 4, 3 if narrow else 2) for count in groups]

    def grid(self, tactic: Tactic) -> Grid:
        x = self.arguments.x
        down = ceil_divide(value_of(x.queries), tactic.rows)
        return Grid(self.rows, 1, x.heads * down, most=self.sm_count)

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        x, scores, _ = self.arguments
        steps = -(-evaluate(value_of(x.keys), at) // tactic.depth)
        heads, traffic = evaluate(self.rows, at) * x.heads, evaluate(self.traffic, at)
        full, rest = divmod(-(-evaluate(value_of(x.queries), at) // _ROWS), tactic.rows // _ROWS)
        partial = cost.partial_tile(rest * _ROWS / tactic.rows) if rest else 0
        waves = cost.uneven_waves(heads * full, heads, partial, target)
        return cost.tma_attention(tactic, steps, x.lanes, scores.mask is not None, waves, traffic, target)


def tma_attention(plain: Job, target: Target) -> Iterator[TmaAttention]:
    """The Hopper kernel for the same attention, if that takes long steps and TMA can read its heads."""
    if not isinstance(plain, FlashAttention) or plain.step != LONG_STEP:
        return
    x, scores, out = plain.arguments
    ports = plain.storage.ports
    if x.depth % 8 or x.value_depth % 8 or any(each.pointer.buffer in ports for each in x[:3]):
        return

    def by_head(tensor: Rows, heads: int, tokens: int, depth: int, tile: tuple[int, int]) -> Rows:
        """With an axis each for sequences and heads, TMA reads zeros past their ends."""
        shape = plain.rows, heads, value_of(tokens), depth
        strides = value_of(tokens) * tensor.pitch, depth, tensor.pitch
        return tensor._replace(pointer=TmaTensor(tensor.pointer, shape, strides, (1, 1, *tile)))

    shared = x.heads // x.group
    mapped = x._replace(
        query=by_head(x.query, x.heads, x.queries, x.depth, (_ROWS, x.lanes)),
        key=by_head(x.key, shared, x.keys, x.depth, (LONG_STEP, x.lanes)),
        value=by_head(x.value, shared, x.keys, x.value_depth, (LONG_STEP, plain.columns)),
        ragged=x.ragged or bool(x.last_keys),
        last_keys=0,
    )
    yield TmaAttention(
        kernel="tma_attention.tma_attention",
        storage=plain.storage,
        layers=plain.layers,
        arguments=AttentionArguments(mapped, scores, out),
        rows=plain.rows,
        workload=lambda at: f"tma {plain.workload(at)}",
        columns=plain.columns,
        sm_count=target.sm_count,
    )
