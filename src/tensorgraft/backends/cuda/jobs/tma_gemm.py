"""The job of the persistent TMA GEMM, for Hopper (sm_90). It takes convolutions too, as implicit GEMMs."""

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

# The rows and columns of one consumer warpgroup, whose registers hold no more than 128x128 accumulators.
_TILES = (128, 128), (128, 64), (256, 64)
_SCHEDULES = {1: "ping-pong", 2: "cooperative"}  # by the row tiles that share weights
_MOST_ROWS = 256  # of a block
_STEP_BYTES = 128  # the widest swizzle
_WGMMA_BYTES = 32  # of K in one instruction
_FEWEST_STAGES, _MOST_STAGES = 3, 8
_SHALLOW = 4  # steps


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
    takes_packed: ClassVar[bool] = True

    def tactics(self, target: Target) -> list[Tactic]:
        return [self.tactic]

    def grid(self, tactic: Tactic) -> Grid:
        operands = self.arguments.operands
        return Grid(self.boxes.count, operands.row_tiles, operands.across * operands.phases, self.sm_count)

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        operands, traffic = self.arguments.operands, evaluate(self.traffic, at)
        tiles = self.tile_count(tactic, at)
        return cost.tma_gemm(
            tactic, operands.x.dtype.itemsize, operands.steps, operands.row_tiles, tiles, traffic, target
        )


def tma_gemm(plain: Job, target: Target) -> Iterator[PersistentGemm]:
    """The TMA GEMM for the same layer in each tiling that suits it."""
    if target.name != "sm_90" or not isinstance(plain, Convolution) or not _suits_tma(plain):
        return
    # Where the last step of each tap would be half empty, shorter steps waste less.
    spare = -plain.tap_span * plain.itemsize % _STEP_BYTES
    steps = (_STEP_BYTES, _STEP_BYTES // 2) if spare >= _STEP_BYTES // 2 else (_STEP_BYTES,)
    cuts = {rows: cut for rows in dict(_TILES) if (cut := boxes(plain, rows))}
    border = next((corrections(plain, cut) for cut in cuts.values()), None)  # the same for any box
    for (rows, columns), row_tiles, step_bytes in product(_TILES, _SCHEDULES, steps):
        fills = (
            plain.width > columns // 2 if plain.arguments.weights.groups == 1 else not plain.width % columns
        )
        # A tall tile loads more than a square one, so it only pays where that would have empty columns.
        too_tall = rows == _MOST_ROWS and (row_tiles > 1 or -plain.width % (2 * columns) < columns)
        if fills and not too_tall and rows in cuts:
            tile = Tactic(rows, columns, step_bytes // plain.itemsize)
            if job := _tiled(plain, cuts[rows], border, tile, row_tiles, target):
                yield job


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
    (rows, columns), width = _TILES[0], value.width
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
    tile, cut = Tactic(rows, columns, _STEP_BYTES // value.itemsize), Boxes(rows, value.rows, rows)
    for row_tiles in _SCHEDULES:
        if not sets_flags(both) and (job := _tiled(both, cut, None, tile, row_tiles, target, gating)):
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
    tile: Tactic,
    row_tiles: int,
    target: Target,
    gate: Output | None = None,
) -> PersistentGemm | None:
    x, weights, out, _ = plain.arguments
    (rows, columns, depth, *_), span = tile, plain.tap_span
    step_bytes = depth * plain.itemsize
    chunks = -(-span // depth)
    steps = chunks * plain.window.taps
    result_bytes = sum(dtype.itemsize for dtype in {each.pointer.dtype for each in (out, out.side or out)})
    # With few K steps the side input would arrive late, so it is loaded one tile ahead.
    sides = 0 if not out.side else 2 if steps <= _SHALLOW and result_bytes == 1 else 1
    fixed_bytes = 2 * rows * (sides * columns or columns // 2) * result_bytes
    vectors = len(out.epilogue.vectors) + len((gate or out).epilogue.vectors)
    fixed_bytes += (2 * vectors + 1) * (columns // 2) * 4 + 512  # and the barriers
    stage_bytes = (rows * row_tiles + columns) * step_bytes
    stages = min((target.shared_bytes - fixed_bytes) // stage_bytes, _MOST_STAGES * _STEP_BYTES // step_bytes)
    if stages < _FEWEST_STAGES:
        return None
    whole_tiles = stages // steps * steps
    shape = len(weights.pointer.array), weights.pitch
    operands = GemmOperands(
        x=cut.of_input(x, depth),
        weights=TmaTensor(weights.pointer, shape, (weights.pitch,), (columns, depth)),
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
        sides=sides,
        row_tiles=row_tiles,
    )
    side = out.side and out.side._replace(pointer=cut.of_output(out.side, columns // 2))
    schedule = f"{_SCHEDULES[row_tiles]} {rows}x{columns}" + " short" * (step_bytes < _STEP_BYTES)
    return PersistentGemm(
        kernel="tma_gemm.tma_gemm",
        storage=plain.storage,
        layers=plain.layers,
        arguments=GemmArguments(operands, out._replace(pointer=cut.of_output(out, columns // 2), side=side)),
        rows=cut.images,
        workload=lambda at: f"tma gemm {schedule} {plain.workload(at)}",
        boxes=cut,
        tactic=tile._replace(stages=whole_tiles if whole_tiles >= _FEWEST_STAGES else stages),
        sm_count=target.sm_count,
    )
