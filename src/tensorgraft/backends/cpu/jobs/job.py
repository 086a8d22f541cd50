"""What every job has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.backends.cpu.vectors import Span
from tensorgraft.ir.layer import Layer
from tensorgraft.shapes.dim import Dim, ceil_divide

L2_BYTES = 256 << 10  # what a kernel may count on keeping there, which is half of the smallest in use
BYTES_A_CYCLE = 8  # that a core reads from beyond its L2
PREFETCHED_BYTES_A_CYCLE = 16  # and if it is computing meanwhile
SHARED_BYTES_A_CYCLE = 4  # and if another core has just written them


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """As `runtime.plan.Grid`, but a thread's rows start at a multiple of `granule`."""

    rows: Dim
    columns: Dim = 1
    granule: int = 1
    row_cycles: Dim = 0
    column_cycles: Dim = 0
    cell_cycles: Dim
    column_slack: Dim = 0

    @property
    def granules(self) -> Dim:
        return ceil_divide(self.rows, self.granule)


def slack(count: Dim, granule: int) -> Dim:
    """The percentage of the last granule that is empty."""
    return (ceil_divide(count, granule) * granule - count) * 100 // granule


class Job(ABC):
    tactic = ""  # for profiles

    def __init__(self, storage: Storage, *layers: Layer) -> None:
        self.storage, self.layers, self.isa = storage, layers, storage.isa
        self.output = storage.tensors[layers[-1].output]

    @property
    @abstractmethod
    def tiling(self) -> Tiling: ...

    @property
    def macs(self) -> Dim:
        return sum(map(self.storage.program.symbolic_macs, self.layers))

    @abstractmethod
    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        """Write the code for one part of the grid."""

    def kernel(self) -> KernelWriter:
        k, tiling = KernelWriter(self.storage), self.tiling
        first, end, *columns = k.parameters[2:6]
        rows = first * tiling.granule, k.least(end * tiling.granule, k.size(tiling.rows))
        self.emit(k, rows, (0, 1) if tiling.columns == 1 else (columns[0], columns[1]))
        return k
