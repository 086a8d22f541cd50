"""The global average of an int8 image. Its sums are exact, so any tactic gives the same answer."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorgraft.backends.cuda.arguments import (
    Number,
    Output,
    Rows,
    Tactic,
    value_of,
)
from tensorgraft.backends.cuda.jobs import cost, reductions
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import Pool
from tensorgraft.ir.tensor import INT8
from tensorgraft.shapes.dim import (
    Values,
    evaluate,
    is_free,
    product,
    upper,
    usual,
)

_MOST_PIXELS = 2**31 // 128  # whose sum fits in 32 bits


class SumArguments(NamedTuple):
    x: Rows
    pixels: int | Number  # in one image
    divides: bool  # whether the kernel divides by that count; a fixed one is in the epilogue's scale
    out: Output


@dataclass(frozen=True, eq=False, kw_only=True)
class Int8GlobalAverage(Job):
    arguments: SumArguments

    def tactics(self, target: Target) -> list[Tactic]:
        pixels, out = usual(value_of(self.arguments.pixels)), self.arguments.out
        # A block of one warp needs no shared memory to finish its sums. Each thread loads 16 bytes.
        tiles = [(128, 1), (64, 1), (16, 1)]
        if pixels > 256:
            tiles = [(64, 4), (16, 8)] if pixels <= 1024 else [(32, 16), (16, 8), (16, 16)]
        found = []
        for columns, warps in tiles:
            rows = 512 * warps // columns
            each = -(-pixels // rows)
            if columns == 16 or columns < 2 * out.channels:
                found.append(Tactic(rows, columns, -(-each // -(-each // 13)), warps))
        return found

    def grid(self, tactic: Tactic) -> Grid:
        return Grid(self.rows, 1, -(-self.arguments.out.channels // tactic.columns))

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        pixels = evaluate(value_of(self.arguments.pixels), at)
        block = cost.sums(tactic, turns=-(-pixels // (tactic.rows * tactic.depth)))
        return self.microseconds(block, tactic, at, target)


def global_pool(storage: Storage, pool: Pool) -> Job:
    """Summed in integers where that can be done, and otherwise as any reduction."""
    general = reductions.global_pool(storage, pool)
    x, pixels = storage.rows(pool.input), product(storage.program.tensors[pool.input].image[1:3])
    if (
        pool.kind != "average"
        or x.pointer.dtype != INT8
        or upper(pixels) > _MOST_PIXELS
        or is_free(value_of(x.width))
    ):
        return general
    return Int8GlobalAverage(
        kernel="gates.sum_pixels",
        storage=storage,
        layers=(pool,),
        arguments=SumArguments(x, storage.size(pixels), is_free(pixels), general.arguments.out),
        rows=general.rows,
        workload=lambda at: f"exact {general.workload(at)}",
    )
