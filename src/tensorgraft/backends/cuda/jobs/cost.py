"""The cost model: a kernel's time in cycles. The constants were fitted to timings on an H100.

A kernel is bound by the slowest of three things: the throughput of its busiest SM, the latency of the waves
of blocks on that SM, and DRAM bandwidth.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorgraft.backends.cuda.arguments import GemmOperands, Tactic
from tensorgraft.backends.cuda.targets import Target

CYCLES_A_MICROSECOND = 1750
LAUNCH = 1700
MEMORY_BYTES_A_CYCLE = 13  # these rates are for one SM
CACHE_BYTES_A_CYCLE = 110
TENSOR_BYTES_A_CYCLE = 4100  # rows times columns times bytes of depth
EXACT_BYTES_A_CYCLE = 300
NARROWEST_AT_FULL_RATE = 80
RESULTS_A_CYCLE = 11
SIDE_FACTOR = 1.3
UNPIPELINED_FACTOR = 1.9
EIGHT_WARP_FACTOR = 1.1  # their barriers stall both warpgroups
STEP = 90
BLOCK = 50
BLOCK_LATENCY = 1700
LOAD_LATENCY = 480
CYCLES_A_LOAD = 29
CYCLES_A_WINDOW_LOAD = 38
CYCLES_A_RESULT = 2
CHAIN_FACTOR = 0.85
THREE_BLOCKS, FOUR_BLOCKS = 168, 128  # registers per thread that let so many 4-warp blocks share an SM
TMA_GEMM_LAUNCH = 3500
TMA_GEMM_BYTES_A_CYCLE = 4280
TMA_LOAD_BYTES_A_CYCLE = 82
THROTTLING, L2_CONTENTION = 0.44, 0.4  # what a long kernel that keeps every SM busy adds to those two times
TMA_SHORT_STEP = 83  # for its mbarriers, which a step of 128 bytes hides
TMA_NARROWEST = 44  # columns; a narrower wgmma waits for its A operand from shared memory
TMA_EPILOGUE, TMA_PIECE, TMA_RESULTS_A_CYCLE = 640, 140, 20
SPLIT_K = 4.0  # microseconds for the second launch
PARTIAL_SUMS_A_MICROSECOND = 600_000
WARP_SPECIALISED_LAUNCH = 4000
MASK_TILE_FACTOR = 2.5  # for portable attention whose mask has a value for each score
TMA_ATTENTION_TILE = 1500
TMA_ATTENTION_STEP = 300  # the latency that two consumers do not hide, and three do
TMA_ATTENTION_MACS_A_CYCLE = 1400
SCORES_A_CYCLE = 8.5


@dataclass(frozen=True)
class Block:
    busy: float  # cycles for which it occupies its SM's busiest pipeline
    latency: float  # cycles from its start to its end, alone on the SM
    threads: int
    registers: float  # for each thread
    shared_bytes: int


def gemm(
    tactic: Tactic, columns: int, itemsize: int, depth: int, *, exact: bool, windowed: bool, side: bool
) -> Block:
    """A GEMM block with a tile of `columns` output channels and a K of `depth` elements."""
    rows, threads = tactic.rows, 32 * tactic.warps
    steps, step_bytes = -(-depth // tactic.depth), tactic.depth * itemsize
    rate = EXACT_BYTES_A_CYCLE if exact else TENSOR_BYTES_A_CYCLE
    multiply = rows * max(columns, NARROWEST_AT_FULL_RATE) * step_bytes / rate
    fetch = (rows + columns) * step_bytes / CACHE_BYTES_A_CYCLE
    issue: float = rows * (CYCLES_A_WINDOW_LOAD if windowed else CYCLES_A_LOAD) + columns * CYCLES_A_LOAD
    issue *= step_bytes / 16 / threads
    # With two stages, a step's loads cannot start until the previous MMA has ended.
    wait = LOAD_LATENCY / max(tactic.stages - 1, 1) + (multiply if tactic.stages == 2 else 0)
    if steps == 1:  # no pipeline: the tiles pass through registers
        issue, fetch = issue * UNPIPELINED_FACTOR, fetch * UNPIPELINED_FACTOR
    results = rows * columns * (SIDE_FACTOR if side else 1)
    busy = BLOCK + steps * (STEP + _slowest(multiply, fetch)) + results / RESULTS_A_CYCLE
    return Block(
        busy=busy * (EIGHT_WARP_FACTOR if tactic.warps == 8 else 1),
        latency=steps * _slowest(multiply, issue, wait) + results / threads * CYCLES_A_RESULT,
        threads=threads,
        registers=36 + rows * columns / threads * (1.45 if side else 1.3),
        shared_bytes=(rows + columns) * step_bytes * tactic.stages,
    )


def memory_bound(tactic: Tactic, results: int, loads: int, taps: int) -> Block:
    """An elementwise block that computes `results` values from `taps` inputs each, with `loads` loads."""
    threads = 32 * tactic.warps
    busy = BLOCK + (results * (3 + taps) + loads / 2) / 60
    return Block(busy, 3 * busy, threads, 32 + 1.5 * results / threads, 0)


def window(tactic: Tactic, itemsize: int, loads: int, taps: int) -> Block:
    """A pooling or depthwise block whose threads each make `loads` loads, for windows of `taps` values."""
    results = tactic.columns * tactic.depth
    busy = (
        BLOCK
        + loads * (2.4 + tactic.columns * itemsize)
        + results * (3.4 + taps * (0.6 if itemsize == 1 else 2.1))
    )
    return Block(busy, 1.2 * busy, tactic.rows, 32 + 1.5 * results, 0)


def strips(tactic: Tactic, lines: int, across: int, depth_bytes: int, finished: int, steps: int) -> Block:
    """A block of `jobs.strips`: a GEMM per window position, and `finished` epilogues of `steps` lines."""
    tile = tactic.rows * tactic.columns
    multiply = (
        lines * across * tactic.rows * max(tactic.columns, 40) * depth_bytes * 1.6 / TENSOR_BYTES_A_CYCLE
    )
    busy = BLOCK + multiply + finished * tile * (0.025 + 0.023 * steps)
    return Block(busy, 250 * lines + 0.9 * busy, 128, 104 + 2 * tactic.columns, tactic.columns * depth_bytes)


def prologue(tactic: Tactic, steps: int) -> Block:
    """A GEMM block that computes its A operand at each of its K `steps`."""
    operand, results = tactic.rows * tactic.depth, tactic.rows * tactic.columns
    busy = BLOCK + steps * operand / (5.5 if tactic.rows == 64 else 7.5) + results / RESULTS_A_CYCLE
    return Block(busy, steps * (500 + operand / 8), 128, 40 + (2 * operand + results) / 128, 0)


def sums(tactic: Tactic, turns: int) -> Block:
    """A block that sums bytes down its rows. Narrow rows waste sectors, and need more shuffles."""
    loaded = turns * tactic.depth * tactic.rows * max(tactic.columns, 32)
    busy = loaded / 64 + tactic.warps * (BLOCK + 2000 / tactic.columns + (100 if tactic.warps > 1 else 0))
    latency = turns * 50 * tactic.depth + (LOAD_LATENCY * turns if tactic.warps > 1 else -LOAD_LATENCY)
    return Block(busy, latency, 32 * tactic.warps, 64, 0)


def gated(tactic: Tactic, product: Tactic, depth: int) -> Block:
    """A squeeze-and-excitation block: it loads all the weights of the first GEMM, then scales its tile."""
    busy = 500 + depth * product.columns / 12 + tactic.rows * tactic.columns / RESULTS_A_CYCLE
    shared_bytes = (product.rows + product.columns) * product.depth * 2 * product.stages
    return Block(busy, LOAD_LATENCY + 0.8 * busy, 128, 100, shared_bytes)


def in_turn(parts: Sequence[Block], registers: float, shared_bytes: int) -> Block:
    """A block that runs these parts one after another."""
    busy, latency = sum(part.busy for part in parts), sum(part.latency for part in parts)
    return Block(busy * CHAIN_FACTOR, latency, parts[0].threads, registers, shared_bytes)


def microseconds(block: Block, blocks: int, traffic: int, target: Target) -> float:
    by_registers = 65536 // (block.threads * min(block.registers, 255))
    by_memory = (target.shared_bytes + 1024) // (block.shared_bytes + 1024)
    resident = max(1, min(by_registers, by_memory, 2048 // block.threads))
    each = -(-blocks // target.sm_count)
    rounds = (-(-each // resident) + max(each / resident, 1)) / 2
    memory = traffic / (MEMORY_BYTES_A_CYCLE * target.sm_count)
    cycles = _slowest(each * block.busy, rounds * (BLOCK_LATENCY + block.latency), memory)
    return (LAUNCH + cycles) / CYCLES_A_MICROSECOND


def tma_gemm(tactic: Tactic, operands: GemmOperands, tiles: int, traffic: int, target: Target) -> float:
    """Microseconds for the persistent TMA GEMM. In ping-pong an epilogue overlaps the next tile's MMAs."""
    itemsize, steps, row_tiles = operands.x.dtype.itemsize, operands.steps, operands.row_tiles
    columns = sum(max(part.tile[0], TMA_NARROWEST) for part in operands.weights)
    waves = -(-tiles // target.sm_count)
    busy, step_bytes = tiles / max(waves, 1) / target.sm_count, tactic.depth * itemsize
    multiply = row_tiles * tactic.rows * columns * step_bytes / TMA_GEMM_BYTES_A_CYCLE
    fetch = (row_tiles * tactic.rows + tactic.columns) * step_bytes / TMA_LOAD_BYTES_A_CYCLE
    step = max(multiply * (1 + THROTTLING * busy * waves / (waves + 1)), fetch * (1 + L2_CONTENTION * busy))
    step += TMA_SHORT_STEP * (step_bytes < 128)
    finish = TMA_EPILOGUE + TMA_PIECE * operands.pieces + tactic.rows * tactic.columns / TMA_RESULTS_A_CYCLE
    tile = steps * step + finish / 2 if row_tiles > 1 else _slowest(steps * step, finish / 2)
    memory = traffic / (MEMORY_BYTES_A_CYCLE * target.sm_count)
    return (
        TMA_GEMM_LAUNCH + finish / min(row_tiles, 2) + _slowest(waves * tile, memory)
    ) / CYCLES_A_MICROSECOND


def split_k(rows: int, columns: int, steps: float, parts: int, target: Target) -> float:
    """Microseconds for a GEMM whose K `steps` of 128 bytes are in so many parts, at its best tile size."""
    waves = -(-rows // 128) * -(-columns // 128) * parts / target.sm_count
    # On the SMs that 128x128 tiles would leave idle, smaller ones take less.
    step = 0.3 * math.ceil(waves) if waves > 1 / 2 else 0.22 if waves > 1 / 8 else 0.135
    adding = SPLIT_K + parts * rows * columns / PARTIAL_SUMS_A_MICROSECOND
    return steps / parts * step + (adding if parts > 1 else 0)


def partial_tile(filled: float) -> float:
    """An attention tile's time as a share of a full one's, if only this share of its consumers work."""
    return 0.25 + 0.75 * filled


def uneven_waves(full: int, partial: int, share: float, target: Target) -> float:
    """The busiest SM's time in full tiles, where partial ones of this `share` of the time come last."""
    whole = -(-full // target.sm_count)
    return max(whole, (full + partial * share) / target.sm_count + share / 2, share)


def tma_attention(
    tactic: Tactic, steps: int, depth: int, masked: bool, waves: float, traffic: int, target: Target
) -> float:
    """Microseconds for FlashAttention-3, whose steps are bound by their wgmma or by their softmax."""
    scores = tactic.rows * tactic.depth
    multiply = scores * (depth + tactic.columns) / TMA_ATTENTION_MACS_A_CYCLE
    step = max(multiply, scores * (2 if masked else 1) / SCORES_A_CYCLE)
    step += TMA_ATTENTION_STEP * (tactic.rows == 128 and multiply < step)
    memory = traffic / (MEMORY_BYTES_A_CYCLE * target.sm_count)
    cycles = _slowest(waves * (TMA_ATTENTION_TILE + steps * step), memory)
    return (TMA_GEMM_LAUNCH + cycles) / CYCLES_A_MICROSECOND


def warp_specialised_tile(*, groups: int, steps: int, products: int, loaded: int, finished: int) -> int:
    """Cycles for one tile, whose warpgroups each multiply, load and finish these numbers of fragments."""
    return 285 * steps + groups * (40 * products + 32 * loaded + 245 * finished)


def warp_specialised(tile: int, tiles: int, traffic: int, target: Target) -> float:
    """Microseconds for the persistent warp-specialised convolution, at `tile` cycles for each tile."""
    memory = traffic / (MEMORY_BYTES_A_CYCLE * target.sm_count)
    return (
        WARP_SPECIALISED_LAUNCH + _slowest(-(-tiles // target.sm_count) * tile, memory)
    ) / CYCLES_A_MICROSECOND


def _slowest(*times: float) -> float:
    """A little more than the longest, since nothing overlaps perfectly."""
    return float(sum(time**3 for time in times) ** (1 / 3))
