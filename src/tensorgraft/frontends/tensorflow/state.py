"""Refusing graphs whose answers depend on more than their inputs: an engine would get them wrong."""

import re
from collections.abc import Iterable
from typing import Any

from tensorgraft.errors import ModelError
from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.library import all_nodes
from tensorgraft.frontends.tensorflow.quiet import op_def_registry

_WRITES = re.compile(r"Assign|(Resource)?(Sparse)?Apply[A-Z]|Resource(Scatter|StridedSliceAssign|CountUpTo)")
_DRAWS = re.compile(r"Rng|Stateful(Uniform|Standard|Truncated|Random)|Random|.*TruncatedNormal|Multinomial")
VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_PYTHON = ("EagerPyFunc", "PyFunc", "PyFuncStateless")
# Marked as stateful, but they keep nothing from one call to the next.
_HARMLESS = re.compile(r"(Assert|Print|PrintV2|Case|If|While|StatefulPartitionedCall|(TensorArray|Stack).*)$")
_FOR_INFERENCE = "Export the model for inference, with training=False."


def require_no_writes(nodes: Iterable[Any], library: Any) -> None:
    """Variables that the graph changes cannot be frozen."""
    for node in all_nodes(nodes, library):
        if _WRITES.match(node.op):
            raise ModelError(
                f"{_named(node)} changes a variable, so the model is stateful or in training mode. "
                f"{_FOR_INFERENCE} Pass any state as inputs and outputs."
            )


def require_inference(frozen: Frozen) -> None:
    definition = frozen.definition
    require_no_writes(definition.node, definition.library)
    for node in all_nodes(definition.node, definition.library):
        if why := _objection(node, traced=frozen.trace is not None):
            raise ModelError(f"{_named(node)} {why}")


def _objection(node: Any, *, traced: bool) -> str | None:
    if node.op.startswith("FusedBatchNorm") and (
        "is_training" not in node.attr or node.attr["is_training"].b
    ):
        # Instance and layer normalisation are written this way too, with no running statistics to update.
        if "exponential_avg_factor" in node.attr and node.attr["exponential_avg_factor"].f != 1:
            return f"is in training mode. {_FOR_INFERENCE}"
    elif _DRAWS.match(node.op):
        return f"draws random numbers, as in training. {_FOR_INFERENCE} Pass any noise as an input."
    elif node.op in VARIABLES:
        return "is a variable, so the graph is not frozen. Freeze it, or give the SavedModel."
    elif node.op in _PYTHON:
        return (
            None if traced else "calls a Python function, which no file holds. Give the Keras model itself."
        )
    elif getattr(op_def_registry.get(node.op), "is_stateful", False) and not _HARMLESS.match(node.op):
        return (
            "is stateful, as tables, iterators and files are. Do that step outside the model, and name the "
            "tensor after it in `inputs`."
        )
    return None


def _named(node: Any) -> str:
    return f"Node '{node.name}' ({node.op})"
