"""A chain of layers in one kernel, a band of lines at a time, so that the tensors between them stay in L2.

That covers a stem and its pool, an expansion with its depthwise convolution and projection, and the scaling
of squeeze-and-excitation with the convolution after it. Each inner tensor is a sliding window of lines in
scratch, so only the lines at the border between two threads are computed twice.
"""

from collections.abc import Sequence

from tensorgraft.backends.cpu.jobs.convolution import Convolution
from tensorgraft.backends.cpu.jobs.depthwise import Depthwise
from tensorgraft.backends.cpu.jobs.job import L2_BYTES, Job, Tiling
from tensorgraft.backends.cpu.jobs.movement import PointwiseJob
from tensorgraft.backends.cpu.jobs.pools import Pooling
from tensorgraft.backends.cpu.kernel import KernelWriter
from tensorgraft.backends.cpu.vectors import Span, segments
from tensorgraft.ir.expression import loads
from tensorgraft.ir.layer import Conv, Pool, Window
from tensorgraft.runtime.cpu.builder import Variable
from tensorgraft.shapes.dim import Dim, Values, ceil_divide, evaluate, product

_MOST_LAYERS = 4
_FEWEST_LINES, _MOST_LINES = 4, 16  # of the last layer, in a band


def banded(jobs: Sequence[Job], at: Values) -> list[Job]:
    """The jobs, with those chained whose tensors would not stay in L2 at these sizes."""
    chains: list[list[Job]] = []
    for job in jobs:
        if chains and _continues(chains[-1], job, at):
            chains[-1].append(job)
        else:
            chains.append([job])
    return [Band(chain, at) if len(chain) > 1 else chain[0] for chain in chains]


def _continues(chain: Sequence[Job], job: Job, at: Values) -> bool:
    storage, name, layer = job.storage, chain[-1].layers[0].output, job.layers[0]
    if len(chain) == _MOST_LAYERS or not (_window(chain[-1]) and _window(job)):
        return False
    private = storage.program.readers[name] == [layer] and len(storage.aliases.buffers[name]) == 1
    windowed = isinstance(layer, Conv | Pool) and layer.input == name and name not in loads(layer.epilogue)
    waits_for_flags = any(layer.output in check.poisoned for check in storage.flags)
    weights = sum(x.weight.nbytes for each in (*chain, job) for x in each.layers if isinstance(x, Conv))
    worthwhile = evaluate(storage.buffer_bytes(name), at) > L2_BYTES and weights <= L2_BYTES // 2
    return private and windowed and worthwhile and name not in storage.ports and not waits_for_flags


def _window(job: Job) -> Window | None:
    """How its lines depend on its input's, if it can compute any range of them."""
    layer = job.layers[0]
    if len(job.output.shape) != 4 or (isinstance(layer, Pool) and layer.whole):
        return None
    if isinstance(job, Convolution | Depthwise | Pooling) and isinstance(layer, Conv | Pool):
        return None if layer.window.transposed else layer.window
    return Window() if isinstance(job, PointwiseJob) else None


class Band(Job):
    """Its rows are the lines of the last layer."""

    def __init__(self, jobs: Sequence[Job], at: Values) -> None:
        super().__init__(jobs[0].storage, *(job.layers[0] for job in jobs))
        self.jobs, self.windows = jobs, [_window(job) or Window() for job in jobs]

        def fits(step: int) -> bool:
            held = zip(self._lines(step), jobs[:-1], strict=False)
            return (
                sum(n * evaluate(_line(job), at) * job.output.dtype.itemsize for n, job in held) <= L2_BYTES
            )

        self.step = max(filter(fits, range(_FEWEST_LINES, _MOST_LINES + 1)), default=_FEWEST_LINES)
        self.tactic = f"bands of {self.step} lines"

    def _lines(self, step: int) -> list[int]:
        """How many of each layer it takes, for so many of the last."""
        lines = [step]
        for window in reversed(self.windows[1:]):
            lines.insert(0, (lines[0] - 1) * window.stride[0] + window.extent(0))
        return lines

    @property
    def tiling(self) -> Tiling:
        def cycles(job: Job) -> Dim:
            """For one of its lines."""
            own = job.tiling
            return ceil_divide(_rows_in_a_line(job), own.granule) * (
                own.row_cycles + own.columns * own.cell_cycles
            )

        counts = list(zip(self.jobs, self._lines(1), self._lines(2), strict=True))
        return Tiling(
            rows=product(self.output.shape[:2]),
            column_cycles=sum(cycles(job) * max(2 * one - two, 0) for job, one, two in counts),
            cell_cycles=sum(cycles(job) * (two - one) for job, one, two in counts),
        )

    def emit(self, k: KernelWriter, rows: Span, columns: Span) -> None:
        heights = [k.size(job.output.shape[1]) for job in self.jobs]
        inner = zip(self.jobs[:-1], self._lines(self.step), strict=False)
        buffers = [k.scratch(lines * _line(job), job.output.dtype) for job, lines in inner]
        for image, (first, end) in segments(k, rows, heights[-1]):
            held = [(Variable(k.value(0)), Variable(k.value(0))) for _ in buffers]  # a first line, and an end
            for top in k.range(first, end, self.step):
                spans: list[Span] = [(top, k.least(top + self.step, end))]
                for window, height in zip(self.windows[:0:-1], heights[-2::-1], strict=True):
                    low = spans[0][0] * window.stride[0] - window.before[0]
                    high = (spans[0][1] - 1) * window.stride[0] - window.before[0] + window.extent(0)
                    spans.insert(0, (k.most(low, 0), k.least(high, height)))
                for number, (job, (low, high), height) in enumerate(
                    zip(self.jobs, spans, heights, strict=True)
                ):
                    start = low
                    if number < len(buffers):
                        (old, done), buffer, line = held[number], buffers[number], k.size(_line(job))
                        start = k.most(done.value, low)
                        kept = k.value((start - low) * line * buffer.dtype.itemsize)
                        k.call(
                            "llvm.memmove.p0.p0.i64",
                            [buffer, buffer + (low - old.value) * line, kept, "i1 false"],
                            None,
                        )
                        old.value, done.value = k.value(low), k.value(k.most(high, start))
                        k.local[job.layers[0].output] = buffer + (0 - (image * height + low) * line)
                    each = k.size(_rows_in_a_line(job))
                    with k.if_(k.value(start) < high):
                        own = (image * height + start) * each, (image * height + high) * each
                        job.emit(k, own, (0, k.size(job.tiling.columns)))


def _line(job: Job) -> Dim:
    """The elements in a line of its output."""
    return product(job.output.shape[2:])


def _rows_in_a_line(job: Job) -> Dim:
    return 1 if isinstance(job, Depthwise) else job.output.shape[2]
