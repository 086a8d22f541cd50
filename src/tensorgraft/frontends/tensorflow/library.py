"""The functions that a graph calls: the bodies of its loops and branches, and what is not yet inlined."""

import uuid
from collections.abc import Iterable
from typing import Any

from tensorgraft.frontends.tensorflow.quiet import tf


def callees(nodes: Iterable[Any], library: Any) -> list[Any]:
    """The functions that the nodes call, at any depth."""
    unseen = {function.signature.name: function for function in library.function}
    found, pending = [], list(nodes) if unseen else []
    while pending:
        node = pending.pop()
        for name in called(node):
            if name in unseen:
                found.append(unseen.pop(name))
                pending += found[-1].node_def
    return found


def called(node: Any) -> list[str]:
    """The names of the functions that the node may call."""
    return [node.op, *(reference.name for reference in _references(node))]


def all_nodes(nodes: Iterable[Any], library: Any) -> list[Any]:
    """The nodes, and those of the functions that they call."""
    own = list(nodes)
    return own + [node for function in callees(own, library) for node in function.node_def]


def with_own_functions(definition: Any) -> Any:
    """A copy with uniquely named functions, since eager execution has one function table per process."""
    copy = tf.compat.v1.GraphDef()
    copy.CopyFrom(definition)
    suffix = uuid.uuid4().hex
    names = {f.signature.name: f"{f.signature.name}_{suffix}" for f in copy.library.function}
    for node in all_nodes(copy.node, copy.library):
        node.op = names.get(node.op, node.op)
        for reference in _references(node):
            reference.name = names.get(reference.name, reference.name)
    for function in copy.library.function:
        function.signature.name = names[function.signature.name]
    return copy


def _references(node: Any) -> list[Any]:
    return [named for value in node.attr.values() for named in (value.func, *value.list.func) if named.name]
