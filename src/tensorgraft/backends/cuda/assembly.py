"""Putting chosen jobs together into a plan: launches, packed weights and offsets into the arena."""

import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np

from tensorgraft.backends import arena
from tensorgraft.backends.aliases import ALIGNMENT, CACHE_LINE, round_up
from tensorgraft.backends.cuda import targets
from tensorgraft.backends.cuda.arguments import (
    Packed,
    Stored,
    Supplied,
    Tactic,
    TmaMatrix,
    passed,
    pointers,
)
from tensorgraft.backends.cuda.dependent_launch import dependent_launch_arguments
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.jobs.work import work
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.errors import InputError
from tensorgraft.ir.size import column_of
from tensorgraft.runtime.plan import Kernel, Launch, Plan, Pointer, Port, Schedule, TensorMap

Route = Sequence[tuple[Job, Tactic]]

_MOST_ELEMENTS = 2**31 - 2**24  # leaves room for a tile to reach past the end


def kernel_key(description: str) -> str:
    return hashlib.sha256(description.encode()).hexdigest()[:20]


def assemble(
    storage: Storage, routes: Mapping[int, Route], kernels: Mapping[str, Kernel], target: str
) -> Plan:
    """`routes` holds the jobs for each batch size; `kernels` is by `kernel_key`."""
    program, weights = storage.program, _Weights()
    leaves = (leaf for route in routes.values() for job, _ in route for leaf in passed(job.arguments))
    supplied = {leaf.name: leaf.array for leaf in leaves if isinstance(leaf, Supplied)}
    parameters = (
        Port(name, array.shape, array.dtype.name, parameter=True) for name, array in supplied.items()
    )
    order = (*program.inputs, *supplied, *program.outputs)
    schedules = tuple(
        _schedule(storage, batch, route, weights, order, targets.find(target))
        for batch, route in routes.items()
    )

    def ports(names: Sequence[str]) -> tuple[Port, ...]:
        return tuple(
            Port(name, program.tensors[name].shape, program.tensors[name].dtype.name) for name in names
        )

    return Plan(
        target=target,
        inputs=(*ports(program.inputs), *parameters),
        outputs=ports(program.outputs),
        batched=program.batched,
        max_batch=_max_batch(storage),
        kernels={launch.kernel: kernels[launch.kernel] for each in schedules for launch in each.launches},
        weights=b"".join(weights.chunks),
        schedules=schedules,
    )


def _max_batch(storage: Storage) -> int:
    """The largest batch that 32-bit indices can address, and whose slices keep every port aligned."""
    sample_bytes = (np.gcd.reduce(np.ravel(column_of(storage.buffer_bytes(port)))) for port in storage.ports)
    step = ALIGNMENT // math.gcd(ALIGNMENT, *sample_bytes)
    elements = {
        name: int(np.max(column_of(storage.buffer_elements(name)))) for name in storage.program.tensors
    }
    largest = max(elements, key=elements.__getitem__)
    reach = _MOST_ELEMENTS // elements[largest]
    if reach < (step if storage.program.batched else 1):
        raise InputError(
            f"Value '{largest}' of shape {storage.program.tensors[largest].shape} is too large for the GPU "
            "kernels' 32-bit indices. Use smaller inputs, or device='cpu'."
        )
    return max(reach // step * step, 1)


class _Weights:
    """The plan's weights: arrays laid end to end, with duplicates stored once."""

    def __init__(self) -> None:
        self.chunks: list[bytes | memoryview] = []  # views, as they may come to gigabytes
        self._size = 0
        self._by_identity: dict[Packed, int] = {}
        self._by_digest: dict[bytes, int] = {}

    def offset(self, packed: Packed) -> int:
        if packed not in self._by_identity:
            content = packed.array.ravel().view("uint8").data
            if (digest := hashlib.sha256(content).digest()) not in self._by_digest:
                self._by_digest[digest] = self._size
                self.chunks += content, bytes(-len(content) % CACHE_LINE)
                self._size += round_up(len(content), CACHE_LINE)
            self._by_identity[packed] = self._by_digest[digest]
        return self._by_identity[packed]


def _schedule(
    storage: Storage,
    batch: int,
    route: Route,
    weights: _Weights,
    ports: Sequence[str],
    target: targets.Target,
) -> Schedule:
    offsets, arena_bytes = _place(storage, [job for job, _ in route])

    def pointer(leaf: Stored | Packed) -> Pointer:
        match leaf:
            case Supplied(name=name):
                return Pointer("port", ports.index(name))
            case Packed():
                return Pointer("weights", weights.offset(leaf))
            case Stored(name, _, within) if name in offsets:
                return Pointer("arena", offsets[name], within)
        return Pointer("port", ports.index(leaf.buffer))

    def argument(leaf: Stored | Packed | TmaMatrix | int) -> Pointer | TensorMap | int:
        if isinstance(leaf, TmaMatrix):
            return leaf.map(pointer(leaf.pointer))
        return leaf if isinstance(leaf, int) else pointer(leaf)

    runs = dependent_launch_arguments(route, batch, target, weights.offset)
    launches = tuple(
        Launch(
            label=" + ".join(layer.nodes[0] if layer.nodes else layer.output for layer in job.layers),
            kernel=kernel_key(job.description(tactic)),
            arguments=(*map(argument, passed((job.arguments, job.rows))), *runs[step]),
            grid=job.grid(tactic),
            work=work(job, tactic),
        )
        for step, (job, tactic) in enumerate(route)
    )
    return Schedule(batch, launches, arena_bytes)


def _place(storage: Storage, jobs: Sequence[Job]) -> tuple[dict[str, int], int]:
    """Each buffer's offset in the arena, and the arena's size."""
    uses: dict[str, list[int]] = {}
    for step, job in enumerate(jobs):
        for leaf in pointers(job.arguments):
            if isinstance(leaf, Stored) and leaf.buffer not in storage.ports:
                uses.setdefault(leaf.buffer, []).append(step)

    # An output overwrites an input that nothing reads later, which halves their footprint in L2.
    home = {name: name for name in uses}
    for step, job in enumerate(jobs):
        for written, read in job.in_place:
            new, old = written.buffer, read.buffer
            alone = all(name in uses and len(storage.aliases.buffers[name]) == 1 for name in (new, old))
            if alone and written.dtype == read.dtype and [use for use in uses[old] if use >= step] == [step]:
                home[new] = home[old]

    lifetimes: dict[str, arena.Lifetime] = {}
    for name, steps in uses.items():
        nbytes = round_up(storage.buffer_bytes(name), CACHE_LINE)
        lifetimes[home[name]] = arena.Lifetime(uses[home[name]][0], steps[-1], nbytes)
    offsets, size = arena.place(lifetimes)
    return {name: offsets[home[name]] for name in uses}, size
