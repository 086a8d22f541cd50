"""The job of the persistent TMA GEMM, for Hopper (sm_90)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tensorgraft.backends.cuda.arguments import (
    GemmOperands,
    Image,
    Output,
    Rows,
    Supplied,
    Tactic,
    TmaTensor,
    tma_matrix,
)
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.shapes.dim import (
    Values,
    evaluate,
)

_TILE = 128, 128  # smaller tiles are bound by L2 bandwidth, and a larger one runs out of registers
_STEP_BYTES = 128
_MOST_STAGES = 6
_SHALLOW = 4  # steps


class GemmArguments(NamedTuple):
    operands: GemmOperands
    out: Output


@dataclass(frozen=True, eq=False, kw_only=True)
class PersistentGemm(Job):
    arguments: GemmArguments
    tactic: Tactic
    sm_count: int
    optional: ClassVar[bool] = True
    takes_packed: ClassVar[bool] = True

    def tactics(self, target: Target) -> list[Tactic]:
        return [self.tactic]

    def grid(self, tactic: Tactic) -> Grid:
        across = -(-self.arguments.out.width // tactic.columns)
        return Grid(self.rows, tactic.rows, across, most=self.sm_count)

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        operands, out = self.arguments.operands, self.arguments.out
        tiles = self.tile_count(tactic, at)
        return cost.tma_gemm(
            tactic, operands.steps, out.side is not None, tiles, evaluate(self.traffic, at), target
        )


def tma_gemm(plain: Job, target: Target) -> Iterator[PersistentGemm]:
    """The TMA GEMM for the same layer, if that is a wide and deep enough GEMM between arena tensors."""
    if target.name != "sm_90" or not isinstance(plain, Convolution):
        return
    rows, columns = _TILE
    storage, x, weights, out = plain.storage, plain.arguments.x, plain.arguments.weights, plain.arguments.out
    tensors: list[Image | Output | Rows] = [x, out, *([out.side] if out.side else [])]
    if not plain.is_gemm or isinstance(weights.pointer, Supplied):
        return
    if any(each.pointer.buffer in storage.ports or each.pointer.dtype.itemsize > 2 for each in tensors):
        return
    if plain.width <= columns // 2 or plain.depth_bytes < _STEP_BYTES or out.epilogue.supplied:
        return
    depth, height, half = _STEP_BYTES // plain.itemsize, plain.rows, (rows, columns // 2)
    steps = -(-weights.pitch // depth)
    result_bytes = sum(dtype.itemsize for dtype in {each.pointer.dtype for each in tensors[1:]})
    # With few K steps the side input would arrive late, so it is loaded one tile ahead.
    sides = 0 if not out.side else 2 if steps <= _SHALLOW and result_bytes == 1 else 1
    fixed_bytes = 2 * rows * (sides * columns or columns // 2) * result_bytes
    fixed_bytes += (2 * len(out.epilogue.vectors) + 1) * columns * 4 + 256  # and the barriers
    stages = min((target.shared_bytes - fixed_bytes) // ((rows + columns) * _STEP_BYTES), _MOST_STAGES)
    whole_tiles = stages // steps * steps
    matrix = TmaTensor(weights.pointer, (weights.channels, weights.pitch), (weights.pitch,), (columns, depth))
    operands = GemmOperands(tma_matrix(x, height, (rows, depth)), matrix, steps, sides)
    side = out.side and out.side._replace(pointer=tma_matrix(out.side, height, half))
    yield PersistentGemm(
        kernel="tma_gemm.tma_gemm",
        storage=storage,
        layers=plain.layers,
        arguments=GemmArguments(operands, out._replace(pointer=tma_matrix(out, height, half), side=side)),
        rows=plain.rows,
        workload=lambda at: f"tma gemm {plain.workload(at)}",
        tactic=Tactic(rows, columns, depth, 4, whole_tiles if whole_tiles >= 3 else stages),
        sm_count=target.sm_count,
    )
