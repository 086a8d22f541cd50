"""3x3 int8 convolution by Winograd's minimal filtering, exactly, where the dot product takes 16-bit factors.

The transforms are scaled to integers that fit in 16 bits. The sums wrap around in 32 bits, so the result is
known modulo 2**32 times the scale. That gives it exactly if the weights bound it, which `variants` checks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.backends.cpu.epilogue import Epilogue, instructions
from tensorgraft.backends.cpu.gemm import Gemm
from tensorgraft.backends.cpu.jobs.convolution import even_blocks, staging_pitch
from tensorgraft.backends.cpu.jobs.job import BYTES_A_CYCLE, L2_BYTES, Job, Tiling
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Lanes, Span, blocks, either, unravelled, within
from tensorgraft.backends.scales import stored_zero
from tensorgraft.ir.layer import Conv
from tensorgraft.runtime.cpu.builder import I16, I32, Int, Pointer, Value
from tensorgraft.shapes.dim import ceil_divide, product

Transform = Callable[..., Sequence[Value]]


@dataclass(frozen=True)
class Filtering:
    """F(size, 3) along one axis. The results come out `2**twos * odd` times too large, over both axes."""

    size: int
    inputs: Transform
    weights: tuple[tuple[int, int, int], ...]
    outputs: Transform
    twos: int
    odd: int


def _six_inputs(a: Value, b: Value, c: Value, d: Value, e: Value, f: Value) -> Sequence[Value]:
    even, odd, far_even, far_odd = e - (c << 2), d - (b << 2), e - c, (d - b) << 1
    first, last = ((a - c) << 2) + far_even, (f - d) - (far_odd << 1)
    return first, even + odd, even - odd, far_even + far_odd, far_even - far_odd, last


def _four_outputs(a: Value, b: Value, c: Value, d: Value, e: Value, f: Value) -> Sequence[Value]:
    even, odd, far_even, far_odd = b + c, b - c, d + e, d - e
    return a + even + far_even, odd + (far_odd << 1), even + (far_even << 2), odd + (far_odd << 3) + (f << 2)


FILTERINGS = (
    Filtering(
        2, lambda a, b, c, d: (a - c, b + c, c - b, b - d), ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
        lambda a, b, c, d: (a + b + c, b - c - d), twos=2, odd=1,
    ),
    Filtering(
        4, _six_inputs, ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
        _four_outputs, twos=6, odd=9,
    ),
)  # fmt: skip


def variants(storage: Storage, conv: Conv) -> list["Winograd"]:
    """Those that are exact for this layer."""
    window, encoded = conv.window, storage.tensors[conv.input].encoding
    plain = window.size == (3, 3) and window.stride == window.dilation == window.spread == (1, 1)
    if not (plain and encoded and conv.groups == 1 and storage.isa.depth == 2):
        return []
    bound = 128 * np.abs(conv.weight, dtype=np.int16).sum((1, 2, 3), dtype=np.int64).max()
    return [Winograd(storage, conv, each) for each in FILTERINGS if bound < 2 ** (31 - each.twos)]


class Winograd(Job):
    """Its rows are square tiles of the output, and its columns blocks of channels."""

    def __init__(self, storage: Storage, conv: Conv, filtering: Filtering) -> None:
        super().__init__(storage, conv)
        self.conv, self.filtering, self.source = conv, filtering, storage.tensors[conv.input]
        self.gemm, self.side = Gemm(self.isa, integer=True), filtering.size + 2
        images, height, width, _ = self.output.image
        self.tiles = images, ceil_divide(height, filtering.size), ceil_divide(width, filtering.size)
        self.steps = ceil_divide(self.source.features, 2)
        self.pitch = staging_pitch(self.steps)
        self.weight_bytes = 2 * self.side**2 * conv.weight.size // 9
        # Large weights come from memory for each block, so there it pays to outgrow L2.
        room = max(L2_BYTES // 2, min(self.weight_bytes // 4, 2 * L2_BYTES))
        self.block_rows = min(max(room // (4 * self.pitch * self.side**2) // 12 * 12, 12), 60)
        self.tactic = f"Winograd F({filtering.size}, 3)"

    @property
    def tiling(self) -> Tiling:
        granule, points = self.gemm.tile_rows(self.gemm.vectors(self.output.features)), self.side**2
        columns = ceil_divide(self.output.features, self.gemm.block)
        each = (
            points * (self.steps * self.gemm.dot_cycles + 4)
            + self.filtering.size**2 * instructions(self.conv.epilogue) / 3
        )
        return Tiling(
            rows=product(self.tiles),
            columns=columns,
            granule=granule,
            row_cycles=granule * points * 4 * ceil_divide(self.steps, self.isa.lanes),
            column_cycles=self.weight_bytes // columns // BYTES_A_CYCLE // 2,  # prefetching hides the rest
            cell_cycles=int(granule * each * self.gemm.vectors(self.output.features) / columns),
        )

    @cached_property
    def _packed(self) -> tuple[NDArray[Any], ...]:
        """By block and tap, the weights; their transform; and the zero points' share of each result."""
        assert self.source.encoding
        weight, block = self.conv.weight, self.gemm.block
        taps = np.pad(weight, ((0, -len(weight) % block), (0, 0), (0, 0), (0, 0))).reshape(
            -1, block, 9, weight.shape[-1]
        )
        shift = taps.sum(2, dtype=np.int32) @ self.source.encoding.zero.astype(np.int32)
        return self.gemm.pack(taps.swapaxes(1, 2)), np.kron(*[self.filtering.weights] * 2), shift

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        gemm, points, (packed, transform, _) = self.gemm, self.side**2, self._packed
        # Points are an odd number of cache lines apart, as the transforms touch all of them at once.
        staged_pitch = staging_pitch(self.block_rows * self.pitch)
        results_pitch = staging_pitch(self.block_rows * gemm.block)
        staged, results = k.scratch(points * staged_pitch, I32), k.scratch(points * results_pitch, I32)
        between, pixels = (k.scratch(points * gemm.block, I32) for _ in range(2))
        size, epilogue = even_blocks(k, rows, self.block_rows, self.tiling.granule), Epilogue(k, self.conv)
        for first in k.range(*rows, size):
            count = k.least(size, rows[1] - first)
            for row in k.range(0, count):
                target = (staged + row * self.pitch).cast(I16)
                self._stage(k, first + row, target, 2 * staged_pitch, between.cast(I16))
            for column, lanes in blocks(k, self.output.features, gemm.block, columns):
                assert isinstance(lanes.count, int)
                vectors = sum(gemm.panels(4)[: len(gemm.panels(gemm.vectors(lanes.count)))])
                for point in k.range(0, points):
                    weights = k.constant(packed, transform) + (column * points + point * gemm.block) * (
                        2 * self.steps
                    )
                    gemm.multiply(
                        staged + point * staged_pitch, self.pitch, count, weights, self.steps, vectors,
                        results + point * results_pitch, prefetch=True,
                    )  # fmt: skip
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
        vector = 2 * self.isa.lanes
        for channel, lanes in blocks(k, self.source.features, vector):
            for line in k.range(0, side):
                limit = k.where(within(k, top + line, height), width, 0)
                start = source + ((image * height + top + line) * width + left) * k.pitch(self.conv.input)
                found = (
                    either(within(k, left + x, limit), start + x * k.pitch(self.conv.input), padding)
                    for x in range(side)
                )
                for x, value in enumerate(
                    self.filtering.inputs(*(lanes.load(each + channel).to(I16) for each in found))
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
            shift = (k.constant(self._packed[2]) + (column + offset)).load(lanes)
            for x in k.range(0, side):
                points = (
                    (results + (x * pitch + offset) + line * side * pitch).load(lanes) for line in range(side)
                )
                for line, value in enumerate(filtering.outputs(*points)):
                    (between + x * lanes + line * side * lanes).store(value)
            for y in k.range(0, filtering.size):
                points = ((between + y * (side * lanes) + x * lanes).load(lanes) for x in range(side))
                for x, value in enumerate(filtering.outputs(*points)):
                    total = k.binary("ashr", value * pow(filtering.odd, -1, 2**32), filtering.twos)
                    (pixels + (y * (filtering.size * block) + offset) + x * block).store(total - shift)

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
