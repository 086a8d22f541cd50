"""Under `torch.compile`, what no engine runs goes to Inductor, as it would with PyTorch's default backend."""

import copy
import logging
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from tensorgraft.integrations.pytorch import internals
from tensorgraft.integrations.pytorch.weights import is_capturing

log = logging.getLogger(__name__)

Compiler = Callable[[fx.GraphModule], Callable[..., Any]]


def eager(graph: fx.GraphModule) -> Callable[..., Any]:
    return graph


def inductor(graph: fx.GraphModule) -> Callable[..., Any]:
    """The graph, compiled at its first call. With one operation there is nothing to fuse, so it is eager."""
    return _Inductor(graph) if sum(map(_launches, graph.graph.nodes)) > 1 else eager(graph)


def _launches(node: fx.Node) -> bool:
    result = node.meta.get("val", node.meta.get("example_value"))
    computed = node.op.startswith("call") and isinstance(result, torch.Tensor | tuple | list)
    return computed and node.target is not operator.getitem and not getattr(node.target, "is_view", False)


def _compile(graph: fx.GraphModule) -> Callable[..., Any]:
    # Dynamo limits recompilations for each code object, and only `forward` is this graph's own.
    forward = fx.GraphModule(graph, copy.deepcopy(graph.graph)).forward
    # With `fallback_random`, a seed gives the numbers that it gives in eager mode.
    return torch.compile(forward, fullgraph=True, options={"fallback_random": True})


class _Inductor:
    """It turns eager for good if Inductor fails, as it does on a machine with no C++ compiler."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._graph = graph
        self._compiled: Callable[..., Any] | None = None
        self._failed = False

    def __call__(self, *given: Any) -> Any:
        if self._failed or (self._compiled is None and is_capturing(_tensors(given))):
            return self._graph(*given)
        try:
            self._compiled = self._compiled or _compile(self._graph)
            return self._compiled(*given)
        except internals.COMPILE_ERRORS as error:
            log.debug("Inductor could not compile a graph.", exc_info=True)
            cause = str(error).strip().partition("\n")[0]
        results = self._graph(*given)  # if the inputs are at fault, this raises, and Inductor is kept
        self._failed = True
        warnings.warn(f"Inductor cannot compile what tensorgraft leaves to PyTorch. {cause}", stacklevel=2)
        return results


def _tensors(given: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    return tuple(item for item in given if isinstance(item, torch.Tensor))
