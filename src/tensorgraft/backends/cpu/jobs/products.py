"""Batched GEMM of two activations, in float32."""

from tensorgraft.backends.aliases import round_up
from tensorgraft.backends.cpu.epilogue import Epilogue, instructions
from tensorgraft.backends.cpu.gemm import Columns, Gemm, Rows
from tensorgraft.backends.cpu.jobs.job import Job, Tiling
from tensorgraft.backends.cpu.jobs.matrices import BLOCK_ROWS, Matrix, whole_panels
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Span, blocks, segments
from tensorgraft.ir.layer import MatMul
from tensorgraft.runtime.cpu.builder import F32
from tensorgraft.shapes.dim import ceil_divide, product


class BatchedGemm(Job):
    """Its rows are the output's, and its columns blocks of channels."""

    def __init__(self, storage: Storage, layer: MatMul) -> None:
        super().__init__(storage, layer)
        self.layer, self.gemm = layer, Gemm(self.isa, integer=False)
        self.depth = storage.tensors[layer.left].channels

    @property
    def tiling(self) -> Tiling:
        granule = self.gemm.tile_rows()
        return Tiling(
            rows=self.output.rows,
            columns=ceil_divide(self.output.channels, self.gemm.block),
            granule=granule,
            row_cycles=self.depth * granule // self.isa.lanes,
            cell_cycles=(self.depth * 3 + instructions(self.layer.epilogue)) * granule,
        )

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        layer = self.layer
        gemm = self.gemm
        epilogue = Epilogue(k, self.layer)
        right = k.tensors[self.layer.right]
        depth, (height, width) = k.size(self.depth), k.sizes(self.output.shape[-2:])
        packed = k.scratch(self.depth * round_up(self.output.channels, gemm.block), F32)
        staged, results = k.scratch(BLOCK_ROWS * self.depth, F32), k.scratch(BLOCK_ROWS * gemm.block, F32)
        for matrix, (first, end) in segments(k, rows, height):
            own = matrix % k.size(product(right.shape[:-2])) * k.size(right.shape[-2]) * k.pitch(layer.right)
            source = Matrix(k.tensor(layer.right) + own, k.pitch(layer.right))
            source.pack(k, packed, depth, width, columns, transposed=layer.transposed)
            for start in k.range(first, end, BLOCK_ROWS):
                row, count = matrix * height + start, k.least(end - start, BLOCK_ROWS)
                left = Matrix(k.tensor(layer.left) + row * k.pitch(layer.left), k.pitch(layer.left))
                left.stage(k, staged, count, depth)
                for column, lanes in blocks(k, width, gemm.block, columns):
                    panels = packed + (column - columns[0] * gemm.block) * depth
                    gemm.multiply(
                        Rows(staged, depth, count),
                        Columns(panels, depth, whole_panels(gemm, width, lanes)),
                        results,
                    )
                    epilogue.store_rows(results, gemm.block, row, count, column, lanes)
