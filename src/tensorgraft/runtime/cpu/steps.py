"""A plan at one call's sizes, as the steps that the scheduler reads: which thread may take which part."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tensorgraft.runtime.cpu.scheduler import Base, Slices, Step
from tensorgraft.runtime.plan import Grid, Launch, Plan, Point, Pointer, Sizes, resolve
from tensorgraft.shapes.dim import BATCH

PAGE = 4096
_BASES = {"weights": Base.WEIGHTS, "expanded": Base.EXPANDED, "arena": Base.ARENA, "fault": Base.FAULT}
_PART_CYCLES = 1500  # what it costs to hand a part to another core, and to wait for it
_STEALABLE_CYCLES = 600_000  # a thread's share is cut into parts of at least this, so that others can help
_MOST_PARTS_EACH = 4
_SLICE_CYCLES = 100_000  # the least in a slice of the batch
_WEIGHT_SHARE = 0.15  # of a slice's time that may go to reading the weights once more


@dataclass(frozen=True)
class Steps:
    records: NDArray[np.int64]  # a row for each step
    arena_bytes: int
    scratch_bytes: int  # for each thread
    kept: tuple[object, ...]  # what the records point to

    @cached_property
    def address(self) -> int:
        return int(self.records.ctypes.data)

    @cached_property
    def parallel(self) -> bool:
        return bool((self.records[:, Step.ROW_PARTS :] > 1).any())


def for_call(plan: Plan, kernels: Mapping[str, int], slices: int, point: Point, threads: int) -> Steps:
    """Where the batch is large enough, each thread runs whole slices of it, which stay in its cache.

    The threads then share each step for the samples that are left.
    """
    position = plan.symbols.index(BATCH) if plan.separate_samples else None
    if position is None or (batch := point[position]) < max(threads, 2):
        return layered(plan, kernels, plan.sizes(point), threads)

    def sizes(samples: int) -> Sizes:
        return plan.sizes((*point[:position], samples, *point[position + 1 :]))

    wanted = _samples_in_a_slice(plan, sizes(1))
    samples = min(wanted, batch // threads)
    count = batch // (samples * threads) * threads
    if count < 2 or (samples < wanted and _is_weight_bound(plan, sizes(samples))):
        return layered(plan, kernels, sizes(batch), threads)
    inner = layered(plan, kernels, sizes(samples), 1)
    strides = [
        (math.prod(port.shape_at(sizes(2))) - math.prod(port.shape_at(sizes(1))))
        * np.dtype(port.dtype).itemsize
        for port in plan.inputs + plan.outputs
    ]
    bases = Base.PORTS + len(strides)
    fields = {
        Slices.STEPS: inner.address,
        Slices.COUNT: len(inner.records),
        Slices.BASES: bases,
        Slices.HEADER_BYTES: _in_pages(8 * bases),
        Slices.ARENA_BYTES: inner.arena_bytes,
    }
    arguments = np.array(
        [*map(fields.get, Slices), *[0] * Base.PORTS, *(samples * s for s in strides)], np.int64
    )
    records = np.array([[slices, arguments.ctypes.data, count, 1, count if threads > 1 else 1, 1]], np.int64)
    scratch = fields[Slices.HEADER_BYTES] + inner.arena_bytes + inner.scratch_bytes
    if not (left := batch - count * samples):
        return Steps(records, 0, scratch, (inner, arguments))
    rest = layered(plan, kernels, sizes(left), threads, [count * samples * stride for stride in strides])
    records = np.concatenate([records, rest.records])
    return Steps(records, rest.arena_bytes, max(scratch, rest.scratch_bytes), (inner, arguments, rest))


def layered(
    plan: Plan, kernels: Mapping[str, int], sizes: Sizes, threads: int, skipped: Sequence[int] = ()
) -> Steps:
    """A step for each launch. `skipped` are the bytes at the start of each port that are not for these."""
    (schedule,), pairs, rows, scratch = plan.schedules, list[int](), [], 0
    for launch in schedule.launches:
        grid = grid_at(launch, sizes)
        rows.append((kernels[launch.kernel], 8 * len(pairs), grid.rows, grid.columns, *_parts(grid, threads)))
        scratch = max(scratch, grid.scratch_bytes)
        for argument in launch.arguments:
            if not isinstance(argument, Pointer):
                assert isinstance(argument, int)
                pairs += Base.ZERO, resolve(argument, sizes)
            elif argument.space == "port":
                pairs += Base.PORTS + argument.offset, skipped[argument.offset] if skipped else 0
            else:
                pairs += _BASES[argument.space], resolve(argument.offset, sizes)
    records, arguments = np.array(rows, np.int64).reshape(-1, len(Step)), np.array(pairs, np.int64)
    records[:, Step.ARGUMENTS] += arguments.ctypes.data
    return Steps(records, _in_pages(resolve(schedule.arena_bytes, sizes)), _in_pages(scratch), (arguments,))


def grid_at(launch: Launch, sizes: Sizes) -> Grid:
    assert launch.grid is not None
    return Grid(*(resolve(number, sizes) for number in vars(launch.grid).values()))


def _cycles(grid: Grid, row_parts: int = 1, column_parts: int = 1) -> int:
    """Of the largest part."""
    rows = _largest(grid.rows, row_parts, grid.row_slack)
    columns = _largest(grid.columns, column_parts, grid.column_slack)
    return int(rows * grid.row_cycles + columns * (grid.column_cycles + rows * grid.cell_cycles))


def _largest(count: int, parts: int, slack: int) -> float:
    """The last part has the most rows or columns, and the one that is not full."""
    last = -(-count // parts)
    return max(last - slack / 100, -(-(count - last) // max(parts - 1, 1)))


def _parts(grid: Grid, threads: int) -> tuple[int, int]:
    """Along the rows and along the columns."""
    whole = _cycles(grid)
    if threads == 1 or whole < 4 * _PART_CYCLES or not grid.rows * grid.columns:
        return 1, 1
    used = min(threads, whole // (2 * _PART_CYCLES))
    ways = {(min(used // across, grid.rows), across) for across in range(1, min(used, grid.columns) + 1)}
    down, across = min(ways, key=lambda way: (_cycles(grid, *way), way[1]))
    share = _cycles(grid, down, across)
    for more in range(min(share // _STEALABLE_CYCLES, _MOST_PARTS_EACH), 1, -1):
        for way in ((down * more, across), (down, across * more)):
            if more * _cycles(grid, *way) < 1.02 * share:
                return way
    return down, across


def _weight_cycles(plan: Plan, sizes: Sizes) -> tuple[int, int]:
    """The cycles that a slice takes whatever its samples, and the rest."""
    grids = [grid_at(launch, sizes) for launch in plan.schedules[0].launches]
    fixed = sum(grid.columns * grid.column_cycles for grid in grids)
    return fixed, max(sum(map(_cycles, grids)) - fixed, 1)


def _samples_in_a_slice(plan: Plan, one: Sizes) -> int:
    fixed, each = _weight_cycles(plan, one)
    return max(int(fixed / _WEIGHT_SHARE) // each, _SLICE_CYCLES // each, 1)


def _is_weight_bound(plan: Plan, sizes: Sizes) -> bool:
    """Whether the threads had better share the weights between them than the samples."""
    fixed, rest = _weight_cycles(plan, sizes)
    return fixed > 2 * _WEIGHT_SHARE * rest or rest < 4 * _PART_CYCLES


def _in_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE
