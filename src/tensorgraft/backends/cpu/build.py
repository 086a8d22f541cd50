"""From a program to a plan: each job's object code and arguments, the weights, and offsets into the arena."""

from collections.abc import Mapping, Sequence

from tensorgraft.backends import arena, plan_parts
from tensorgraft.backends.aliases import CACHE_LINE, round_up
from tensorgraft.backends.cpu.jobs import choice
from tensorgraft.backends.cpu.jobs.job import Job, slack
from tensorgraft.backends.cpu.kernel import Argument, Fault, FaultNumber, KernelWriter, Packed, Stored
from tensorgraft.backends.cpu.storage import Storage
from tensorgraft.ir.layer import Conv
from tensorgraft.ir.program import Program
from tensorgraft.runtime.cpu import jit
from tensorgraft.runtime.cpu.builder import BF16, I8
from tensorgraft.runtime.cpu.isa import Isa
from tensorgraft.runtime.plan import Expansion, Grid, Kernel, Launch, Plan, Pointer, Schedule, Work
from tensorgraft.shapes.dim import Dim, Values, product, shape_at


def build(program: Program, isa: Isa, at: Values) -> Plan:
    """The plan serves all sizes. Its kernels and the order of its arena are chosen for those `at`."""
    storage = Storage(program, isa)
    jobs = choice.jobs(storage, at)
    writers = [job.kernel() for job in jobs]
    offsets, arena_bytes = arena.place(_lifetimes(storage, writers), at)
    assembly = _Assembly(storage, offsets)
    launches = tuple(assembly.launch(job, writer, at) for job, writer in zip(jobs, writers, strict=True))
    sizes = assembly.sizes
    inputs, outputs = (plan_parts.ports(program, names, sizes) for names in (program.inputs, program.outputs))
    schedule = Schedule(1, launches, sizes(arena_bytes))
    return Plan(
        target=isa.name,
        inputs=inputs,
        outputs=outputs,
        kernels=assembly.kernels,
        weights=b"".join(assembly.weights.chunks),
        schedules=(schedule,),
        symbols=tuple(sizes.formulas.symbols),
        formulas=tuple(sizes.formulas.texts),
        separate_samples=plan_parts.runs_in_slices(program),
        expansions=tuple(assembly.expansions),
        faults=tuple(assembly.faults),
    )


def _lifetimes(storage: Storage, writers: Sequence[KernelWriter]) -> dict[str, arena.Lifetime]:
    uses: dict[str, list[int]] = {}
    for step, writer in enumerate(writers):
        for argument in writer.arguments:
            if isinstance(argument, Stored) and argument.name not in storage.ports:
                uses.setdefault(storage.buffer(argument.name)[0], []).append(step)
    return {
        name: arena.Lifetime(steps[0], steps[-1], plan_parts.in_cache_lines(storage.buffer_bytes(name)))
        for name, steps in uses.items()
    }


class _Assembly:
    def __init__(self, storage: Storage, offsets: Mapping[str, Dim]) -> None:
        self._storage, self._offsets = storage, offsets
        self.sizes, self.weights = plan_parts.Sizes(), plan_parts.Weights()
        self.kernels: dict[str, Kernel] = {}
        self.expansions: list[Expansion] = []
        self.faults: list[str] = []
        self._expanded_bytes = 0

    def launch(self, job: Job, writer: KernelWriter, at: Values) -> Launch:
        name, source = writer.source(type(job).__name__)
        self.kernels[name] = Kernel(name, jit.compiled(source, job.isa))
        tiling = job.tiling
        grid = {
            "rows": tiling.granules,
            "columns": tiling.columns,
            "row_cycles": tiling.row_cycles,
            "column_cycles": tiling.column_cycles,
            "cell_cycles": tiling.cell_cycles,
            "scratch_bytes": writer.scratch_bytes,
            "row_slack": slack(tiling.rows, tiling.granule),
            "column_slack": tiling.column_slack,
        }
        return Launch(
            label=" + ".join(layer.nodes[0] if layer.nodes else layer.output for layer in job.layers),
            kernel=name,
            arguments=tuple(map(self._argument, writer.arguments)),
            tiles=1,
            work=self._work(job, writer, at),
            grid=Grid(**{field: self.sizes(size) for field, size in grid.items()}),
        )

    def _argument(self, argument: Argument) -> Pointer | int:
        storage = self._storage
        match argument:
            case Stored(name) if name in storage.ports:
                return Pointer("port", storage.ports.index(name))
            case Stored(name):
                buffer, channel = storage.buffer(name)
                return Pointer(
                    "arena",
                    self.sizes(self._offsets[buffer] + channel * storage.tensors[name].dtype.itemsize),
                )
            case Packed(array, None):
                return Pointer("weights", self.weights.add(array))
            case Packed(array, matrix):
                assert matrix is not None
                rows = tuple(map(tuple, matrix.tolist()))
                made = Expansion(
                    self.weights.add(array), array.shape, array.dtype.name, rows, self._expanded_bytes
                )
                self.expansions.append(made)
                self._expanded_bytes += round_up(made.nbytes, CACHE_LINE)
                return Pointer("expanded", made.destination)
            case Fault():
                return Pointer("fault", 0)
            case FaultNumber(message):
                self.faults.append(message)
                return len(self.faults)
        return self.sizes(argument)

    def _work(self, job: Job, writer: KernelWriter, at: Values) -> Work:
        program, largest = self._storage.program, max(job.layers, key=self._storage.program.macs)
        touched = (program.tensors[each.name] for each in writer.arguments if isinstance(each, Stored))
        factor = program.tensors[(*largest.reads, largest.output)[0]].dtype
        words = [
            type(largest).__name__,
            "x".join(map(str, shape_at(program.tensors[largest.output].shape, at))),
        ]
        if isinstance(largest, Conv):
            words.append(f"of {'x'.join(map(str, largest.window.size))}x{largest.weight.shape[-1]}")
        return Work(
            " ".join(words) + f" and {len(job.layers) - 1} more" * (len(job.layers) > 1),
            job.tactic,
            tuple(layer.output for layer in job.layers),
            self.sizes(sum(product(tensor.shape) * tensor.dtype.itemsize for tensor in touched)),
            weight_bytes=sum(layer.weight.nbytes for layer in job.layers if isinstance(layer, Conv)),
            macs=self.sizes(job.macs),
            factors=factor.name if factor == I8 or (factor == BF16 and job.isa.dot_bf16) else "float32",
        )
