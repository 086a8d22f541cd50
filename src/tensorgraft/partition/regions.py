"""Partitioning a framework's graph into regions that can be lowered whole. The framework runs the rest."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import onnx_ir as ir

from tensorgraft.errors import InputError, ModelError
from tensorgraft.graph.clean import clean
from tensorgraft.graph.names import names_of, require_known
from tensorgraft.graph.nodes import reads
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.signature import signature
from tensorgraft.graph.symbols import SymbolicInputs
from tensorgraft.partition.free_sizes import Specialised, with_free_sizes
from tensorgraft.partition.onnx import EXCLUDED_BY_NAME, EXCLUDED_BY_OP, partition, standard_ops, too_small
from tensorgraft.partition.segmenter import Stage, Vertex, segment
from tensorgraft.runtime.inputs import Shapes
from tensorgraft.summary import Fallback


@dataclass(frozen=True)
class HostNode:
    """An operation of the framework. Constants are left out: each region has a copy of those it reads."""

    name: str
    op: str
    sources: Collection[int]  # the earlier nodes whose results it reads
    reason: str | None = None  # why it must stay in the framework, if that is known before translation
    size: int = 1  # what it counts towards the minimum size of a region


@dataclass(frozen=True)
class Translation:
    """Some host nodes as ONNX."""

    model: ir.Model
    shapes: Shapes  # of its inputs, in the example
    owners: Mapping[str, int]  # the host node that an ONNX node or value comes from, by name

    @cached_property
    def cleaned(self) -> ir.Model:
        return clean(self.model)

    def specialised(self, exclude_ops: Collection[str] = ()) -> Specialised:
        """As its engine will have it: a size is free unless that would cost a node its place."""
        inputs = partial(SymbolicInputs.of, signature(self.cleaned)[0], self.shapes)
        return with_free_sizes(
            self.cleaned, inputs, partial(partition, min_segment_size=1, exclude_ops=exclude_ops)
        )


class Untranslatable(Exception):
    """These host nodes have no ONNX form."""

    def __init__(self, reason: str, nodes: Collection[int]) -> None:
        super().__init__(reason)
        self.nodes = nodes


@dataclass(frozen=True)
class Cut:
    stages: Sequence[Stage]  # in running order
    models: Sequence[ir.Model]  # a clean model for each compiled stage
    fallbacks: tuple[Fallback, ...]


def find_regions(
    nodes: Sequence[HostNode],
    translate: Callable[[Sequence[int]], Translation],
    *,
    min_segment_size: int = 3,
    exclude_ops: Collection[str] = (),
    exclude_nodes: Collection[str] = (),
) -> Cut:
    """Partition the graph, try lowering each region, and repeat without the nodes that were refused.

    `nodes` are in topological order. `exclude_ops` takes the framework's names and those of ONNX.
    """
    standard = standard_ops()
    require_known(exclude_ops, standard | {node.op for node in nodes}, "operator")
    require_known(exclude_nodes, [node.name for node in nodes], "node")
    reasons = {i: why for i, node in enumerate(nodes) if (why := _reason(node, exclude_ops, exclude_nodes))}
    support = _SupportCheck(translate, standard.intersection(exclude_ops))
    while True:
        dag = [
            Vertex(node.sources, None if i in reasons else True, node.size) for i, node in enumerate(nodes)
        ]
        stages = segment(dag, min_segment_size)
        regions = [stage.nodes for stage in stages if stage.compiled]
        refused = {index: why for region in regions for index, why in support.refusals(region).items()}
        if not refused:
            break
        reasons |= refused
    left = sorted(index for stage in stages if not stage.compiled for index in stage.nodes)
    fallbacks = (
        Fallback(nodes[i].name, nodes[i].op, reasons.get(i, too_small(min_segment_size))) for i in left
    )
    return Cut(stages, [support.accepted[region] for region in regions], tuple(fallbacks))


def region_failed(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"compiling its region failed with {type(error).__name__}: {first_line:.200}"


def _reason(node: HostNode, ops: Collection[str], names: Collection[str]) -> str | None:
    if node.name in names:
        return EXCLUDED_BY_NAME
    return EXCLUDED_BY_OP if node.op in ops else node.reason


class _SupportCheck:
    """Finds out which nodes of a region can be lowered, by exporting it to ONNX and partitioning that."""

    def __init__(
        self, translate: Callable[[Sequence[int]], Translation], exclude_ops: Collection[str]
    ) -> None:
        self._translate, self._exclude_ops = translate, exclude_ops
        self.accepted: dict[tuple[int, ...], ir.Model] = {}

    def refusals(self, region: tuple[int, ...]) -> dict[int, str]:
        """The nodes of the region that must stay in the framework, and why."""
        if region in self.accepted:
            return {}
        try:
            translation = self._translate(region)
            fixed = translation.specialised(self._exclude_ops)
            fallbacks = fixed.partition.fallbacks
        except Untranslatable as error:
            return dict.fromkeys(set(error.nodes).intersection(region) or region, str(error))
        except (ModelError, InputError) as error:
            return dict.fromkeys(region, f"its region is not valid as ONNX: {error}")
        except Exception as error:  # the framework can run the region, whatever went wrong here
            return dict.fromkeys(region, region_failed(error))

        why = {fallback.node: f"{fallback.op}: {fallback.reason}" for fallback in fallbacks}
        refused: dict[int, str] = {}
        for node in fixed.model.graph:
            names = names_of(node) | {str(value.name) for value in node.outputs}
            owners = sorted({translation.owners.get(name, -1) for name in names}.intersection(region))
            # What follows a refused node may lack only its shape, which the next round supplies.
            if node.name in why and (not refused or all(known_shape(x) is not None for x in reads(node))):
                refused = dict.fromkeys(owners, why[node.name]) | refused
        if why and not refused:  # the refused ONNX node maps to no host node
            return dict.fromkeys(region, next(iter(why.values())))
        if not refused:
            self.accepted[region] = translation.cleaned
        return refused
