"""Matching two clean models that should differ only in their weights."""

from collections.abc import Iterator

import onnx_ir as ir

from tensorgraft.errors import ModelError


def adopt_names(model: ir.Model, like: ir.Model) -> None:
    """Gives each node and value the name of its counterpart, since scales and precisions go by name."""
    ours, theirs = list(_parts(model)), list(_parts(like))
    for (name, form), (_, wanted) in zip(ours, theirs, strict=False):
        if form != wanted:
            raise _different(f"at '{name}' it has {form}, where the engine has {wanted}")
    if len(ours) != len(theirs):
        raise _different(f"it has {len(model.graph)} nodes, where the engine has {len(like.graph)}")
    pairs = [*zip(model.graph.inputs, like.graph.inputs, strict=True)]
    for node, old in zip(model.graph, like.graph, strict=True):
        node.name = old.name
        node.metadata_props.update(old.metadata_props)
        pairs += zip(node.outputs, old.outputs, strict=True)
    for value, counterpart in pairs:
        value.name = counterpart.name


def _parts(model: ir.Model) -> Iterator[tuple[str | None, str]]:
    """The inputs, nodes and outputs in order, each with a description that has no names and no weights."""
    numbers: dict[ir.Value, int] = {}

    def described(value: ir.Value | None) -> str:
        if value in numbers:
            return f"value {numbers[value]}"
        if value is None or value.dtype is None:
            return "nothing"
        sizes = (str(dim) if isinstance(dim, int) else "free" for dim in value.shape or ())
        return f"{value.dtype.name.lower()}[{', '.join(sizes)}]"

    for value in model.graph.inputs:
        yield value.name, f"an input of {described(value)}"
        numbers[value] = len(numbers)
    for node in model.graph:
        settings = [
            f"{name}={list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value}"
            for name, attribute in sorted(node.attributes.items())
            if attribute.type not in (ir.AttributeType.GRAPH, ir.AttributeType.TENSOR)
        ]
        results = f" with {len(node.outputs)} results" * (len(node.outputs) != 1)
        yield node.name, f"{node.op_type}({', '.join([*map(described, node.inputs), *settings])}){results}"
        for value in node.outputs:
            numbers[value] = len(numbers)
    for value in model.graph.outputs:
        yield value.name, f"{described(value)} as an output"


def _different(difference: str) -> ModelError:
    return ModelError(
        f"The model's architecture is not the engine's: {difference}. Export it as the first one was, with "
        "any LoRA weights merged, or compile it as a new engine."
    )
