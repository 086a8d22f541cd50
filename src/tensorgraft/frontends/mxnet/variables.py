"""Telling weights from inputs among a symbol's variables, and inferring the inputs' shapes."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.errors import ModelError
from tensorgraft.frontends.mxnet.attributes import Attributes
from tensorgraft.frontends.mxnet.params import DTYPES, Array
from tensorgraft.frontends.mxnet.symbol import Node

_DATA = re.compile(r"data([0-9]{0,9})")
_WEIGHT_NAME = re.compile(r".*[_.](weight|bias|gamma|beta|(moving|running)_(mean|var))")
_WEIGHT_MARKS = ("__init__", "__lr_mult__", "__wd_mult__")
_KEEP_CHANNELS = {
    "Add", "AveragePool", "BatchNormalization", "Cast", "Clip", "Div", "Identity", "InstanceNormalization",
    "LeakyRelu", "MaxPool", "Mul", "Pad", "Relu", "Resize", "Sigmoid", "Sub", "Tanh",
}  # fmt: skip

Dims = list[int | None]


def computed_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Floats of every width become float32, since the build chooses the precision."""
    return dtype if dtype.kind in "biu" else np.dtype(np.float32)


def declare(
    variables: Sequence[Node], weights: Collection[str], arrays: Mapping[str, Array], source: Path
) -> dict[str, ir.Value]:
    """A value for each name, with inputs in calling order. `weights` are those that a layer reads as such."""
    # Some checkpoints also store the last batch.
    stored = {node.name for node in variables if node.name in arrays and node.name != "data"}
    others = [node for node in variables if node.name not in stored]
    if missing := [node.name for node in others if node.name in weights or _looks_like_weight(node)]:
        raise _missing(missing, arrays.keys() - stored, source)
    values = {node.name: _input(node) for node in sorted(others, key=_gluon_position)}
    named = {node.name: node for node in variables if node.name in stored}
    return values | {name: _weight(node, arrays[name]) for name, node in named.items()}


def _looks_like_weight(node: Node) -> bool:
    return bool(_WEIGHT_NAME.fullmatch(node.name)) or any(mark in node.attributes for mark in _WEIGHT_MARKS)


def _gluon_position(node: Node) -> int:
    """Gluon numbers a block's arguments, and lists them in the order that the graph reads them."""
    match = _DATA.fullmatch(node.name)
    return int(match[1] or 0) if match else 0


def _missing(names: list[str], unused: Collection[str], source: Path) -> ModelError:
    listed = ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
    hint = f" It holds others, such as {min(unused)!r}." if unused else ""
    return ModelError(
        f"'{source}' is missing the parameter{'s' * (len(names) > 1)} {listed}.{hint} Give the file that was "
        "written with the symbol, by `export` or `save_checkpoint`; `save_parameters` uses other names."
    )


def _weight(node: Node, array: Array) -> ir.Value:
    with np.errstate(all="ignore"):
        return ir.Value(name=node.name, const_value=ir.tensor(array.astype(_type(node), order="C")))


def _input(node: Node) -> ir.Value:
    sizes = [size if size and size > 0 else None for size in Attributes(node).optional_integers("__shape__")]
    kind = ir.TensorType(ir.DataType.from_numpy(_type(node)))
    return ir.Value(name=node.name, type=kind, shape=ir.Shape(sizes) if sizes else None)


def _type(variable: Node) -> np.dtype[Any]:
    """As in MXNet, a stored array is converted to the type of its variable."""
    return computed_type(DTYPES.get(Attributes(variable).integer("__dtype__", 0), DTYPES[0]))


def shape_inputs(graph: ir.Graph) -> None:
    """Gives inputs the rank and channels that the layers after them need. Other sizes stay free."""
    needs: dict[ir.Value | None, Dims] = {}
    for node in reversed(graph):
        if dims := _needed(node, needs.get(node.outputs[0])):
            needs.setdefault(node.inputs[0], dims)
    for index, value in enumerate(graph.inputs):
        if known := needs.get(value) if value.shape is None else list(value.shape):
            value.shape = ir.Shape([None if index else "batch", *known[1:]])


def _needed(node: ir.Node, output: Dims | None) -> Dims | None:
    """What the node needs of its first input, given what is needed of its output."""
    if node.op_type in ("Conv", "ConvTranspose"):
        weight, channels = node.inputs[1], None
        if weight is not None and weight.const_value is not None:
            first, second, *_ = weight.const_value.shape.numpy()
            channels = second * node.attributes.get_int("group", 1) if node.op_type == "Conv" else first
        return [None, channels, *[None] * len(node.attributes.get_ints("kernel_shape", ()))]
    if order := node.attributes.get_ints("perm"):
        fits = output is not None and len(output) == len(order)
        return [output[order.index(axis)] if output and fits else None for axis in range(len(order))]
    # Against another activation, an operand may be broadcast.
    alone = all(value is None or value.const_value is not None for value in node.inputs[1:])
    broadcasts = node.op_type in ("Add", "Sub", "Mul", "Div") and not alone
    return output if node.op_type in _KEEP_CHANNELS and not broadcasts else None
