"""The job of fused attention, in the manner of FlashAttention."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorgraft.backends.cuda.arguments import (
    Bits,
    Heads,
    Number,
    Output,
    Scores,
    Tactic,
    value_of,
)
from tensorgraft.backends.cuda.bit_masks import BitMaskedAttention, varies
from tensorgraft.backends.cuda.codegen import epilogue
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.job import Grid, Job, next_power_of_2
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.expression import constant
from tensorgraft.ir.layer import Attention
from tensorgraft.shapes.dim import (
    Dims,
    Values,
    ceil_divide,
    evaluate,
    fixed,
    usual,
)

_NARROWEST = 16  # a tensor core's tile
_STEP_BYTES = 16384  # of keys, and of values
LONG_STEP = 128  # keys; the Hopper kernel's, and so that of any attention which it might take


class AttentionArguments(NamedTuple):
    x: Heads
    scores: Scores
    out: Output


@dataclass(frozen=True, eq=False, kw_only=True)
class FlashAttention(Job):
    arguments: AttentionArguments
    columns: int
    step: int  # keys at a time; it orders the sums, so every tactic has the same

    @property
    def itemsize(self) -> int:
        return int(self.arguments.x.query.pointer.dtype.itemsize)

    @property
    def exact(self) -> bool:
        return self.itemsize == 4 and not self.arguments.x.tf32

    def tactics(self, target: Target) -> list[Tactic]:
        if self.itemsize == 4:
            return [Tactic(32, self.columns, self.step, 4, stages) for stages in (2, 1)]
        tiles = [(64, 4), (128, 8)] + [(128, 4)] * (self.columns <= 64 and self.step < LONG_STEP)
        return [
            Tactic(n, self.columns, self.step, warps, stages) for n, warps in tiles for stages in (2, 3, 1)
        ]

    def grid(self, tactic: Tactic) -> Grid:
        x = self.arguments.x
        return Grid(self.rows, 1, x.heads * ceil_divide(value_of(x.queries), tactic.rows))

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        x = self.arguments.x
        step = cost.gemm(
            tactic._replace(depth=x.lanes + self.columns),
            self.step,
            self.itemsize,
            x.lanes + self.columns,
            exact=self.exact,
            windowed=False,
            side=False,
        )
        shared_bytes = (
            tactic.rows * x.lanes + self.step * (x.lanes + self.columns) * tactic.stages
        ) * self.itemsize
        registers = step.registers + tactic.rows * self.columns / step.threads
        block = cost.in_turn(
            [step] * -(-evaluate(value_of(x.keys), at) // self.step), registers, shared_bytes
        )
        slowdown = cost.MASK_TILE_FACTOR if self.arguments.scores.by_query else 1
        return slowdown * self.microseconds(block, tactic, at, target)


def attention(storage: Storage, layer: Attention, target: Target) -> FlashAttention:
    query, key, output = (storage.program.tensors[name] for name in (layer.query, layer.key, layer.output))
    (sequences, queries, _), keys = query.shape, key.shape[1]
    depth, value_depth = query.features // layer.heads, output.features // layer.heads
    lanes = max(next_power_of_2(depth), _NARROWEST)
    columns = max(
        next_power_of_2(value_depth + fixed(storage.width(layer.output)) - output.features), _NARROWEST
    )
    step = max(min(64, _STEP_BYTES // (max(lanes, columns) * query.dtype.itemsize)), _NARROWEST)
    key_count = storage.size(keys)
    packing = storage.index_for(layer.key)
    scores = _scores(storage, layer, (sequences, layer.heads, queries, keys))
    suits_wgmma = query.dtype.itemsize == 2 and {lanes, columns} <= {64, 128}
    # The portable kernel wins on few keys, unless it has to pass tiles of a mask through shared memory.
    many = usual(keys) > LONG_STEP if scores.by_query else usual(keys) >= 2 * LONG_STEP
    if target.name == "sm_90" and suits_wgmma and many and not packing:
        step = LONG_STEP
    left = key_count % step if isinstance(key_count, int) and not packing else step
    last_keys = max(next_power_of_2(left), _NARROWEST) if 0 < left <= step // 2 else 0
    x = Heads(
        query=storage.rows(layer.query),
        key=storage.rows(layer.key),
        value=storage.rows(layer.value),
        heads=layer.heads,
        group=layer.group,
        queries=storage.size(queries),
        keys=key_count,
        depth=depth,
        value_depth=value_depth,
        lanes=lanes,
        last_keys=last_keys,
        ragged=not last_keys and left != 0,
        tf32=storage.program.tf32 and query.dtype.itemsize == 4,
        packing=packing,
    )
    kind = "causal " * layer.causal + "masked " * (scores.mask is not None)
    kind += "bit-masked " * (scores.bits is not None) + "attention" + " tf32" * x.tf32
    return FlashAttention(
        kernel="attention.attention",
        storage=storage,
        layers=(layer,),
        arguments=AttentionArguments(x, scores, epilogue.output(storage, layer)),
        rows=sequences,
        workload=lambda at: (
            f"{kind} {query.dtype} {evaluate(queries, at)}x{evaluate(keys, at)}"
            f"x{layer.heads}x{depth} > {output.dtype} {value_depth}"
        ),
        columns=columns,
        step=step,
    )


def _scores(storage: Storage, layer: Attention, shape: Dims) -> Scores:
    # With no mask the kernel finds the highest score before scaling, which takes a positive scale.
    mask = constant(0) if layer.mask is None and layer.scale <= 0 else layer.mask
    scale = Number(float(layer.scale))
    if mask is None:
        bits = _bits(storage, layer) if isinstance(layer, BitMaskedAttention) else None
        return Scores(scale, None, bits, False, False, layer.causal, layer.guarded)
    by_head, by_query = (varies(storage.program, mask, axis) for axis in (1, 2))
    evaluated = shape[0], shape[1] if by_head else 1, shape[2] if by_query else 1, shape[3]
    formula = epilogue.formula(storage, mask, evaluated, placed=True)
    return Scores(scale, formula, None, by_head, by_query, layer.causal, layer.guarded)


def _bits(storage: Storage, layer: BitMaskedAttention) -> Bits:
    sequences, queries, _ = storage.program.tensors[layer.bits].shape
    pointer, pitch, _ = storage.rows(layer.bits)
    return Bits(pointer, pitch, storage.size(queries), Number(layer.fill), by_sequence=sequences != 1)
