"""What every backend's plans are put together from: numbers for free sizes, ports and the weights."""

import hashlib
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from tensorgraft.backends.aliases import CACHE_LINE, round_up
from tensorgraft.ir.batch import separate_samples
from tensorgraft.ir.program import Program
from tensorgraft.runtime.plan import Port
from tensorgraft.shapes.dim import BATCH, Dim, Expr, content, quotient, symbols_of
from tensorgraft.shapes.formulas import Formulas


class Sizes:
    """Gives a free size the negative number that stands for it in a plan."""

    def __init__(self) -> None:
        self.formulas = Formulas()

    def __call__(self, size: Dim) -> int:
        return -1 - self.formulas.index(size) if isinstance(size, Expr) else int(size)


class Weights:
    """A plan's weights: arrays laid end to end, with duplicates stored once."""

    def __init__(self) -> None:
        self.chunks: list[bytes | memoryview] = []  # views, as they may come to gigabytes
        self._size = 0
        self._by_digest: dict[bytes, int] = {}

    def add(self, array: NDArray[Any]) -> int:
        """The offset of its elements, in row-major order."""
        data = array.ravel().view("uint8").data
        if (digest := hashlib.sha256(data).digest()) not in self._by_digest:
            self._by_digest[digest] = self._size
            self.chunks += data, bytes(-len(data) % CACHE_LINE)
            self._size += round_up(len(data), CACHE_LINE)
        return self._by_digest[digest]


def ports(program: Program, names: Sequence[str], sizes: Sizes) -> tuple[Port, ...]:
    return tuple(
        Port(name, tuple(map(sizes, program.port_shape(name))), program.tensors[name].dtype.name)
        for name in names
    )


def runs_in_slices(program: Program) -> bool:
    """Whether the batch leads every output, and its samples can be computed a few at a time."""
    batch = separate_samples(program)
    return bool(batch and all(quotient(program.tensors[name].shape[0], batch) for name in program.outputs))


def in_cache_lines(nbytes: Dim) -> Dim:
    """Where only the batch is free, each sample is rounded up, and offsets stay multiples of the batch."""
    if {symbol.name for symbol in symbols_of(nbytes)} == {BATCH}:
        return nbytes // content(nbytes) * round_up(content(nbytes), CACHE_LINE)
    return round_up(nbytes, CACHE_LINE)
