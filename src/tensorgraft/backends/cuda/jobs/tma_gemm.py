"""The job of the persistent TMA GEMM, for Hopper (sm_90). It takes convolutions too, as implicit GEMMs."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar, NamedTuple

import numpy as np

from tensorgraft.backends.aliases import ALIGNMENT, round_up
from tensorgraft.backends.cuda.arguments import (
    GemmOperands,
    Image,
    Output,
    Packed,
    Rows,
    Tactic,
    TmaTensor,
    value_of,
)
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.boxes import Boxes, boxes, corrections
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.fusibility import private, sets_flags
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import Conv
from tensorgraft.shapes.dim import Values, evaluate, is_free


class Tiling(NamedTuple):
    rows: int  # of one consumer warpgroup
    columns: int
    row_tiles: int  # that share weights: 1 is the ping-pong schedule, and more the cooperative one

    @property
    def parts(self) -> tuple[int, ...]:
        """The columns of each accumulator."""
        first = 1 << (self.columns.bit_length() - 1)
        return (first,) if first == self.columns else (first, self.columns - first)

    @property
    def piece(self) -> int:
        """The columns that pass through the epilogue at a time."""
        return min(self.parts[-1], self.columns // 2)

    def __str__(self) -> str:
        schedule = {1: "ping-pong", 2: "cooperative", 3: "3-way cooperative"}[self.row_tiles]
        return f"{schedule} {self.rows}x{self.columns}"


_GATED = Tiling(128, 128, 1), Tiling(128, 128, 2)
# By rows and row tiles, the widths that were fastest for some layer.
_WIDTHS = {
    (128, 1): (128, 64, 96, 160),
    (128, 2): (128, 64, 96),
    (64, 1): (128, 192),
    (64, 2): (64, 96, 128, 160),
    (64, 3): (64, 128, 160, 192),
}
_TILINGS = [Tiling(rows, n, row_tiles) for (rows, row_tiles), widths in _WIDTHS.items() for n in widths]
_STEP_BYTES = 128  # the widest swizzle
_WGMMA_BYTES = 32  # of K in one instruction
_FEWEST_STAGES, _MOST_STAGES = 3, 8
_SHALLOW = 4  # steps
_FEW_ROWS, _SHORT_MICROSECONDS = 256, 20
_SMALL_PIECE_BYTES = 4096  # up to which results are double-buffered


class GemmArguments(NamedTuple):
    operands: GemmOperands
    out: Output


@dataclass(frozen=True, eq=False, kw_only=True)
class PersistentGemm(Job):
    arguments: GemmArguments
    boxes: Boxes
    tactic: Tactic
    sm_count: int
    optional: ClassVar[bool] = True
    compile_cost: ClassVar[float] = 1.7
    takes_packed: ClassVar[bool] = True

    def tactics(self, target: Target) -> list[Tactic]:
        return [self.tactic]

    def grid(self, tactic: Tactic) -> Grid:
        operands = self.arguments.operands
        return Grid(self.boxes.count, operands.row_tiles, operands.across * operands.phases, self.sm_count)

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        tiles, traffic = self.tile_count(tactic, at), evaluate(self.traffic, at)
        return cost.tma_gemm(tactic, self.arguments.operands, tiles, traffic, target)

    def is_faster_alone(self, at: Values, target: Target) -> bool:
        """Short GEMMs of few rows overlap by dependent launch, unless a block takes a whole SM, as here."""
        operands, rows = self.arguments.operands, evaluate(self.boxes.count, at) * self.tactic.rows
        few = operands.steps == operands.chunks and rows <= _FEW_ROWS
        return few and self.estimate(self.tactic, at, target) < _SHORT_MICROSECONDS


def tma_gemm(plain: Job, target: Target) -> Iterator[PersistentGemm]:
    """The TMA GEMM for the same layer in each tiling that suits it."""
    if target.name != "sm_90" or not isinstance(plain, Convolution) or not _suits_tma(plain):
        return
    # Where the last step of each tap would be half empty, shorter steps waste less.
    spare = -plain.tap_span * plain.itemsize % _STEP_BYTES
    steps = (_STEP_BYTES, _STEP_BYTES // 2) if spare >= _STEP_BYTES // 2 else (_STEP_BYTES,)
    cut = functools.cache(functools.partial(boxes, plain))
    if not (some := cut(_GATED[0].rows)):
        return
    border = corrections(plain, some)  # the same for any box
    for tiling, step_bytes in product(_TILINGS, steps):
        rows = _fills(plain, tiling) and cut(tiling.rows)
        if rows and (job := _tiled(plain, rows, border, tiling, step_bytes, target)):
            yield job


def _fills(plain: Convolution, tiling: Tiling) -> bool:
    """Whether the layer's channels suit a tile of this width."""
    width, columns = plain.width, tiling.columns
    if plain.arguments.weights.groups > 1:
        return not width % columns
    return width > columns // 2 if len(tiling.parts) == 1 else -width % columns <= max(width // 8, 16)


def gated_unit(jobs: Sequence[Job], target: Target) -> Iterator[PersistentGemm]:
    """One GEMM for both products of a GEGLU or SwiGLU, so that the gate stays in registers."""
    match jobs:
        case [Convolution(is_gemm=True) as gate, Convolution(is_gemm=True) as value, *_]:
            (x, first, gating, _), (same, second, out, _) = gate.arguments, value.arguments
        case _:
            return
    gates = out.side and out.side.pointer == gating.pointer and not gating.side and private(gate, value)
    if target.name != "sm_90" or x != same or not gates or not _suits_tma(value) or gating.tf32:
        return
    (rows, columns, _), width = _GATED[0], value.width
    halves = np.zeros((2, round_up(width, columns // 2), first.pitch), first.pointer.array.dtype)
    halves[:, : len(first.pointer.array)] = first.pointer.array, second.pointer.array
    interleaved = halves.reshape(2, -1, columns // 2, first.pitch).swapaxes(0, 1).reshape(-1, first.pitch)
    both = replace(
        value,
        layers=gate.layers + value.layers,
        arguments=value.arguments._replace(
            weights=second._replace(pointer=Packed(interleaved)), out=out._replace(side=None)
        ),
        workload=lambda at: f"gated {value.workload(at)}",
    )
    gating = gating._replace(pointer=Packed(np.zeros(ALIGNMENT, gating.pointer.dtype)))
    cut = Boxes(rows, value.rows, rows)
    for tiling in _GATED:
        if not sets_flags(both) and (job := _tiled(both, cut, None, tiling, _STEP_BYTES, target, gating)):
            yield job


def _suits_tma(plain: Convolution) -> bool:
    storage, (x, weights, out, _), conv = plain.storage, plain.arguments, plain.layers[0]
    assert isinstance(conv, Conv)
    tensors: list[Image | Output | Rows] = [x, out, *([out.side] if out.side else [])]
    if conv.input in storage.space_to_depth or plain.itemsize > 2 or out.tf32:
        return False
    ports = [each for each in tensors if each.pointer.buffer in storage.ports]
    # A CUDA graph keeps its descriptors. A convolution with supplied weights is launched without one.
    if ports and not conv.supplied:
        return False
    if any(
        is_free(pitch := value_of(x.pitch)) or pitch * x.pointer.dtype.itemsize % ALIGNMENT for x in ports
    ):
        return False
    if plain.depth_bytes < _STEP_BYTES:
        return False
    tap = plain.tap_span * plain.itemsize
    if weights.groups > 1:
        return tap % _STEP_BYTES == 0 and out.width == weights.groups * weights.channels
    # Each wgmma has to sum the same products as in the portable kernel.
    return plain.window.taps == 1 or (tap % _WGMMA_BYTES == 0 and tap >= _STEP_BYTES // 2)


def _tiled(
    plain: Convolution,
    cut: Boxes,
    border: Packed | None,
    tiling: Tiling,
    step_bytes: int,
    target: Target,
    gate: Output | None = None,
) -> PersistentGemm | None:
    x, weights, out, _ = plain.arguments
    (rows, columns, row_tiles), piece, span = tiling, tiling.piece, plain.tap_span
    depth, pieces, consumers = step_bytes // plain.itemsize, columns // piece, max(row_tiles, 2)
    chunks = -(-span // depth)
    steps = chunks * plain.window.taps
    result_bytes = sum(dtype.itemsize for dtype in {each.pointer.dtype for each in (out, out.side or out)})
    # With few K steps the side input would arrive late, so it is loaded one tile ahead.
    sides = 0 if not out.side else 2 if steps <= _SHALLOW and result_bytes == 1 else 1
    slots = sides * pieces or (1 if rows * piece * result_bytes > _SMALL_PIECE_BYTES or gate else 2)
    vectors = len(out.epilogue.vectors) * (pieces - 1) + len((gate or out).epilogue.vectors)
    fixed_bytes = consumers * slots * rows * piece * result_bytes
    fixed_bytes += (consumers * vectors + 1) * piece * 4 + 512  # and the barriers
    stage_bytes = (rows * row_tiles + columns) * step_bytes
    stages = min((target.shared_bytes - fixed_bytes) // stage_bytes, _MOST_STAGES * _STEP_BYTES // step_bytes)
    if stages < _FEWEST_STAGES:
        return None
    whole_tiles = stages // steps * steps
    shape = len(weights.pointer.array), weights.pitch
    operands = GemmOperands(
        x=cut.of_input(x, depth),
        weights=tuple(TmaTensor(weights.pointer, shape, (weights.pitch,), (n, depth)) for n in tiling.parts),
        border=border,
        gate=gate,
        gated=gate is not None,
        border_pitch=border.array.shape[1] if border else 0,
        axes=cut.axes,
        leading=cut.leading,
        pixels=math.prod(cut.shape),
        across=-(-out.width // (columns // 2 if gate else columns)),
        phases=plain.phases,
        channels=weights.groups * weights.channels,
        group_width=weights.channels if weights.groups > 1 else 0,
        span=span,
        chunks=chunks,
        steps=steps,
        pieces=pieces,
        sides=sides,
        slots=slots,
        consumers=consumers,
        row_tiles=row_tiles,
    )
    side = out.side and out.side._replace(pointer=cut.of_output(out.side, piece))
    schedule = str(tiling) + " short" * (step_bytes < _STEP_BYTES)
    return PersistentGemm(
        kernel="tma_gemm.tma_gemm",
        storage=plain.storage,
        layers=plain.layers,
        arguments=GemmArguments(operands, out._replace(pointer=cut.of_output(out, piece), side=side)),
        rows=cut.images,
        workload=lambda at: f"tma gemm {schedule} {plain.workload(at)}",
        boxes=cut,
        tactic=Tactic(rows, columns, depth, stages=whole_tiles if whole_tiles >= _FEWEST_STAGES else stages),
        sm_count=target.sm_count,
    )
