"""The persistent kernel for the steps of an LSTM, a GRU or an RNN.

A block owns some hidden units of some sequences in one direction, and keeps their states in registers. The
blocks that share those sequences all-gather each step's hidden state through global memory. As in NCCL's LL
protocol, each word holds a value in its lower half and the number of its round in the upper, so readers spin
on the data itself and need no fence. Rounds alternate between two buffers, since no block can get more than
one round ahead. The blocks are consecutive in the grid and fewer than the SMs, so they are resident together.
"""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Recurrence, Rows, Run, Tactic
from tensorgraft.backends.cuda.kernels.numbers import maximum, minimum, multiply_add, narrow, real, widen
from tensorgraft.backends.cuda.kernels.tiles import await_inputs, block_number


@triton.jit
def tag(x: Recurrence, number: tl.tensor) -> tl.tensor:
    return number.to(x.exchange.dtype.element_ty) << x.weights.dtype.element_ty.primitive_bitwidth


@triton.jit
def send(x: Recurrence, at: tl.tensor, value: tl.tensor, mine: tl.tensor, number: tl.tensor) -> None:
    """Publish this block's part of round `number`, in the type that it is multiplied in."""
    dtype: tl.constexpr = x.weights.dtype.element_ty
    bits = narrow(value, dtype, False).to(tl.uint32 if dtype == tl.float32 else tl.uint16, bitcast=True)
    word = tag(x, number) | bits.to(x.exchange.dtype.element_ty)
    tl.store(at + number % 2 * x.padded, word, mine, cache_modifier=".cg")


@triton.jit
def poll(x: Recurrence, rows: tl.tensor, exists: tl.tensor, k: tl.tensor, number: tl.tensor) -> tl.tuple:
    """The words of units `k`, and whether any is from before round `number`.

    A later round counts as arrived, or timing the kernel on uncleared memory could hang.
    """
    wanted = tag(x, number)
    words = tl.load(rows + number % 2 * x.padded + k, exists & (k < x.units), wanted, volatile=True)
    return words, tl.min(words - wanted) < 0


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
def load_weights(x: Recurrence, weights: tl.tensor, gate: tl.constexpr, k: tl.tensor) -> tl.tensor:
    return tl.load(weights + (gate * x.padded * x.padded + k[:, None]))


@triton.jit
def as_factor(x: Recurrence, words: tl.tensor) -> tl.tensor:
    dtype: tl.constexpr = x.weights.dtype.element_ty
    return words.to(tl.int32 if dtype == tl.float32 else tl.int16).to(dtype, bitcast=True)


@triton.jit
def products(
    x: Recurrence, rows: tl.tensor, exists: tl.tensor, number: tl.tensor, weights: tl.tensor, held: tl.tuple,
    first: tl.constexpr, count: tl.constexpr, tactic: Tactic,
) -> tl.tuple:  # fmt: skip
    """The state of round `number` times the weights of `count` gates, from gate `first`."""
    zeros = tl.zeros((tactic.rows, tactic.columns), tl.float32)
    totals = ()  # type: tuple[tl.tensor, ...]
    if tactic.preload:
        words, late = tl.zeros((tactic.rows, tactic.depth), x.exchange.dtype.element_ty), number > 0
        while late:
            words, late = poll(x, rows, exists, tl.arange(0, tactic.depth)[None, :], number)
        h = as_factor(x, words)
        for gate in tl.static_range(first, first + count):
            totals += (multiply_add(h, held[gate], zeros, False),)
    else:
        # The wait comes first, since a spin inside the K loop would keep it from being pipelined.
        piece: tl.constexpr = min(x.padded, 256)
        arrived = number * 0
        while arrived < x.units:
            late = poll(x, rows, exists, arrived + tl.arange(0, piece)[None, :], number)[1]
            arrived += tl.where(late, 0, piece)
        for _ in tl.static_range(count):
            totals += (zeros,)
        for start in range(0, x.units, tactic.depth):
            k = start + tl.arange(0, tactic.depth)
            at, mask = rows + number % 2 * x.padded + k[None, :], exists & (k < x.units)[None, :]
            h = as_factor(x, tl.load(at, mask, 0, cache_modifier=".cg"))
            updated = ()  # type: tuple[tl.tensor, ...]
            for gate in tl.static_range(count):
                updated += (multiply_add(h, load_weights(x, weights, first + gate, k), totals[gate], False),)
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
    shared = x.exchange + (sequence * x.directions + direction) * (2 * x.padded)
    weights = x.weights + (direction * x.gates * x.padded + unit) * x.padded
    vectors = ()  # type: tuple[tl.tensor, ...]
    if x.vectors is not None:
        for number in tl.static_range(3 if x.cell == "LSTM" else 1):
            vectors += (tl.load(x.vectors + ((number * x.directions + direction) * x.padded + unit)),)
    held = ()  # type: tuple[tl.tensor, ...]
    for gate in tl.static_range(x.gates if tactic.preload else 0):
        held += (load_weights(x, weights, gate, tl.arange(0, tactic.depth)),)
    await_inputs(run)

    length = tl.where(exists, x.steps, 0)
    if x.lengths is not None:
        length = tl.minimum(tl.load(x.lengths + sequence, exists, 0).to(tl.int32), length)
    h = initial(x.hidden, sequence * x.directions + direction, unit, mine)
    c = initial(x.memory, sequence * x.directions + direction, unit, mine)
    history = x.out.pointer + (sequence * (x.steps + x.states) * x.out.pitch + direction * x.units)
    number = block * 0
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
        number += 1
        send(x, shared + unit, h, mine, number)
        sums = products(x, shared, exists, number, weights, held, 0, 2 if two_phases else x.gates, tactic)
        if x.cell == "RNN":
            new = activate(widen(given[0]) + sums[0], x.gate_function, x.clip)
        elif x.cell == "GRU":
            update = activate(widen(given[0]) + sums[0], x.gate_function, x.clip)
            reset = activate(widen(given[1]) + sums[1], x.gate_function, x.clip)
            if two_phases:
                number += 1
                send(x, shared + unit, reset * h, mine, number)
                candidate = products(x, shared, exists, number, weights, held, 2, 1, tactic)[0]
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
    final = history + x.steps * x.out.pitch
    tl.store(final + unit, tl.where(length > 0, h, 0.0), mine)
    if x.states == 2:
        tl.store(final + x.out.pitch + unit, tl.where(length > 0, c, 0.0), mine)
