"""Setting samples aside from a stream of batches, so that they can judge what the rest calibrated."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tensorgraft.graph.symbols import batched_inputs
from tensorgraft.quantize.data.batches import Batch, split
from tensorgraft.runtime.inputs import shapes_of
from tensorgraft.runtime.variant import Spec

SHARE = 0.25
_MOST_SAMPLES = 128
_MOST_ROWS = 2048  # of a table, whose rare classes need more samples, which cost little
_MOST_BYTES = 160 << 20
_FEWEST_SAMPLES = 4  # kept whatever their size
_MOST_SHAPES = 4  # each costs a build
_BATCH = 4
_GOLDEN = (math.sqrt(5) - 1) / 2


class HoldOut:
    """A bounded set of samples, spread evenly over a stream of unknown length.

    The golden ratio gives each position in the stream a rank that falls in step with no order the data may
    have, and the lowest ranks stay. So the choice does not depend on how the stream is cut into batches.
    """

    def __init__(self, inputs: Sequence[Spec], share: float = SHARE, most: int | None = None) -> None:
        self._inputs = inputs
        is_table = all(s.shape is not None and len(s.shape) <= 2 and _is_narrow(s) for s in inputs)
        self._most = most or (_MOST_ROWS if is_table else _MOST_SAMPLES)
        self._bytes = 0
        self._limit = share
        self._seen = 0
        self._held: list[tuple[float, Batch]] = []  # a heap, the highest rank first
        self._first: list[Batch] = []
        self._shapes: set[tuple[tuple[int, ...], ...]] = set()

    @property
    def independent(self) -> bool:
        """False if the stream was too short to spare a sample, so that calibrated ones must judge."""
        return bool(self._held)

    def sift(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The samples that are not held out. Some come late, once better placed ones have arrived."""
        for batch in batches:
            yield from self._joined([free for sample in self._split(batch) for free in self._offer(sample)])

    def keep(self, batch: Batch) -> None:
        """As `sift`, for a caller who uses the whole batch anyway."""
        for sample in self._split(batch):
            list(self._offer(sample))

    def batches(self) -> list[Batch]:
        size = _BATCH * -(-len(self._held) // _MOST_SAMPLES) or _BATCH
        return list(self._joined([sample for _, sample in sorted(self._held)] or self._first, size))

    def _offer(self, sample: Batch) -> Iterator[Batch]:
        # Starting at 3 leaves the first two samples to calibration, which needs them.
        rank = (self._seen + 3) * _GOLDEN % 1
        self._seen += 1
        if self._seen <= 2:
            self._first.append(_copy(sample))
        if rank >= self._limit or len(self._shapes | {_shape(sample)}) > _MOST_SHAPES:
            yield sample
            return
        self._shapes.add(_shape(sample))
        heapq.heappush(self._held, (-rank, _copy(sample)))
        self._bytes += _size(sample)
        while self._full():
            negated, released = heapq.heappop(self._held)
            self._limit, self._bytes = -negated, self._bytes - _size(released)
            yield released

    def _full(self) -> bool:
        return len(self._held) > min(self._most, _FEWEST_SAMPLES if self._bytes > _MOST_BYTES else self._most)

    def _separable(self, batch: Batch) -> bool:
        return 0 < len(batched_inputs(self._inputs, shapes_of(batch))) == len(batch)

    def _split(self, batch: Batch) -> list[Batch]:
        return list(split(batch, 1)) if self._separable(batch) else [batch]

    def _joined(self, samples: list[Batch], size: int = 8) -> Iterator[Batch]:
        for shape in dict.fromkeys(map(_shape, samples)):
            alike = [sample for sample in samples if _shape(sample) == shape]
            if not self._separable(alike[0]):
                yield from alike
                continue
            for start in range(0, len(alike), size):
                yield {
                    name: np.concatenate([s[name] for s in alike[start : start + size]]) for name in alike[0]
                }


def _is_narrow(spec: Spec) -> bool:
    """Whether a sample is a short row of numbers. Tokens and audio cost far more than their size."""
    row = (spec.shape or ())[1:]
    return "float" in spec.dtype and all(isinstance(size, int) and size <= _MOST_ROWS for size in row)


def _size(sample: Batch) -> int:
    return sum(getattr(array, "nbytes", 0) for array in sample.values())  # a sequence has none


def _shape(sample: Batch) -> tuple[tuple[int, ...], ...]:
    return tuple(shapes_of(sample).values())


def _copy(sample: Batch) -> Batch:
    # A view would keep its whole batch alive, and a loader may write the next batch over it.
    return {name: array.copy() for name, array in sample.items()}
