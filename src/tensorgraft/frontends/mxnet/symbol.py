"""Parsing a `-symbol.json` file of any MXNet version into one representation."""

import json
import reprlib
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from tensorgraft import limits

VARIABLE = "null"


class Malformed(Exception):
    """A file is not what its format says. The message is a clause about the file."""


class Reference(NamedTuple):
    node: int
    output: int


@dataclass(frozen=True)
class Node:
    op: str
    name: str
    inputs: tuple[Reference, ...]
    attributes: dict[str, str]


@dataclass(frozen=True)
class Symbol:
    nodes: dict[int, Node]  # by their place in the file, in running order
    heads: tuple[Reference, ...]


def parse_symbol(data: bytes) -> Symbol:
    limits.NODES.require(data.count(b'"op"'), "The symbol")  # parsed, a node takes ten times its text
    try:
        document = json.loads(data)  # given bytes, it also takes a byte order mark and UTF-16
    except (ValueError, RecursionError) as error:
        raise Malformed(f"it is not JSON, or is truncated ({error})") from None
    entries = document.get("nodes") if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise Malformed("it has no list of 'nodes'")
    limits.NODES.require(len(entries), "The symbol")
    versioned = isinstance(document.get("attrs"), dict) and "mxnet_version" in document["attrs"]
    nodes = [_node(index, entry, len(entries), versioned) for index, entry in enumerate(entries)]
    heads = _references(document.get("heads"), "'heads'", len(nodes))
    if not heads:
        raise Malformed("it has no outputs")
    _add_moving_statistics(nodes)
    return Symbol({index: nodes[index] for index in _running_order(nodes)}, heads)


def _node(index: int, entry: Any, count: int, versioned: bool) -> Node:
    if not (isinstance(entry, dict) and _is_name(entry.get("op")) and _is_name(entry.get("name"))):
        raise Malformed(f"node {index} needs an 'op' and a 'name' of printable text")
    op, name = entry["op"], entry["name"]
    attributes: dict[str, str] = {}
    # Files with 'param' spell out every attribute, so this one is absent only from 0.7, which rounded up.
    if op == "Pooling" and "param" in entry and not versioned:
        attributes["pooling_convention"] = "full"
    for key in ("attr", "attrs", "param"):
        given = entry.get(key, {})
        if not isinstance(given, dict) or not all(isinstance(text, str) for text in given.values()):
            raise Malformed(f"the '{key}' of node '{name}' is not a table of strings")
        attributes |= given
    return Node(op, name, _references(entry.get("inputs", []), f"node '{name}'", count), attributes)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value != "" and value.isprintable()


def _references(given: Any, owner: str, count: int) -> tuple[Reference, ...]:
    if not isinstance(given, list):
        raise Malformed(f"{owner} has no list of references")
    for item in given:
        if not (isinstance(item, list) and len(item) in (2, 3) and all(type(n) is int for n in item)):
            raise Malformed(f"{owner} refers to {reprlib.repr(item)}, which is not [node, output]")
        if not 0 <= item[0] < count or item[1] < 0:
            raise Malformed(f"{owner} refers to {reprlib.repr(item)}, which is not among its {count} nodes")
    return tuple(Reference(*item[:2]) for item in given)


def _add_moving_statistics(nodes: list[Node]) -> None:
    """Before 0.9, auxiliary states were not inputs."""
    for index, node in enumerate(list(nodes)):
        if "BatchNorm" in node.op and len(node.inputs) == 3:
            added = Reference(len(nodes), 0), Reference(len(nodes) + 1, 0)
            nodes += [Node(VARIABLE, f"{node.name}_moving_{kind}", (), {}) for kind in ("mean", "var")]
            nodes[index] = replace(node, inputs=node.inputs + added)


def _running_order(nodes: list[Node]) -> list[int]:
    sources = {index: [reference.node for reference in node.inputs] for index, node in enumerate(nodes)}
    if all(source < index or not sources[source] for index in sources for source in sources[index]):
        return sorted(sources, key=lambda index: bool(sources[index]))  # the file's order, variables first
    try:
        return list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        raise Malformed(f"its graph has a cycle through node '{nodes[error.args[1][0]].name}'") from None
