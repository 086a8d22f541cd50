"""3x3 convolution by Winograd's minimal filtering. In int8 it is exact, and takes 16-bit dot products.

The transforms are scaled to integers that fit in 16 bits. The sums wrap around in 32 bits, so the result is
known modulo 2**32 times the scale. That gives it exactly if the weights bound it, which `variants` checks.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.epilogue import Epilogue, instructions
from tensorgraft.backends.cpu.filtering import FLOAT, INTEGER, Filtering
from tensorgraft.backends.cpu.gemm import BLOCK_VECTORS, Columns, Gemm, Rows
from tensorgraft.backends.cpu.jobs.convolution import even_blocks, staging_pitch, usual_rows
from tensorgraft.backends.cpu.jobs.job import L2_BYTES, Job, Tiling, slack
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Lanes, Span, blocks, either, unravelled, within
from tensorgraft.backends.scales import stored_zero
from tensorgraft.ir.layer import Conv
from tensorgraft.runtime.cpu.builder import Int, Pointer
from tensorgraft.shapes.dim import ceil_divide, product

_WEIGHT_BYTES_A_CYCLE = 12  # they are prefetched, with few rows to hide that behind


def variants(storage: Storage, conv: Conv) -> list["Winograd"]:
    """Those that can compute this layer."""
    window, encoded = conv.window, storage.tensors[conv.input].encoding
    plain = window.size == (3, 3) and window.stride == window.dilation == window.spread == (1, 1)
    if not plain or conv.groups > 1 or (encoded and not storage.isa.dot16):
        return []
    if not encoded:
        return [Winograd(storage, conv, each) for each in FLOAT]
    bound = 128 * np.abs(conv.weight, dtype=np.int16).sum((1, 2, 3), dtype=np.int64).max()
    return [Winograd(storage, conv, each) for each in INTEGER if bound < 2 ** (31 - each.twos)]


class Winograd(Job):
    """Its rows are square tiles of the output, and its columns blocks of channels."""

    def __init__(self, storage: Storage, conv: Conv, filtering: Filtering) -> None:
        super().__init__(storage, conv)
        self.conv, self.filtering, self.source = conv, filtering, storage.tensors[conv.input]
        integer = self.source.encoding is not None
        self.gemm, self.side = Gemm(self.isa, integer, wide=integer), filtering.size + 2
        images, height, width, _ = self.output.image
        self.tiles = images, ceil_divide(height, filtering.size), ceil_divide(width, filtering.size)
        self.steps = ceil_divide(self.source.features, self.gemm.depth)
        self.pitch = staging_pitch(self.steps)
        self.weight_bytes = self.gemm.factor.itemsize * self.side**2 * conv.weight.size // 9
        # Large weights come from memory for each block, so there it pays to outgrow L2.
        room = max(L2_BYTES // 2, min(self.weight_bytes // 4, 2 * L2_BYTES))
        self.block_rows = min(max(room // (4 * self.pitch * self.side**2) // 12 * 12, 12), 60)
        self.tactic = f"Winograd F({filtering.size}, 3)"

    @property
    def tiling(self) -> Tiling:
        granule, points = self.gemm.tile_rows(self.gemm.vectors(self.output.features)), self.side**2
        whole = self.gemm.vectors(self.output.features)
        vectors = min(whole, BLOCK_VECTORS)
        each = points * (self.steps * self.gemm.dot_cycles + 4)
        each += self.filtering.size**2 * instructions(self.conv.epilogue) / 3
        return Tiling(
            rows=product(self.tiles),
            columns=ceil_divide(whole, vectors),
            granule=granule,
            row_cycles=granule * points * 4 * ceil_divide(self.steps, self.isa.lanes),
            column_cycles=self.weight_bytes * vectors // whole // _WEIGHT_BYTES_A_CYCLE,
            cell_cycles=int(granule * each * vectors),
            column_slack=slack(whole, vectors),
        )

    @cached_property
    def _packed(self) -> list[NDArray[Any]]:
        """The weights by block and tap: of the whole blocks, and of a last narrow one."""
        weight, block = self.conv.weight, self.gemm.block
        parts = (part for part in np.split(weight, [len(weight) // block * block]) if len(part))
        return [
            self.gemm.pack(part.reshape(-1, min(block, len(part)), 9, weight.shape[-1]).swapaxes(1, 2))
            for part in parts
        ]

    @cached_property
    def _shift(self) -> NDArray[np.int32]:
        """The zero points' share of each result."""
        assert self.source.encoding
        shift = self.conv.weight.sum((1, 2), dtype=np.int32) @ self.source.encoding.zero.astype(np.int32)
        return np.pad(shift, (0, -len(shift) % self.isa.lanes))

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        gemm, filtering, points = self.gemm, self.filtering, self.side**2
        transform = np.kron(filtering.weights, filtering.weights)
        # Points are an odd number of cache lines apart, as the transforms touch all of them at once.
        staged_pitch = staging_pitch(self.block_rows * self.pitch)
        results_pitch = staging_pitch(self.block_rows * gemm.block)
        staged, results = (k.scratch(points * pitch, gemm.total) for pitch in (staged_pitch, results_pitch))
        between, pixels = (k.scratch(points * gemm.block, gemm.total) for _ in range(2))
        size, epilogue = even_blocks(k, rows, self.block_rows, self.tiling.granule), Epilogue(k, self.conv)
        for first in k.range(*rows, size):
            count = k.least(size, rows[1] - first)
            for row in k.range(0, count):
                target = (staged + row * self.pitch).cast(gemm.factor)
                self._stage(k, first + row, target, gemm.depth * staged_pitch, between.cast(gemm.factor))
            for column, lanes in blocks(k, self.output.features, gemm.block, columns):
                assert isinstance(lanes.count, int)
                vectors, whole = gemm.vectors(lanes.count), lanes.count == gemm.block
                weights = k.constant(self._packed[0 if whole else -1], transform)
                for point in k.range(0, points):
                    start = (column * points if whole else 0) + point * (vectors * self.isa.lanes)
                    right = Columns(
                        weights + start * (gemm.depth * self.steps), self.steps, vectors,
                        prefetch_rows=usual_rows(self.tiles, self.block_rows),
                    )  # fmt: skip
                    left = Rows(staged + point * staged_pitch, self.pitch, count)
                    gemm.multiply(left, right, results + point * results_pitch)
                for row in k.range(0, count):
                    self._restore(
                        k, results + row * gemm.block, results_pitch, column, vectors, between, pixels
                    )
                    self._finish(epilogue, first + row, pixels, column, lanes)

    def _stage(self, k: KernelWriter, tile: Int, target: Pointer, pitch: int, between: Pointer) -> None:
        side, size, window = self.side, self.filtering.size, self.conv.window
        image, down, across = unravelled(tile, k.sizes(self.tiles))
        _, height, width, _ = k.sizes(self.source.image)
        source, padding = k.tensor(self.conv.input), k.constant(stored_zero(self.source))
        top = down * size - window.before[0]
        left = across * size - window.before[1]
        vector, factor = self.gemm.depth * self.isa.lanes, self.gemm.factor
        for channel, lanes in blocks(k, self.source.features, vector):
            for line in k.range(0, side):
                limit = k.where(within(k, top + line, height), width, 0)
                start = source + ((image * height + top + line) * width + left) * k.pitch(self.conv.input)
                found = (
                    either(within(k, left + x, limit), start + x * k.pitch(self.conv.input), padding)
                    for x in range(side)
                )
                for x, value in enumerate(
                    self.filtering.inputs(*(lanes.load(each + channel).to(factor) for each in found))
                ):
                    (between + line * (side * vector) + x * vector).store(value)
            for place in k.range(0, side):
                column = (
                    (between + place * vector + line * side * vector).load(lanes.width)
                    for line in range(side)
                )
                for line, value in enumerate(self.filtering.inputs(*column)):
                    lanes.store(value, target + (place * pitch + channel) + line * side * pitch)

    def _restore(
        self,
        k: KernelWriter,
        results: Pointer,
        pitch: int,
        column: Int,
        vectors: int,
        between: Pointer,
        pixels: Pointer,
    ) -> None:
        """One tile's accumulators, from its points."""
        side, filtering, block, lanes = self.side, self.filtering, self.gemm.block, self.isa.lanes
        for offset in k.range(0, vectors * lanes, lanes):
            shift = (k.constant(self._shift) + (column + offset)).load(lanes) if self.gemm.integer else None
            for x in k.range(0, side):
                points = (
                    (results + (x * pitch + offset) + line * side * pitch).load(lanes) for line in range(side)
                )
                for line, value in enumerate(filtering.outputs(*points)):
                    (between + x * lanes + line * side * lanes).store(value)
            for y in k.range(0, filtering.size):
                points = ((between + y * (side * lanes) + x * lanes).load(lanes) for x in range(side))
                for x, total in enumerate(filtering.outputs(*points)):
                    if shift is not None:
                        total = (
                            k.binary("ashr", total * pow(filtering.odd, -1, 2**32), filtering.twos) - shift
                        )
                    (pixels + (y * (filtering.size * block) + offset) + x * block).store(total)

    def _finish(self, epilogue: Epilogue, tile: Int, pixels: Pointer, channel: Int, lanes: Lanes) -> None:
        k, size, block = epilogue.k, self.filtering.size, self.gemm.block
        image, down, across = unravelled(tile, k.sizes(self.tiles))
        _, height, width, _ = k.sizes(self.output.image)
        for y in k.range(0, k.least(size, height - down * size)):
            first = (image * height + down * size + y) * width + across * size
            epilogue.store_rows(
                pixels + y * (size * block),
                block,
                first,
                k.least(size, width - across * size),
                channel,
                lanes,
            )
