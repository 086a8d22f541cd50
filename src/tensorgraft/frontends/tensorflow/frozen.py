"""A frozen TensorFlow graph with named inputs and outputs, and its subgraphs."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tensorgraft.frontends.tensorflow.library import callees, with_own_functions
from tensorgraft.frontends.tensorflow.quiet import tf
from tensorgraft.runtime.variant import UNNAMED, Spec
from tensorgraft.shapes.dim import BATCH

# TensorFlow 1 builds branches and loops from these, and from control edges.
_CONTROL_FLOW = ("Switch", "Merge", "Enter")


@dataclass(frozen=True, eq=False)
class Frozen:
    """`inputs` and `outputs` map the user's names to those of tensors."""

    definition: Any  # a GraphDef
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    trace: Any = None  # what it was traced from in this process, which keeps its Python functions alive

    @cached_property
    def graph(self) -> Any:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(self.definition, name="")
        return graph

    @cached_property
    def has_old_control_flow(self) -> bool:
        return any(node.op in _CONTROL_FLOW for node in self.definition.node)

    def tensor(self, name: str) -> Any:
        return self.graph.get_tensor_by_name(name)

    def specs(self) -> list[Spec]:
        """The inputs' specs. TensorFlow cannot declare that several inputs share a batch size."""
        return [
            self._spec(*port, BATCH if len(self.inputs) == 1 else UNNAMED) for port in self.inputs.items()
        ]

    def output_specs(self) -> list[Spec]:
        return [self._spec(*port, UNNAMED) for port in self.outputs.items()]

    def _spec(self, name: str, tensor_name: str, first: str) -> Spec:
        tensor = self.tensor(tensor_name)
        dtype = np.dtype(tensor.dtype.as_numpy_dtype).name
        if tensor.shape.rank is None:
            return Spec(name, None, dtype)
        dims = ((UNNAMED if axis else first) if dim is None else dim for axis, dim in enumerate(tensor.shape))
        return Spec(name, tuple(dims), dtype)

    def part(
        self, inputs: Mapping[str, str], outputs: Mapping[str, str], shapes: Mapping[str, Any] | None = None
    ) -> "Frozen":
        """The subgraph between these inputs and outputs. `shapes` replace those of inputs, by name."""
        taken = {node.name for node in self.definition.node}
        definition = tf.compat.v1.GraphDef(versions=self.definition.versions)
        fed = {}
        for name, old in inputs.items():
            tensor = self.tensor(old)
            node = definition.node.add(name=_unused(f"{tensor.op.name}/{tensor.value_index}", taken))
            node.op, fed[old] = "Placeholder", f"{node.name}:0"
            node.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
            node.attr["shape"].shape.CopyFrom(
                tf.TensorShape((shapes or {}).get(name, tensor.shape)).as_proto()
            )
        for source in upstream(self.definition, outputs.values(), fed, control=self.has_old_control_flow):
            node = definition.node.add()
            node.CopyFrom(source)
            edges = (edge for edge in source.input if self.has_old_control_flow or edge[0] != "^")
            node.input[:] = [fed.get(tensor_name(edge), edge) for edge in edges]
            node.ClearField("device")
            for stale in ("_class", "_output_shapes"):
                node.attr.pop(stale, None)
        definition.library.function.extend(callees(definition.node, self.definition.library))
        renamed = ({name: fed.get(old, old) for name, old in ports.items()} for ports in (inputs, outputs))
        return Frozen(definition, next(renamed), next(renamed), self.trace)

    def function(self) -> Any:
        """The graph as a function from its inputs, in order, to a list of its outputs."""
        definition = with_own_functions(self.definition)
        whole = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(definition, name=""), [])
        return whole.prune(list(self.inputs.values()), list(self.outputs.values()))


def cpu_session(graph: Any) -> Any:
    """A session for a few runs, which takes no GPU memory and skips graph optimisation."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return tf.compat.v1.Session(graph=graph, config=config)


def upstream(definition: Any, tensors: Iterable[str], fed: Collection[str], *, control: bool) -> list[Any]:
    """The nodes that compute the tensors when those in `fed` are given, in the graph's order."""
    nodes = {node.name: node for node in definition.node}
    needed, pending = set(), list(tensors)
    while pending:
        edge = pending.pop()
        name = node_name(edge)
        if name not in needed and tensor_name(edge) not in fed and (control or edge[0] != "^"):
            needed.add(name)
            pending += nodes[name].input
    return [node for name, node in nodes.items() if name in needed]


def node_name(edge: str) -> str:
    return edge.removeprefix("^").partition(":")[0]


def tensor_name(edge: str) -> str:
    return edge if ":" in edge else f"{edge}:0"


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name
