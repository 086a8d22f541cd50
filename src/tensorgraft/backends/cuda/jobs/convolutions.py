"""Dense, grouped and transposed convolutions, as implicit GEMMs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorgraft.backends.cuda.arguments import (
    Axis,
    Filter,
    Image,
    Output,
    Tactic,
)
from tensorgraft.backends.cuda.codegen import epilogue
from tensorgraft.backends.cuda.jobs import cost, geometry, weights
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.backends.scales import accumulator_decoding
from tensorgraft.ir import phases
from tensorgraft.ir.expression import loads
from tensorgraft.ir.layer import Conv, Window
from tensorgraft.shapes.dim import Values, ceil_divide, product

# Tiles as M, N and warps. Eight warps need 128 rows, since each warpgroup computes 64.
_TILES = [
    (64, 16, 4), (64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 16, 4), (128, 32, 4), (128, 64, 4),
    (128, 128, 4), (128, 128, 8), (256, 64, 8), (128, 256, 8),
]  # fmt: skip
# Exact float32 has no tensor cores.
_EXACT_TILES = [(32, 16, 4), (32, 32, 4), (64, 32, 4), (64, 64, 4), (128, 64, 8)]
_LINE_BYTES = 64


class ConvolutionArguments(NamedTuple):
    x: Image
    weights: Filter
    out: Output
    cells: tuple[Axis, ...]  # of a transposed convolution: where the pixels of each phase go in the output


@dataclass(frozen=True, eq=False, kw_only=True)
class Convolution(Job):
    arguments: ConvolutionArguments
    phases: int
    window: Window  # of one phase

    @property
    def width(self) -> int:
        """Output channels in one group, with their padding."""
        packed, out = self.arguments.weights, self.arguments.out
        return int(out.width) if packed.groups == 1 else packed.channels

    @property
    def itemsize(self) -> int:
        return int(self.arguments.x.pointer.dtype.itemsize)

    @property
    def depth_bytes(self) -> int:
        return self.arguments.weights.pitch * self.itemsize

    @property
    def tap_span(self) -> int:
        """Input channels in one tap of one group. The kernel may read a row of taps as one."""
        return self.arguments.weights.span * self.arguments.x.across.size // self.window.size[-1]

    @property
    def exact(self) -> bool:
        return self.itemsize == 4 and not self.arguments.weights.tf32

    @property
    def is_gemm(self) -> bool:
        """Whether it is one plain GEMM: a 1x1 window with no stride, padding, groups or phases."""
        return self.arguments.x.direct and self.arguments.weights.groups == 1 and not self.arguments.cells

    @property
    def gathers(self) -> bool:
        """Whether its epilogue loads tiles other than the side input."""
        loaded = (self.storage.program.tensors[name] for name in loads(self.layers[0].epilogue))
        return sum(tensor.channels != 1 for tensor in loaded) > (self.arguments.out.side is not None)

    def grid(self, tactic: Tactic) -> Grid:
        across = -(-self.width // tactic.columns) * self.arguments.weights.groups * self.phases
        return Grid(self.rows, tactic.rows, across)

    def tactics(self, target: Target) -> list[Tactic]:
        out = self.arguments.out
        stored_bytes = out.pointer.dtype.itemsize
        found = []
        for rows, columns, warps in _EXACT_TILES if self.exact else _TILES:
            # What an epilogue gathers is held whole: in large tiles it spills.
            if self.gathers and rows * columns > 64 * 32 * warps:
                continue
            if (columns > 16 and columns >= 2 * self.width) or (columns > 128 and self.depth_bytes < 1024):
                continue
            permuted = (
                not self.exact
                and columns * stored_bytes >= _LINE_BYTES
                and out.pitch * stored_bytes % 16 == 0
            )
            for depth, stages in self.pipelines(rows + columns, target):
                found.append(
                    Tactic(rows, columns, depth, warps, stages, permuted, preload=rows * columns <= 4096)
                )
        return found

    def pipelines(self, lines: int, target: Target) -> Iterator[tuple[int, int]]:
        """Pairs of a K step and a number of pipeline stages that fit in shared memory. `lines` is M + N."""
        choices: tuple[int, ...] = (64, 128) if self.exact else (64, 128, 256, 512)
        if self.depth_bytes <= 32 and self.itemsize < 4:
            choices = (32,)
        for step_bytes in [n for n in choices if n < 2 * self.depth_bytes] or choices[:1]:
            steps = -(-self.depth_bytes // step_bytes)
            for stages in sorted({min(steps, wanted) for wanted in (2, 3, 4, 6)}):
                if lines * step_bytes * stages <= target.shared_bytes:
                    yield step_bytes // self.itemsize, stages

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        block = self.block(tactic, tactic.columns)
        return self.microseconds(block, tactic, at, target)

    def block(self, tactic: Tactic, columns: int) -> cost.Block:
        x, packed, out = self.arguments.x, self.arguments.weights, self.arguments.out
        windowed, side = _overhangs(x), out.side is not None
        return cost.gemm(
            tactic, columns, self.itemsize, packed.pitch, exact=self.exact, windowed=windowed, side=side
        )


def _overhangs(x: Image) -> bool:
    return any(axis.overhangs for axis in (x.deep, x.down, x.across) if axis)


def convolution(storage: Storage, conv: Conv) -> Convolution:
    images, *steps, _ = conv.window.over(storage.program.tensors[conv.output])
    window, weight, spread, cells = conv.window, conv.weight[None], conv.window.spread, []
    kind = "conv" if conv.groups == 1 else f"conv in {conv.groups} groups"
    if window.transposed:
        split, extents = phases.split(conv), tuple(steps)
        steps = [ceil_divide(extents[i] + split.shift[i], spread[i]) for i in range(window.rank)]
        cells = geometry.axes(
            storage, Window.of(spread, stride=spread, before=split.shift), extents, tuple(steps)
        )
        window, weight, kind = split.window, split.weight, f"transposed {kind}"
    x = geometry.gemm_image(storage, conv.input, window, tuple(steps))
    packed = weights.pack(storage, conv, weight)
    if packed.span == x.pitch and not x.across.overhangs and x.across.dilation == 1:
        # The taps in one row of the window lie side by side, and can be read as one.
        packed = packed._replace(span=packed.span * x.across.size)
        x = x._replace(across=x.across._replace(size=1))
    if _overhangs(x):
        packed = weights.with_border(storage, conv, packed)
    out = epilogue.output(storage, conv, accumulator_decoding(conv, storage.program.tensors[conv.input]))
    return Convolution(
        kernel="gemm.convolution",
        storage=storage,
        layers=(conv,),
        arguments=ConvolutionArguments(x, packed, out, tuple(cells)),
        rows=images * product(steps),
        workload=lambda at: f"{kind} {geometry.outline(storage, conv, at)}{' tf32' if packed.tf32 else ''}",
        phases=len(weight),
        window=window,
    )
