"""Plain matrix products on Hopper's copy engine."""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorgraft.backends.cuda.arguments import (
    Copies,
    Image,
    Output,
    Rows,
    Supplied,
    Tactic,
    Tiled,
    tiled,
    value_of,
)
from tensorgraft.backends.cuda.jobs import cost
from tensorgraft.backends.cuda.jobs.convolutions import Convolution
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.targets import Target

_TILE = 128, 128  # smaller ones wait for the cache, and a larger one has too few registers
_STEP_BYTES = 128
_MOST_STAGES = 6
_SHALLOW = 4  # steps


@dataclass(frozen=True, eq=False, kw_only=True)
class Resident(Job):
    arguments: tuple[Copies, Output]
    tactic: Tactic
    processors: int

    def tactics(self, target: Target) -> list[Tactic]:
        return [self.tactic]

    def grid(self, tactic: Tactic) -> Grid:
        across = -(-self.arguments[1].width // tactic.columns)
        return Grid(value_of(self.rows), tactic.rows, across, most=self.processors)

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        copies, out = self.arguments
        tiles = self.grid(tactic).tiles(batch)
        return cost.resident(tactic, copies.steps, out.side is not None, tiles, self.traffic * batch, target)


def product(plain: Job, target: Target) -> Iterator[Resident]:
    """The same work, if it is a matrix product between tensors in the arena that is wide and deep enough."""
    if target.name != "sm_90" or plain.storage.flexible or not isinstance(plain, Convolution):
        return
    rows, columns = _TILE
    storage, (x, weights, out, cells) = plain.storage, plain.arguments
    tensors: list[Image | Output | Rows] = [x, out, *([out.side] if out.side else [])]
    if not x.direct or cells or weights.groups > 1 or isinstance(weights.pointer, Supplied):
        return
    if any(each.pointer.buffer in storage.ports or each.pointer.dtype.itemsize > 2 for each in tensors):
        return
    if plain.width <= columns // 2 or plain.depth_bytes < _STEP_BYTES or out.epilogue.supplied:
        return
    depth, height, half = _STEP_BYTES // plain.itemsize, value_of(plain.rows), (rows, columns // 2)
    steps = -(-weights.pitch // depth)
    result_bytes = sum(dtype.itemsize for dtype in {each.pointer.dtype for each in tensors[1:]})
    # A shallow product ends before its side input could arrive, so that is fetched a tile ahead.
    sides = 0 if not out.side else 2 if steps <= _SHALLOW and result_bytes == 1 else 1
    fixed_bytes = 2 * rows * (sides * columns or columns // 2) * result_bytes
    fixed_bytes += (2 * len(out.epilogue.vectors) + 1) * columns * 4 + 256  # and the barriers
    stages = min((target.shared_bytes - fixed_bytes) // ((rows + columns) * _STEP_BYTES), _MOST_STAGES)
    whole_tiles = stages // steps * steps
    matrix = Tiled(weights.pointer, weights.channels, weights.pitch, weights.pitch, (columns, depth))
    copies = Copies(tiled(x, height, (rows, depth)), matrix, steps, sides)
    side = out.side and out.side._replace(pointer=tiled(out.side, height, half))
    yield Resident(
        kernel="hopper.product",
        storage=storage,
        layers=plain.layers,
        arguments=(copies, out._replace(pointer=tiled(out, height, half), side=side)),
        rows=plain.rows,
        shape=f"resident {plain.shape}",
        tactic=Tactic(rows, columns, depth, 4, whole_tiles if whole_tiles >= 3 else stages),
        processors=target.processors,
    )
