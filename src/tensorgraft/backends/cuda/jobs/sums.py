"""The global average of an int8 image. Its sums are exact, so any tactic gives the same answer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorgraft.backends.cuda.arguments import Output, Rows, Tactic, value_of
from tensorgraft.backends.cuda.jobs import cost, reductions
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.jobs.links import fixed_sizes
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.layers.layer import Pool
from tensorgraft.layers.tensor import INT8

_MOST_PIXELS = 2**24 // 128  # beyond this the general kernel's float32 sums may round


@dataclass(frozen=True, eq=False, kw_only=True)
class Sums(Job):
    arguments: tuple[Rows, int, Output]

    def tactics(self, target: Target) -> list[Tactic]:
        _, pixels, out = self.arguments
        # A block of one warp needs no shared memory to finish its sums. Each thread loads 16 bytes.
        tiles = [(128, 1), (64, 1), (16, 1)] if pixels <= 256 else [(64, 4), (32, 16), (16, 8), (16, 16)]
        found = []
        for columns, warps in tiles:
            rows = 512 * warps // columns
            each = -(-pixels // rows)
            if columns == 16 or columns < 2 * out.channels:
                found.append(Tactic(rows, columns, -(-each // -(-each // 13)), warps))
        return found

    def grid(self, tactic: Tactic) -> Grid:
        return Grid(value_of(self.rows), 1, -(-self.arguments[2].channels // tactic.columns))

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        block = cost.sums(tactic, turns=-(-self.arguments[1] // (tactic.rows * tactic.depth)))
        return cost.microseconds(block, self.grid(tactic).blocks(batch), self.traffic * batch, target)


def sums(jobs: Sequence[Job], target: Target) -> Iterator[Sums]:
    job, storage, pool = jobs[0], jobs[0].storage, jobs[0].layers[0]
    if not (isinstance(pool, Pool) and reductions.is_global(storage, pool) and fixed_sizes(job)):
        return
    x, pixels = storage.rows(pool.input), pool.window.taps
    if pool.kind == "average" and x.pointer.dtype == INT8 and pixels <= _MOST_PIXELS:
        yield Sums(
            kernel="gates.sum_pixels",
            storage=storage,
            layers=(pool,),
            arguments=(x, pixels, job.arguments[-1]),
            rows=job.rows,
            shape=f"exact {job.shape}",
        )
