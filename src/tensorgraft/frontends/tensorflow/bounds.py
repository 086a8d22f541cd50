"""Checking a TensorFlow graph against the size limits, before TensorFlow imports or runs any of it."""

import math
import re
from collections.abc import Iterable
from typing import Any

from tensorgraft import limits
from tensorgraft.errors import ModelError
from tensorgraft.frontends.tensorflow.library import all_nodes, called
from tensorgraft.frontends.tensorflow.quiet import tf

_FILE_OPS = re.compile(
    r"(Read|Write)File|ImmutableConst|MatchingFiles|Save(V2|Slices)?|MergeV2Checkpoints|LoadAndRemapMatrix|"
    r"GenerateVocabRemapping|InitializeTableFromTextFile.*|Debug(Identity|Nan|Numeric).*|.*(Dataset|Reader|Writer).*"
)
_SCALAR_BYTES = 8  # in a message, at the most


def require_graph(definition: Any, label: str) -> None:
    functions = {function.signature.name: function.node_def for function in definition.library.function}
    limits.NODES.require(len(definition.node) + sum(map(len, functions.values())), label)
    known: dict[str, tuple[int, int]] = {}

    def measure(nodes: Any, depth: int) -> tuple[int, int]:
        """The node count after inlining, and the nesting depth."""
        limits.NESTING.require(depth, label)
        count, levels = len(nodes), 0
        for name in (name for node in nodes for name in called(node) if name in functions):
            more, below = known.get(name) or known.setdefault(name, measure(functions[name], depth + 1))
            count, levels = count + more, max(levels, below + 1)
            limits.NESTING.require(depth + levels, label)
            limits.NODES.require(count, label)
        return count, levels

    measure(definition.node, 0)
    stored = filled = 0
    for node in all_nodes(definition.node, definition.library):
        if node.op == "Const":  # one value may stand for all of a constant's elements
            tensor = node.attr["value"].tensor
            filled += _size(node, tensor.tensor_shape, tensor.dtype)
            stored += tensor.ByteSize()
        elif "shape" in node.attr and "dtype" in node.attr:  # an input or a variable
            _size(node, node.attr["shape"].shape, node.attr["dtype"].type)
    limits.require_growth(stored, filled, label)


def require_no_files(nodes: Iterable[Any], library: Any) -> None:
    for node in all_nodes(nodes, library):
        if _FILE_OPS.fullmatch(node.op) or (node.op == "PrintV2" and b"://" in node.attr["output_stream"].s):
            raise ModelError(
                f"Node '{node.name}' ({node.op}) is stateful, and may read or write any file. Do that step "
                "outside the model, and name the tensor after it in `inputs`."
            )


def _size(node: Any, shape: Any, dtype: int) -> int:
    sizes, width = [max(dim.size, 1) for dim in shape.dim], tf.as_dtype(dtype).size or _SCALAR_BYTES
    limits.require_tensor(sizes, width, f"Node '{node.name}'")
    return int(math.prod(sizes) * width)
