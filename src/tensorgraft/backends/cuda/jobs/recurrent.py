"""The job of the persistent kernel for an LSTM, a GRU or an RNN."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorgraft.backends.cuda.arguments import Packed, Recurrence, Tactic, value_of
from tensorgraft.backends.cuda.jobs.job import Grid, Job
from tensorgraft.backends.cuda.storage import Storage, padded_units
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.ir.layer import Recurrent
from tensorgraft.runtime.plan import INTERPRETER
from tensorgraft.shapes.dim import Values, evaluate

_SEQUENCES = 16  # the least M of an MMA
_MOST_PARTS = 16  # blocks that wait for one another; the smallest slice of a GPU has about so many SMs
_WIDEST = 256  # units in a block, and in a K step
_STEP_BYTES = 64 << 10  # of weights in one pipeline stage
_MMA_COLUMNS = 8
_HELD_BYTES = 512  # of weights that stay in one thread's registers
# A step's latencies in microseconds, and the bytes that one SM reads from L2 in a microsecond.
_STEP, _RELOAD, _BANDWIDTH = 1.3, 1.0, 8e4


class RecurrenceArguments(NamedTuple):
    x: Recurrence


@dataclass(frozen=True, eq=False, kw_only=True)
class Steps(Job):
    arguments: RecurrenceArguments

    def tactics(self, target: Target) -> list[Tactic]:
        x, whole = self.arguments.x, self.arguments.x.padded
        if target.name == INTERPRETER:  # it runs blocks one after another, so they cannot wait
            return [Tactic(_SEQUENCES, whole, min(whole, _WIDEST), preload=whole <= _WIDEST)]
        least = padded_units(-(-x.units // min(_MOST_PARTS, target.sm_count)))
        found = []
        for columns in sorted({least, min(2 * least, whole), min(4 * least, whole), whole}):
            warps = min(max(columns // _MMA_COLUMNS, 4), 8)
            held = x.gates * whole * max(columns // warps, _MMA_COLUMNS) * 2 // 32
            if x.weights.array.itemsize == 2 and held <= _HELD_BYTES and whole <= _WIDEST:
                found.append(Tactic(_SEQUENCES, columns, whole, warps, preload=True))
            elif columns <= max(least, _WIDEST // 2):
                fitting = _STEP_BYTES // (x.gates * columns * x.weights.array.itemsize)
                depth = min(whole, _WIDEST, padded_units(fitting + 1) // 2 if fitting >= 16 else 16)
                depth = (
                    min(depth, 32) if x.weights.array.itemsize == 4 else depth
                )  # FMAs hold it in registers
                stages = min(-(-x.units // depth), 3)
                warps = 8 if columns > 64 else 4
                found += [
                    Tactic(_SEQUENCES, columns, depth, warps, n) for n in sorted({stages, min(stages, 2)})
                ]
        return found

    def grid(self, tactic: Tactic) -> Grid:
        x = self.arguments.x
        return Grid(self.rows, tactic.rows, x.directions * -(-x.units // tactic.columns))

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        x = self.arguments.x
        weights: int = x.gates * tactic.columns * x.units * x.weights.array.itemsize
        step = _STEP + (tactic.columns / 256 if tactic.preload else _RELOAD + weights / _BANDWIDTH)
        return evaluate(value_of(x.steps), at) * step * -(-self.blocks(tactic, at) // target.sm_count)


def recurrence(storage: Storage, layer: Recurrent) -> Steps:
    source, (directions, gates, units, _) = storage.program.tensors[layer.input], layer.weight.shape
    sequences, steps, _ = source.shape
    spare = (0, padded_units(units) - units)
    weights = np.pad(layer.weight.astype(source.dtype), [(0, 0), (0, 0), spare, spare])
    vectors = layer.peepholes if layer.reset_bias is None else layer.reset_bias[:, None]
    if vectors is not None:
        vectors = np.pad(np.ascontiguousarray(vectors.swapaxes(0, 1), np.float32), [(0, 0), (0, 0), spare])
    hidden, memory, *_ = *(storage.rows(name) if name else None for name in layer.initial), None
    gate, candidate, output, *_ = *layer.activations, None, None
    x = Recurrence(
        inputs=storage.rows(layer.input),
        hidden=hidden,
        memory=memory,
        out=storage.rows(layer.output),
        lengths=storage.pointer(layer.lengths) if layer.lengths else None,
        exchange=storage.pointer(storage.exchanges[layer.output]),
        weights=Packed(weights),
        vectors=None if vectors is None else Packed(vectors),
        steps=storage.size(steps),
        cell=layer.cell,
        gates=gates,
        states=layer.states,
        units=units,
        padded=weights.shape[-1],
        directions=directions,
        forward=layer.reverse.count(False),
        gate_function=gate,
        candidate_function=candidate,
        output_function=output,
        clip=layer.clip,
    )
    return Steps(
        kernel="recurrent.recurrence",
        storage=storage,
        layers=(layer,),
        arguments=RecurrenceArguments(x),
        rows=sequences,
        workload=lambda at: f"{layer.cell.lower()} {source.dtype} {evaluate(steps, at)}x{directions}x{units}",
    )
