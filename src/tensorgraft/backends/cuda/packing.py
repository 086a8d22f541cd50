"""The GPU's side of `ir.packing`: where packing pays, and the layers that index the packed tokens."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.layer import InputLayer
from tensorgraft.ir.packing.pack import Packing
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import Tensor
from tensorgraft.ir.terms import INT32
from tensorgraft.shapes.dim import Values, evaluate, shape_at

# With fewer multiply-accumulates for each GEMM, a call is bound by latency, and packing only adds launches.
FEWEST_MACS = 10**9


@dataclass(frozen=True, eq=False, kw_only=True)
class FindSpans(InputLayer):
    """From the mask, the first position and the length of what is kept of each sequence."""


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexTokens(InputLayer):
    """From the spans, the index that `kernels.packing` describes."""


def pays(program: Program, packing: Packing, at: Values) -> bool:
    macs = [evaluate(program.symbolic_macs(program.writer[name]), at) for name in packing.tensors]
    return sum(macs) >= FEWEST_MACS * sum(map(bool, macs))


def with_index(program: Program, packing: Packing, index: str) -> Program:
    """The program, starting with the layers that compute the mask and then the index."""
    batch, spans = packing.batch, f"{index} spans"
    tensors = {
        spans: Tensor((batch.sequences, 4), INT32, None),
        index: Tensor((batch.sequences, batch.length + 1, 4), INT32, None),
    }
    first = schedule(program.writer, [batch.mask])
    layers = (
        *first,
        FindSpans(nodes=(), input=batch.mask, output=spans),
        IndexTokens(nodes=(), input=spans, output=index),
        *(layer for layer in program.layers if layer not in first),
    )
    return replace(program, tensors={**program.tensors, **tensors}, layers=layers)


def full_index(packing: Packing, at: Values) -> NDArray[np.int32]:
    """The index of a batch with no padding. Kernels are timed on it, as that is their longest call."""
    sequences, length = shape_at((packing.batch.sequences, packing.batch.length), at)
    index = np.zeros((1 + sequences * length, 4), np.int32)
    index[0, 0] = sequences * length
    index[1 : 1 + sequences, 0] = np.arange(sequences) * length
    index[1 : 1 + sequences, 2] = length
    index[1:, 3] = np.arange(sequences * length)
    return index
