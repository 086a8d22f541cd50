"""Batched GEMMs between two activations."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorgraft.backends.cuda.arguments import (
    MatMulOperands,
    Output,
    Tactic,
    value_of,
)
from tensorgraft.backends.cuda.codegen import epilogue
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import MatMul
from tensorgraft.shapes.dim import (
    Dim,
    Values,
    ceil_divide,
    evaluate,
    fixed,
    product,
    shape_at,
)


class MatMulArguments(NamedTuple):
    x: MatMulOperands
    out: Output


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchedGemm(Job):
    arguments: MatMulArguments
    width: Dim

    @property
    def itemsize(self) -> int:
        return int(self.arguments.x.left.pointer.dtype.itemsize)

    @property
    def exact(self) -> bool:
        return self.itemsize == 4 and not self.arguments.x.tf32

    def tactics(self, target: Target) -> list[Tactic]:
        tiles = [(32, 32), (64, 64)] if self.exact else [(64, 32), (64, 64), (128, 64), (128, 128)]
        return [Tactic(rows, columns, 64 // self.itemsize, stages=3) for rows, columns in tiles]

    def grid(self, tactic: Tactic) -> Grid:
        down = ceil_divide(value_of(self.arguments.x.height), tactic.rows)
        return Grid(self.rows, 1, down * ceil_divide(self.width, tactic.columns))

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        depth = evaluate(value_of(self.arguments.x.depth), at)
        block = cost.gemm(
            tactic, tactic.columns, self.itemsize, depth, exact=self.exact, windowed=False, side=False
        )
        return self.microseconds(block, tactic, at, target)


def matmul(storage: Storage, layer: MatMul) -> BatchedGemm:
    left, output = (storage.program.tensors[name] for name in (layer.left, layer.output))
    height = output.shape[-2]
    sizes = storage.size(height), storage.size(left.channels)
    stack = storage.program.tensors[layer.right].shape[:-2]
    period = fixed(product(stack)) if stack[:1] == (1,) != output.shape[:1] else 0
    tf32 = storage.program.tf32 and left.dtype.itemsize == 4
    factors = MatMulOperands(
        storage.rows(layer.left), storage.rows(layer.right), *sizes, period, layer.transposed, tf32
    )
    kind = "matmul" + " transposed" * layer.transposed + " tf32" * tf32
    return BatchedGemm(
        kernel="gemm.matmul",
        storage=storage,
        layers=(layer,),
        arguments=MatMulArguments(factors, epilogue.output(storage, layer)),
        rows=product(output.shape[:-2]),
        workload=lambda at: (
            f"{kind} {left.dtype} {shape_at(left.shape[1:], at)} "
            f"> {output.dtype} {shape_at(output.shape[1:], at)}"
        ),
        width=storage.width(layer.output),
    )
