"""Classifying a trace's nodes as constants, size arithmetic, or operations to partition."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from tensorgraft.errors import ModelError
from tensorgraft.integrations.pytorch import internals
from tensorgraft.integrations.pytorch.exporting.custom_ops import operator_of
from tensorgraft.integrations.pytorch.tracing.spectra import REAL_STFT
from tensorgraft.integrations.pytorch.tracing.trace import Trace, aten, is_item, share_memory, value
from tensorgraft.partition.regions import HostNode

RETURNED_VIEW = "the model returns it as a view of another tensor"

_TYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)
_SCALARS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_TRAINING = internals.operators("_native_batch_norm_legit_functional.default", "native_dropout.default")
_RANDOM_SWITCHES = ("train", "training", "dropout", "dropout_p")


class Operations:
    """`weights` are the arguments whose values an engine may keep. `device` is where the model works."""

    def __init__(self, trace: Trace, weights: Collection[fx.Node], device: torch.device) -> None:
        self.trace, self.device = trace, device
        self.constants = {node for node in weights if node not in trace.changes}
        self.sizes: set[fx.Node] = set()  # computed from shapes alone, wherever they are needed
        self.nodes: list[fx.Node] = []
        for node in trace.module.graph.nodes:
            if node.target in _TRAINING and False not in node.args[2:3]:
                raise ModelError("The model is in training mode. Call its eval() first.")
            if node.op == "call_function":
                self._classify(node)
        self.index = {node: i for i, head in enumerate(self.nodes) for node in with_items(head)}
        self.results = [
            node for node in (*trace.outputs, *trace.changes.values()) if isinstance(node, fx.Node)
        ]

    def host_nodes(self) -> list[HostNode]:
        aliases = self._shared_results()

        def describe(node: fx.Node) -> HostNode:
            shared = RETURNED_VIEW if node in aliases else None
            sources = {self.index[source] for source in self.reads([node]) if source in self.index}
            op = str(getattr(node.target, "overloadpacket", getattr(node.target, "__name__", node.target)))
            moves_data = not getattr(node.target, "is_view", False)
            return HostNode(node.name, op, sorted(sources), self._reason(node) or shared, int(moves_data))

        return list(map(describe, self.nodes))

    def reads(self, nodes: Iterable[fx.Node]) -> list[fx.Node]:
        """The nodes' non-constant operands. A size counts as the tensors that it is read from."""
        found: dict[fx.Node, None] = {}
        for source in (source for node in nodes for source in node.all_input_nodes):
            if source in self.sizes:
                found |= dict.fromkeys(self.reads([source]))
            elif source not in self.constants:
                found[source] = None
        return list(found)

    def members(self, indices: Iterable[int]) -> list[fx.Node]:
        return [node for index in indices for node in with_items(self.nodes[index])]

    def constants_behind(self, nodes: Sequence[fx.Node]) -> set[fx.Node]:
        found: set[fx.Node] = set()
        stack = list(nodes)
        while stack:
            sources = self.constants.intersection(stack.pop().all_input_nodes) - found
            found |= sources
            stack += sources
        return found

    def _classify(self, node: fx.Node) -> None:
        sources = node.all_input_nodes
        if self.constants.issuperset(sources) and (is_item(node) or not self._reason(node)):
            self.constants.add(node)
        elif is_item(node):
            pass
        elif isinstance(value(node), _SCALARS) and (
            self.sizes.issuperset(sources)
            or (node.target in (aten.sym_size.int, aten.sym_numel.default) and _known(value(sources[0])))
        ):
            self.sizes.add(node)
        else:
            self.nodes.append(node)

    def _reason(self, node: fx.Node) -> str | None:
        """Why the node cannot be part of a region, as far as that shows without exporting it."""
        namespace = getattr(node.target, "namespace", None)
        if namespace is None:
            return "it is Python arithmetic on a number that depends on the data"
        if namespace not in ("aten", "prims", REAL_STFT.namespace) and not operator_of(node):
            return "it is control flow" if namespace == "higher_order" else "it is a custom operator"
        if is_random(node):
            return "it draws random numbers"
        if value(node) is None:
            return "it is an assertion"
        operands = [value(source) for source in node.all_input_nodes if source not in self.sizes]
        found = [item for item in internals.pytree.tree_leaves([value(node), operands]) if item is not None]
        if not all(isinstance(item, torch.Tensor) for item in found):
            return "it takes or gives a Python number that depends on the data"
        if not all(map(_known, found)):
            return "a shape depends on the data"
        # Constants are copied into the engine from wherever they are, such as a scalar on the host.
        varying = [value(source) for source in node.all_input_nodes if source not in self.constants]
        for item in internals.pytree.tree_leaves([value(node), varying] if varying else []):
            if isinstance(item, torch.Tensor) and item.device != self.device:
                return f"it has a tensor on {item.device}, and the model is on {self.device}"
        for tensor in found:
            if tensor.layout != torch.strided:
                return f"it has a tensor in the layout {tensor.layout}"
            if tensor.dtype not in _TYPES:
                return f"it has a tensor of the type {tensor.dtype}"
        return None

    def _shared_results(self) -> set[fx.Node]:
        """The views that make an output alias an argument or another output. An engine would copy."""
        outputs = list(dict.fromkeys(node for node in self.trace.outputs if isinstance(node, fx.Node)))
        others, views = [*self.trace.arguments, *outputs], set()
        for node in outputs:
            if any(other is not node and share_memory(value(node), value(other)) for other in others):
                while node in self.index:
                    head = self.nodes[self.index[node]]
                    if not head.args or not share_memory(value(node), value(head.args[0])):
                        break
                    views.add(head)
                    node = head.args[0]
        return views


def with_items(node: fx.Node) -> list[fx.Node]:
    return [node, *filter(is_item, node.users)]


def is_random(node: fx.Node) -> bool:
    """Recurrent layers and attention are tagged as random, which they are only with dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    arguments = internals.named_arguments(node)
    return all(arguments.get(switch) not in (False, 0) for switch in _RANDOM_SWITCHES)


def _known(tensor: Any) -> bool:
    return not internals.unbacked_symbols(tensor)
