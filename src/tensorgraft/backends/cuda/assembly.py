"""Putting chosen jobs together into a plan: launches, packed weights and offsets into the arena."""

import hashlib
from collections.abc import Mapping, Sequence

from tensorgraft.backends.cuda import arena
from tensorgraft.backends.cuda.aliases import round_up
from tensorgraft.backends.cuda.arguments import Packed, Stored, Supplied, Tactic, passed
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.runtime.plan import Kernel, Launch, Plan, Pointer, Port, Schedule

Route = Sequence[tuple[Job, Tactic]]

_ALIGNMENT = 128  # a cache line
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
    schedules = tuple(_schedule(storage, batch, route, weights, order) for batch, route in routes.items())
    largest = max(map(storage.buffer_elements, program.tensors))

    def ports(names: Sequence[str]) -> tuple[Port, ...]:
        return tuple(
            Port(name, program.tensors[name].shape, program.tensors[name].dtype.name) for name in names
        )

    return Plan(
        target=target,
        inputs=(*ports(program.inputs), *parameters),
        outputs=ports(program.outputs),
        batched=program.batched,
        max_batch=max(_MOST_ELEMENTS // largest // 16, 1) * 16,
        kernels={launch.kernel: kernels[launch.kernel] for each in schedules for launch in each.launches},
        weights=bytes(weights.data),
        schedules=schedules,
    )


class _Weights:
    """Arrays laid end to end, each once."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._by_identity: dict[Packed, int] = {}
        self._by_content: dict[bytes, int] = {}

    def offset(self, packed: Packed) -> int:
        if packed not in self._by_identity:
            content = packed.array.tobytes()
            if content not in self._by_content:
                self._by_content[content] = len(self.data)
                self.data += content.ljust(round_up(len(content), _ALIGNMENT), b"\0")
            self._by_identity[packed] = self._by_content[content]
        return self._by_identity[packed]


def _schedule(
    storage: Storage, batch: int, route: Route, weights: _Weights, ports: Sequence[str]
) -> Schedule:
    calls = [list(passed((job.arguments, job.rows))) for job, _ in route]
    lifetimes: dict[str, arena.Lifetime] = {}
    for step, leaves in enumerate(calls):
        for name in (
            leaf.buffer for leaf in leaves if isinstance(leaf, Stored) and leaf.buffer not in storage.ports
        ):
            first = lifetimes[name].first if name in lifetimes else step
            lifetimes[name] = arena.Lifetime(first, step, round_up(storage.buffer_bytes(name), _ALIGNMENT))
    offsets, arena_bytes = arena.place(lifetimes)

    def argument(leaf: Stored | Packed | int) -> Pointer | int:
        match leaf:
            case Supplied(name=name):
                return Pointer("port", ports.index(name))
            case Packed():
                return Pointer("weights", weights.offset(leaf))
            case Stored(name, _, within) if name in offsets:
                return Pointer("arena", offsets[name], within)
            case Stored(name):
                return Pointer("port", ports.index(name))
        assert isinstance(leaf, int)
        return leaf

    launches = tuple(
        Launch(
            label=" + ".join(layer.nodes[0] if layer.nodes else layer.output for layer in job.layers),
            kernel=kernel_key(job.description(tactic)),
            arguments=tuple(map(argument, leaves)),
            grid=job.grid(tactic),
        )
        for (job, tactic), leaves in zip(route, calls, strict=True)
    )
    return Schedule(batch, launches, arena_bytes)
