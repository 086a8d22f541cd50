"""Putting chosen jobs together into a plan: launches, packed weights and offsets into the arena."""

import functools
import hashlib
from collections.abc import Mapping, Sequence

from tensorgraft.backends import arena, plan_parts
from tensorgraft.backends.cuda import branches, targets
from tensorgraft.backends.cuda.arguments import (
    Packed,
    Stored,
    Supplied,
    Tactic,
    TmaTensor,
    passed,
    pointers,
)
from tensorgraft.backends.cuda.dependent_launch import dependent_launch_arguments
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.jobs.work import work
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.errors import InputError
from tensorgraft.runtime.plan import (
    MOST_ELEMENTS,
    Kernel,
    Launch,
    Plan,
    Pointer,
    Port,
    Schedule,
    Shuffle,
    TensorMap,
)
from tensorgraft.shapes.dim import (
    Dim,
    Expr,
    Values,
    evaluate,
    maximum,
    per_sample,
)

Route = Sequence[tuple[Job, Tactic]]


def kernel_key(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:20]


def assemble(
    storage: Storage, routes: Sequence[tuple[Values, Route]], kernels: Mapping[str, Kernel], target: str
) -> Plan:
    """`routes` holds the jobs for each tuning point; `kernels` is by `kernel_key`."""
    program, weights, sizes = storage.program, _Weights(), plan_parts.Sizes()
    leaves = (leaf for _, route in routes for job, _ in route for leaf in pointers(job.arguments))
    supplied = {leaf.name: leaf.array for leaf in leaves if isinstance(leaf, Supplied)}
    parameters = (
        Port(name, array.shape, array.dtype.name, parameter=True) for name, array in supplied.items()
    )
    order = (*program.inputs, *supplied, *program.outputs)
    schedules = tuple(
        _schedule(storage, at, route, weights, sizes, order, targets.find(target)) for at, route in routes
    )

    inputs = (*plan_parts.ports(program, program.inputs, sizes), *parameters)
    outputs = plan_parts.ports(program, program.outputs, sizes)
    largest, total = sizes(_largest(storage)), sizes(storage.work)
    return Plan(
        target=target,
        inputs=inputs,
        outputs=outputs,
        kernels={launch.kernel: kernels[launch.kernel] for each in schedules for launch in each.launches},
        weights=b"".join(weights.chunks),
        schedules=schedules,
        symbols=tuple(sizes.formulas.symbols),
        formulas=tuple(sizes.formulas.texts),
        work=total,
        largest=largest,
        separate_samples=plan_parts.runs_in_slices(program),
        shuffles=tuple(Shuffle(order, tuple(spans)) for order, spans in weights.shuffled.items()),
    )


def _largest(storage: Storage) -> Dim:
    """The elements of the largest buffer."""
    elements = {name: storage.buffer_elements(name) for name in storage.program.tensors}
    name = max(elements, key=lambda name: per_sample(elements[name]))
    if per_sample(elements[name]) > MOST_ELEMENTS:
        raise InputError(
            f"Value '{name}' of shape {storage.program.tensors[name].shape} is too large for the GPU "
            "kernels' 32-bit indices. Use smaller inputs, or device='cpu'."
        )
    return functools.reduce(maximum, sorted(dict.fromkeys(elements.values()), key=per_sample, reverse=True))


class _Weights(plan_parts.Weights):
    def __init__(self) -> None:
        super().__init__()
        self.shuffled: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        self._offsets: dict[Packed, int] = {}

    def offset(self, packed: Packed) -> int:
        if packed not in self._offsets:
            before = len(self.chunks)
            start = self._offsets[packed] = self.add(packed.array)
            if packed.order and len(self.chunks) > before:
                self.shuffled.setdefault(packed.order, []).append((start, start + packed.array.nbytes))
        return self._offsets[packed]


def _schedule(
    storage: Storage,
    at: Values,
    route: Route,
    weights: _Weights,
    sizes: plan_parts.Sizes,
    ports: Sequence[str],
    target: targets.Target,
) -> Schedule:
    jobs = [job for job, _ in route]
    order = branches.order(jobs, [job.estimate(tactic, at, target) for job, tactic in route])
    offsets, arena_bytes = _place(jobs[0].storage if jobs else storage, jobs, order, at)

    def pointer(leaf: Stored | Packed) -> Pointer:
        match leaf:
            case Supplied(name=name):
                return Pointer("port", ports.index(name))
            case Packed():
                return Pointer("weights", weights.offset(leaf))
            case Stored(name, _, within) if name in offsets:
                return Pointer("arena", sizes(offsets[name] + within))
        return Pointer("port", ports.index(leaf.buffer))

    def argument(leaf: Stored | Packed | TmaTensor | Dim) -> Pointer | TensorMap | int:
        if isinstance(leaf, TmaTensor):
            shape, strides = (tuple(map(sizes, each)) for each in (leaf.shape, leaf.strides))
            return TensorMap(
                pointer(leaf.pointer), leaf.dtype.itemsize, shape, strides, leaf.box, leaf.spacing
            )
        return sizes(leaf) if isinstance(leaf, int | Expr) else pointer(leaf)

    runs = dependent_launch_arguments(route, at, target, weights.offset)
    launches = tuple(
        Launch(
            label=" + ".join(layer.nodes[0] if layer.nodes else layer.output for layer in job.layers),
            kernel=kernel_key(job.description(tactic)),
            arguments=(*map(argument, passed(job.arguments)), *runs[step], sizes(job.row_factors[1])),
            tiles=sizes(job.grid(tactic).tiles),
            persistent=job.grid(tactic).most is not None,
            work=work(job, tactic, at, sizes),
            after=order.after[step],
        )
        for step, (job, tactic) in enumerate(route)
    )
    return Schedule(evaluate(storage.work, at), launches, sizes(arena_bytes))


def _place(
    storage: Storage, jobs: Sequence[Job], order: branches.Order, at: Values
) -> tuple[dict[str, Dim], Dim]:
    """Each buffer's offset in the arena, and the arena's size."""
    uses: dict[str, list[int]] = {}
    outside = {*storage.program.inputs, *storage.program.outputs}
    for step, job in enumerate(jobs):
        for leaf in pointers(job.arguments):
            if isinstance(leaf, Stored) and leaf.buffer not in outside:
                uses.setdefault(leaf.buffer, []).append(step)

    # An output overwrites an input that nothing reads later, which halves their footprint in L2.
    home = {name: name for name in uses}
    for step, job in enumerate(jobs):
        for written, read in job.in_place:
            new, old = written.buffer, read.buffer
            alone = all(name in uses and storage.is_alone(name) for name in (new, old))
            alone &= new not in storage.ports and old not in storage.ports  # their pitches may differ
            others = (use for use in uses.get(old, ()) if not order.precedes(use, step))
            if alone and written.dtype == read.dtype and list(others) == [step]:
                home[new] = home[old]

    lifetimes: dict[str, arena.Lifetime] = {}
    sharing: dict[str, list[int]] = {}
    for name, steps in uses.items():
        sharing.setdefault(home[name], []).extend(end for step in steps for end in order.spans[step])
    for name in uses:
        nbytes, ends = plan_parts.in_cache_lines(storage.buffer_bytes(name)), sharing[home[name]]
        lifetimes[home[name]] = arena.Lifetime(min(ends), max(ends), nbytes)
    offsets, size = arena.place(lifetimes, at)
    return {name: offsets[home[name]] for name in uses}, size
