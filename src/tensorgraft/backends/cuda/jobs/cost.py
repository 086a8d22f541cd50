"""A model of a kernel's time. The rates are an H100's; only their ratios matter."""

from collections.abc import Sequence
from dataclasses import dataclass

from tensorgraft.backends.cuda.arguments import Tactic
from tensorgraft.backends.cuda.targets import Target

CYCLES_A_MICROSECOND = 1750
LAUNCH_CYCLES = 3000
MEMORY_BYTES_A_CYCLE = 12  # for each processor


@dataclass(frozen=True)
class Block:
    """What one block asks of its processor."""

    busy: float  # cycles for which it holds the processor's scarcest unit
    waiting: float  # cycles that other blocks on the processor can use
    threads: int
    registers: int  # for each thread
    shared_bytes: int


def product(
    tactic: Tactic,
    columns: int,
    *,
    step_bytes: int,
    depth_bytes: int,
    exact: bool,
    windowed: bool,
    side: bool,
) -> Block:
    steps, threads = -(-depth_bytes // step_bytes), 32 * tactic.warps
    multiply = tactic.rows * max(columns, 48) * step_bytes / (300 if exact else 3700)
    load = (tactic.rows + columns) * step_bytes / 45
    finish = tactic.rows * columns / (9 if side else 16)
    return Block(
        busy=steps * (max(multiply, load) + 30) + finish,
        waiting=1200 + steps * (80 + max(0, 700 / max(tactic.stages - 1.5, 0.6) - max(multiply, load))),
        threads=threads,
        registers=int(tactic.rows * columns / threads * (1.5 if side else 1.2)) + 50,
        shared_bytes=(tactic.rows + columns) * step_bytes * tactic.stages,
    )


def in_turn(parts: Sequence[Block]) -> Block:
    return Block(
        busy=sum(part.busy for part in parts),
        waiting=sum(part.waiting for part in parts) / 2,
        threads=parts[0].threads,
        registers=max(parts[0].registers, parts[1].registers + parts[-1].registers - 50),
        shared_bytes=max(part.shared_bytes for part in parts),
    )


def microseconds(block: Block, blocks: int, traffic: int, target: Target) -> float:
    by_registers = 65536 // (block.threads * min(block.registers, 255))
    resident = max(
        1, min(by_registers, target.shared_bytes // (block.shared_bytes + 1024), 2048 // block.threads)
    )
    each = -(-blocks // target.processors)
    compute = each * block.busy + -(-each // resident) * block.waiting
    memory = traffic / (MEMORY_BYTES_A_CYCLE * target.processors)
    return (LAUNCH_CYCLES + (compute**3 + memory**3) ** (1 / 3)) / CYCLES_A_MICROSECOND  # type: ignore[no-any-return]
