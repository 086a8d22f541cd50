"""Node names as the user's file has them, kept through every rewrite."""

import difflib
import json
from collections.abc import Collection, Iterable

import onnx_ir as ir

from tensorgraft.errors import InputError

_KEY, _SAME = "tensorgraft.names", "tensorgraft.same_values"


def remember(model: ir.Model) -> None:
    """Records the names in metadata, in place of the exporter's, which holds stack traces and local paths."""
    nodes = list(model.graph.all_nodes())
    _record(model.graph, {node.name for node in nodes if node.name} | _recorded(model.graph))
    for node in nodes:
        node.doc_string = None
        _record(node, names_of(node))


def names_of(node: ir.Node) -> set[str]:
    """The node's own name and those of the file's nodes whose work it does."""
    return _recorded(node) | ({node.name} if node.name else set())


def absorb(node: ir.Node, folded: ir.Node) -> None:
    _record(node, names_of(node) | names_of(folded))


def stand_in(value: ir.Value, old: ir.Value) -> None:
    """Records that `value` has the rows of `old`, in another order."""
    assert old.shape is not None
    value.meta[_KEY] = source_of(old, len(old.shape) - 1)


def same_values(value: ir.Value, old: ir.Value) -> None:
    """Records that `value` is `old` with a border, so that the statistics of `old` describe it."""
    value.meta[_SAME] = old.name


def source_of(value: ir.Value, axis: int) -> tuple[str, int]:
    """The clean model's value and axis that have the same elements at each place along this axis."""
    last = value.shape is not None and axis == len(value.shape) - 1
    name = str(value.meta.get(_SAME, value.name))
    source: tuple[str, int] = value.meta[_KEY] if last and _KEY in value.meta else (name, axis)
    return source


def select(model: ir.Model, names: Collection[str]) -> set[ir.Node]:
    """The nodes that do the work of the named ones. A node that was folded to nothing selects none."""
    if not names:
        return set()
    known = {node: names_of(node) for node in model.graph}
    require_known(names, _recorded(model.graph).union(*known.values()), "node")
    return {node for node, aliases in known.items() if not aliases.isdisjoint(names)}


def require_known(names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            spellings = {other.lower(): other for other in sorted(known)}
            nearest = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)
            hint = f" Did you mean '{spellings[nearest[0]]}'?" if nearest else ""
            raise InputError(f"The model has no {kind} named '{name}'.{hint}")


def _recorded(holder: ir.Node | ir.Graph) -> set[str]:
    return set(json.loads(holder.metadata_props.get(_KEY, "[]")))


def _record(holder: ir.Node | ir.Graph, names: set[str]) -> None:
    holder.metadata_props.clear()
    holder.metadata_props[_KEY] = json.dumps(sorted(names))
