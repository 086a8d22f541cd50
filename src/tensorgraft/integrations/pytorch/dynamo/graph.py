"""A graph that Dynamo has captured, with its arguments classified as weights, inputs and sizes."""

import itertools
import operator
import re
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx

from tensorgraft.integrations.pytorch import internals
from tensorgraft.integrations.pytorch.dynamo.lookups import defer
from tensorgraft.integrations.pytorch.tracing.sizes import expression, free_axes
from tensorgraft.integrations.pytorch.tracing.trace import FlatModule
from tensorgraft.integrations.pytorch.weights import getter

NEEDS_GRADIENTS = "It needs gradients; for inference, call the model under torch.no_grad()."
_TORCH = Path(torch.__file__).parent
_requires_grad = operator.attrgetter("requires_grad")


class DynamoGraph:
    """Made during the backend call. `given` always means the arguments that Dynamo passes at run time.

    A tensor that is a plain attribute of a module may be state, so it is an input. With `keep_attributes` it
    is a weight, since the user's data has no values for it.
    """

    def __init__(self, graph: fx.GraphModule, examples: Sequence[Any], *, keep_attributes: bool) -> None:
        self.eager = graph
        nodes = graph.graph.find_nodes(op="placeholder")
        traced = [node.meta.get("example_value") for node in nodes]
        tensors = [i for i, example in enumerate(examples) if isinstance(example, torch.Tensor)]
        self._boxed = [i for i in tensors if _is_boxed_number(nodes[i], examples[i])]
        self._tensors = [i for i in tensors if i not in self._boxed]
        weights = [i for i in self._tensors if _is_weight(nodes[i], examples[i])]
        if keep_attributes:
            weights += [i for i in self._tensors if i not in weights and _is_attribute(nodes[i])]
        self._inputs = {i: _name(nodes[i]) for i in self._tensors if i not in weights}

        self.arguments = tuple if len(self._tensors) == len(nodes) else getter(self._tensors)
        self.weights = getter(weights)
        self.names = {self._tensors.index(i): name for i, name in self._inputs.items()}  # of the inputs
        self.free = [free_axes(traced[i].shape) for i in self._tensors]
        # Dynamo serves every instance of a class with one graph. Their first weights tell them apart.
        self.owner = operator.itemgetter(weights[0]) if weights else lambda given: graph
        self._late = {i for i in weights[1:] if not free_axes(traced[i].shape)}

        axes = ((i, axis) for i, free in zip(self._tensors, self.free, strict=True) for axis in free)
        places = {expression(traced[i].shape[axis]): (i, axis) for i, axis in axes}
        scalars = [i for i in range(len(nodes)) if i not in tensors]
        symbols = {i: expression(traced[i]) for i in scalars if isinstance(traced[i], torch.SymInt)}
        self._sizes = {i: places[symbol] for i, symbol in symbols.items() if symbol in places}
        self._scalars = getter(scalars)
        self._numbers = getter([i for i in scalars if nodes[i].users and i not in self._sizes])

        # Some releases skip the guards of a module's tensors while its attributes stay the same.
        frozen = [i for i in weights if torch.is_grad_enabled() and not examples[i].requires_grad]
        self._frozen = getter(frozen)

        self.operations = sum(node.op.startswith("call") for node in graph.graph.nodes)
        self.is_outermost = _is_outermost()
        self.is_fragment = not self.is_outermost or internals.ends_at_graph_break(graph)

    def refusal(self) -> str | None:
        """Why PyTorch must run the whole graph, if it must."""
        nodes = self.eager.graph.nodes
        results = internals.pytree.tree_leaves(
            [n.meta.get("example_value") for n in nodes if n.op != "placeholder"]
        )
        if any(isinstance(result, torch.Tensor) and result.grad_fn for result in results):
            return NEEDS_GRADIENTS
        modes = [node.args[0] for node in nodes if node.target is internals.set_grad_enabled]
        return "It turns gradients on or off." if modes and modes[-1] != torch.is_grad_enabled() else None

    def defer_weights(self) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """Stop Dynamo from fetching any weight but the `owner`. Returns a function that fetches them."""
        return defer(self.eager.graph.find_nodes(op="placeholder"), self._late)

    def needs_gradients(self, given: Sequence[Any]) -> bool:
        """Whether a weight has come to need gradients since the capture."""
        return any(map(_requires_grad, self._frozen(given)))

    def signature(self, given: Sequence[Any]) -> tuple[object, ...]:
        """All that Dynamo lets vary between calls, apart from the tensors' values."""
        return self._scalars(given) + self._unboxed(given) if self._boxed else self._scalars(given)

    def numbers(self, given: Sequence[Any]) -> tuple[object, ...]:
        """The part of the signature that is no tensor's size, and so a constant of a build."""
        return self._numbers(given) + self._unboxed(given)

    def inputs(self, given: Sequence[Any]) -> dict[str, torch.Tensor]:
        return {name: given[index] for index, name in self._inputs.items()}

    def function(self, given: Sequence[Any]) -> FlatModule:
        """The graph as a function of its `arguments`: sizes are read from them, and `numbers` are fixed."""
        # The function outlives this call, and must not keep the model's weights alive.
        fixed: dict[int, Any] = {
            index: None if isinstance(item, torch.Tensor) else item for index, item in enumerate(given)
        }
        fixed |= {index: np.array(given[index].item()) for index in self._boxed}

        def call(graph: fx.GraphModule, *tensors: torch.Tensor) -> Any:
            values = fixed | dict(zip(self._tensors, tensors, strict=True))
            values |= {index: values[tensor].shape[axis] for index, (tensor, axis) in self._sizes.items()}
            with torch.no_grad():  # undoes the graph's own changes of the mode
                return graph(*values.values())

        return FlatModule(call, self.eager)

    def _unboxed(self, given: Sequence[Any]) -> tuple[object, ...]:
        return tuple(given[index].item() for index in self._boxed)


def _is_boxed_number(node: fx.Node, example: torch.Tensor) -> bool:
    """Dynamo passes a float that may vary, such as an epsilon under `dynamic=True`, as a tensor."""
    return example.is_cpu and example.ndim == 0 and all(user.target == "item" for user in node.users)


def _is_weight(node: fx.Node, example: torch.Tensor) -> bool:
    """A wrong guess costs only time: inputs are never folded into an engine, and weights are guarded."""
    return isinstance(example, torch.nn.Parameter) or "_buffers_" in str(node.target)


def _is_attribute(node: fx.Node) -> bool:
    return str(node.target).startswith("L_self_") or "_modules_" in str(node.target)


def _name(node: fx.Node) -> str:
    """Dynamo spells the local variable `x` as `L_x_`."""
    return re.sub(r"^L_(.+)_$", r"\1", str(node.target))


def _is_outermost() -> bool:
    """Whether the graph starts where the compiled call does: none of the model's code has run before it."""
    files = [Path(frame.filename) for frame in traceback.extract_stack()]
    below = itertools.dropwhile(lambda file: file.name != "eval_frame.py", files)
    between = itertools.takewhile(lambda file: file.name != "convert_frame.py", below)
    return all(file.is_relative_to(_TORCH) for file in between)
