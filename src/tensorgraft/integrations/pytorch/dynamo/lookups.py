"""Deferring Dynamo's lookup of a graph's weights until after the kernels are launched.

Before each call, Dynamo walks from the model to every weight: a large part of the time before a launch.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from tensorgraft.integrations.pytorch import internals

_WRAPPERS = internals.dynamo_sources(
    "NNModuleSource", "UnspecializedNNModuleSource", "UnspecializedBuiltinNNModuleSource"
)
_ATTRIBUTES = internals.dynamo_sources("AttrSource", "UnspecializedParamBufferSource")
_ITEMS = internals.dynamo_sources("DictGetItemSource")


def defer(
    placeholders: Sequence[fx.Node], places: Collection[int]
) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Have Dynamo pass, at these places, what its walk starts from. The result finishes those walks."""
    walk = fx.Graph()
    given = walk.placeholder("given")
    reached: dict[object, fx.Node] = {}

    def reach(source: Any, place: int) -> tuple[Any, fx.Node]:
        """The start of the walk to a source, and the source's value. Unknown kinds of step stay Dynamo's."""
        if type(source) in _WRAPPERS:
            return reach(source.base, place)
        step: Callable[[Any, Any], Any]
        if type(source) in _ATTRIBUTES:
            step, key = getattr, source.member
        elif type(source) in _ITEMS and isinstance(source.index, str):
            step, key = operator.getitem, source.index
        else:
            if source not in reached:
                reached[source] = walk.call_function(operator.getitem, (given, place))
            return source, reached[source]
        start, holder = reach(source.base, place)
        if source not in reached:
            reached[source] = walk.call_function(step, (holder, key))
        return start, reached[source]

    values = []
    for place, node in enumerate(placeholders):
        if place in places and (argument := internals.graph_argument(node)):
            argument.source, value = reach(argument.source, place)
        else:
            value = walk.call_function(operator.getitem, (given, place))
        values.append(value)
    walk.output(tuple(values))
    return fx.GraphModule(torch.nn.Module(), walk).forward
