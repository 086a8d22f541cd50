"""Cutting any DAG into segments to compile and runs of nodes for the host.

Nodes are the integers from 0, in topological order. A node's kind says which nodes it may share a segment
with; None means that it stays in the host.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field

_USUAL_MINIMUM = 3


@dataclass(frozen=True)
class Vertex:
    sources: Collection[int]  # the earlier nodes whose results it reads
    kind: Hashable | None
    size: int = 1  # what it counts towards the minimum size of a segment


@dataclass(frozen=True)
class Stage:
    nodes: tuple[int, ...]  # in running order
    compiled: bool


def segment(dag: Sequence[Vertex], min_size: int) -> list[Stage]:
    """The stages in running order.

    Connected nodes of one kind are joined until any further join would close a cycle. Segments smaller than
    `min_size` go to the host, unless it would otherwise have nothing to do and the minimum was not raised
    above the usual one. The host gets as few stages as the segments allow, and segments of one kind that are
    ready together share a stage.
    """
    groups = _contract(dag)
    if min_size > _USUAL_MINIMUM or any(vertex.kind is None for vertex in dag):
        for group in groups:
            if sum(dag[node].size for node in group.nodes) < min_size:
                group.kind = None
    return _schedule(groups)


@dataclass(eq=False)
class _Group:
    """Nodes contracted to one. Dicts serve as ordered sets, so that the result never depends on hashes."""

    kind: Hashable | None
    nodes: list[int]
    height: int  # greater than that of any reader, which bounds the search for a cycle
    sources: dict["_Group", None] = field(default_factory=dict)
    readers: dict["_Group", None] = field(default_factory=dict)


def _contract(dag: Sequence[Vertex]) -> list[_Group]:
    """Contract edges from outputs to inputs, where both ends are of one kind and no cycle results."""
    readers: list[list[int]] = [[] for _ in dag]
    for node, vertex in enumerate(dag):
        for source in vertex.sources:
            readers[source].append(node)
    owner: dict[int, _Group] = {}
    for node in reversed(range(len(dag))):
        after = dict.fromkeys(owner[reader] for reader in readers[node])
        height = 1 + max((reader.height for reader in after), default=0)
        group = owner[node] = _Group(dag[node].kind, [node], height, readers=after)
        for reader in after:
            reader.sources[group] = None
        # Nearest first: a join that is refused then stays impossible.
        for reader in sorted(after, key=lambda reader: -reader.height):
            if group.kind is not None and reader.kind == group.kind and not _has_indirect_path(group, reader):
                group = _merge(group, reader, owner)
    return list(dict.fromkeys(owner.values()))


def _has_indirect_path(start: _Group, end: _Group) -> bool:
    """Whether a path through another group leads from `start` to `end`, so that a merge would be cyclic."""
    seen, stack = {start}, [start]
    while stack:
        readers = stack.pop().readers
        if not readers.keys().isdisjoint(end.sources.keys()):
            return True
        unseen = [group for group in readers if group.height > end.height and group not in seen]
        seen.update(unseen)
        stack += unseen
    return False


def _merge(source: _Group, reader: _Group, owner: dict[int, _Group]) -> _Group:
    del source.readers[reader], reader.sources[source]
    height = max([reader.height, *(other.height + 1 for other in source.readers)])
    raised = height > reader.height
    small, large = sorted((source, reader), key=lambda group: len(group.nodes))
    for other in small.sources:
        del other.readers[small]
        other.readers[large] = large.sources[other] = None
    for other in small.readers:
        del other.sources[small]
        other.sources[large] = large.readers[other] = None
    large.nodes += small.nodes
    owner.update(dict.fromkeys(small.nodes, large))
    large.height = height
    stack = [large] if raised else []
    while stack:
        group = stack.pop()
        for other in group.sources:
            if other.height <= group.height:
                other.height = group.height + 1
                stack.append(other)
    return large


def _schedule(groups: list[_Group]) -> list[Stage]:
    """A topological order that runs every ready segment of one kind together, and host nodes last."""
    waiting = {group: len(group.sources) for group in groups}
    ready: defaultdict[Hashable | None, list[_Group]] = defaultdict(list)
    for group in groups:
        if not group.sources:
            ready[group.kind].append(group)
    stages = []
    while ready:
        kind = next((kind for kind in ready if kind is not None), None)
        nodes = []
        while ready[kind]:
            group = ready[kind].pop()
            nodes += group.nodes
            for reader in group.readers:
                waiting[reader] -= 1
                if not waiting[reader]:
                    ready[reader.kind].append(reader)
        del ready[kind]
        stages.append(Stage(tuple(sorted(nodes)), compiled=kind is not None))
    return stages
