"""The persistent kernel for the steps of an LSTM, a GRU or an RNN.

A block owns some hidden units of some sequences in one direction, and keeps their states in registers. The
blocks that share those sequences pass each step's hidden state through global memory, and meet at a barrier.
They are consecutive in the grid and fewer than the SMs, so they are resident together.
"""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import BARRIER_FLAGS, Recurrence, Rows, Run, Tactic
from tensorgraft.backends.cuda.kernels.numbers import maximum, minimum, multiply_add, narrow, real, widen
from tensorgraft.backends.cuda.kernels.tiles import await_inputs, block_number

FLAGS = tl.constexpr(BARRIER_FLAGS)


@triton.jit
def arrive(flags: tl.tensor, part: tl.tensor, parts: tl.constexpr, count: tl.tensor) -> None:
    """Publish this block's stores, and that it has arrived `count` times.

    Each block has a flag of its own. With one counter, timing the kernel on uncleared memory could hang.
    """
    tl.debug_barrier()
    if parts > 1:
        tl.atomic_xchg(flags + part, count, sem="release", scope="gpu")


@triton.jit
def wait(flags: tl.tensor, parts: tl.constexpr, count: tl.tensor) -> None:
    """Spin until every block has arrived `count` times."""
    if parts > 1:
        each = flags + tl.minimum(tl.arange(0, FLAGS), parts - 1)
        least = count - 1
        while least < count:
            seen = tl.inline_asm_elementwise(
                "ld.acquire.gpu.b32 $0, [$1];", "=r,l", [each], tl.int32, False, 1
            )
            least = tl.min(seen)
        tl.debug_barrier()


@triton.jit
def activate(value: tl.tensor, function: tl.constexpr, clip: tl.constexpr) -> tl.tensor:
    if clip is not None:
        value = minimum(maximum(value, real(-clip)), real(clip))
    if function == "Sigmoid":
        value = tl.sigmoid(value)
    elif function == "Tanh":
        value = 2 * tl.sigmoid(2 * value) - 1
    else:
        value = maximum(value, real(0.0))
    return value


@triton.jit
def products(
    x: Recurrence, state: tl.tensor, active: tl.tensor, weights: tl.tensor, first: tl.constexpr,
    count: tl.constexpr, tactic: Tactic,
) -> tl.tuple:  # fmt: skip
    """The rows at `state` times the weights of `count` gates, from gate `first`."""
    totals = ()  # type: tuple[tl.tensor, ...]
    for _ in tl.static_range(count):
        totals += (tl.zeros((tactic.rows, tactic.columns), tl.float32),)
    for start in range(0, x.units, tactic.depth):
        k = start + tl.arange(0, tactic.depth)
        h = tl.load(state + k[None, :], active & (k < x.units)[None, :], 0.0, cache_modifier=".cg")
        h = narrow(h, x.weights.dtype.element_ty, False)
        updated = ()  # type: tuple[tl.tensor, ...]
        for gate in tl.static_range(count):
            tile = tl.load(weights + ((first + gate) * x.padded * x.padded + k[:, None]))
            updated += (multiply_add(h, tile, totals[gate], False),)
        totals = updated
    return totals


@triton.jit
def initial(state: Rows, row: tl.tensor, unit: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value = tl.zeros(mask.shape, tl.float32)
    if state is not None:
        value = widen(tl.load(state.pointer + (row * state.pitch + unit), mask, 0.0))
    return value


@triton.jit
def recurrence(x: Recurrence, sequences: tl.tensor, tactic: Tactic, run: Run) -> None:
    parts: tl.constexpr = (x.units + tactic.columns - 1) // tactic.columns
    two_phases: tl.constexpr = x.cell == "GRU" and x.vectors is None
    block = block_number(run)
    part, direction = block % parts, block // parts % x.directions
    first = block // (parts * x.directions) * tactic.rows
    sequence = first + tl.arange(0, tactic.rows)[:, None]
    unit = part * tactic.columns + tl.arange(0, tactic.columns)[None, :]
    exists = sequence < sequences * run.batch
    mine = exists & (unit < x.units)
    flags = x.flags + (first * x.directions + direction) * FLAGS
    weights = x.weights + (direction * x.gates * x.padded + unit) * x.padded
    vectors = ()  # type: tuple[tl.tensor, ...]
    if x.vectors is not None:
        for number in tl.static_range(3 if x.cell == "LSTM" else 1):
            vectors += (tl.load(x.vectors + ((number * x.directions + direction) * x.padded + unit)),)
    await_inputs(run)

    length = tl.where(exists, x.steps, 0)
    if x.lengths is not None:
        length = tl.minimum(tl.load(x.lengths + sequence, exists, 0).to(tl.int32), length)
    h = initial(x.hidden, sequence * x.directions + direction, unit, mine)
    c = initial(x.memory, sequence * x.directions + direction, unit, mine)
    history = x.out.pointer + (sequence * (x.steps + x.states) * x.out.pitch + direction * x.units)
    # The row of the final hidden state holds the initial one until then, and the next row is a GRU's scratch.
    final = history + x.steps * x.out.pitch
    tl.store(final + unit, h, mine)
    arrivals = block * 0 + 1
    arrive(flags, part, parts, arrivals)
    previous = length * 0 + x.steps
    for step in range(x.steps):
        active = step < length
        place = tl.where(active & (direction >= x.forward), length - 1 - step, step)
        at = (
            x.inputs.pointer
            + (sequence * x.steps + place) * x.inputs.pitch
            + (direction * x.gates * x.units + unit)
        )
        given = ()  # type: tuple[tl.tensor, ...]
        for gate in tl.static_range(x.gates):
            given += (tl.load(at + gate * x.units, mine & active, 0.0),)
        wait(flags, parts, arrivals)
        sums = products(
            x, history + previous * x.out.pitch, active, weights, 0, 2 if two_phases else x.gates, tactic
        )
        if x.cell == "RNN":
            new = activate(widen(given[0]) + sums[0], x.gate_function, x.clip)
        elif x.cell == "GRU":
            update = activate(widen(given[0]) + sums[0], x.gate_function, x.clip)
            reset = activate(widen(given[1]) + sums[1], x.gate_function, x.clip)
            if two_phases:
                tl.store(final + x.out.pitch + unit, reset * h, mine)
                arrivals += 1
                arrive(flags, part, parts, arrivals)
                wait(flags, parts, arrivals)
                candidate = products(x, final + x.out.pitch, active, weights, 2, 1, tactic)[0]
            else:
                candidate = reset * (sums[2] + vectors[0])
            candidate = activate(widen(given[2]) + candidate, x.candidate_function, x.clip)
            new = (1 - update) * candidate + update * h
        else:
            enter, leave = widen(given[0]) + sums[0], widen(given[1]) + sums[1]
            keep = widen(given[2]) + sums[2]
            if x.vectors is not None:
                enter, keep = enter + vectors[0] * c, keep + vectors[2] * c
            candidate = activate(widen(given[3]) + sums[3], x.candidate_function, x.clip)
            kept = activate(keep, x.gate_function, x.clip) * c
            c = tl.where(active, kept + activate(enter, x.gate_function, x.clip) * candidate, c)
            if x.vectors is not None:
                leave += vectors[1] * c
            new = activate(leave, x.gate_function, x.clip) * activate(c, x.output_function, None)
        h = tl.where(active, new, h)
        tl.store(history + place * x.out.pitch + unit, tl.where(active, new, 0.0), mine)
        previous = place
        arrivals += 1
        arrive(flags, part, parts, arrivals)
    wait(flags, parts, arrivals)
    tl.store(final + unit, tl.where(length > 0, h, 0.0), mine)
    if x.states == 2:
        tl.store(final + x.out.pitch + unit, tl.where(length > 0, c, 0.0), mine)
