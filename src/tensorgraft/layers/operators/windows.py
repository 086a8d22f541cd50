"""Operators that slide a window: convolutions, pools, and reductions that are global pools."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from tensorgraft.layers.layer import Conv, Pool, Window
from tensorgraft.layers.operators.draft import Draft, channels_last, natural, permute
from tensorgraft.layers.operators.table import (
    Unsupported,
    constant_array,
    dims,
    lowers,
    operand,
    optional_operand,
)


@lowers("Conv")
def conv(draft: Draft, node: ir.Node) -> None:
    weight = constant_array(operand(node, 1), "weights")
    given = optional_operand(node, 2)
    bias = np.zeros(len(weight)) if given is None else constant_array(given, "bias")
    window = _window(node, weight.shape[2:])
    groups = node.attributes.get_int("group", 1)
    shape = dims(operand(node, 0))
    fits = len(shape) == weight.ndim and shape[1] == weight.shape[1] * groups and len(weight) % groups == 0
    if not fits or bias.shape != weight.shape[:1]:
        raise Unsupported("weights, bias and input whose shapes do not match")
    order = channels_last(weight.ndim)
    layer = Conv(
        nodes=(str(node.name),),
        input=draft.read(operand(node, 0), order),
        output=draft.write(node.outputs[0], order),
        weight=weight.reshape(*weight.shape[:2], *window.size).transpose(0, 2, 3, 1),
        bias=bias.astype(np.float32),
        window=window,
        groups=groups,
    )
    draft.add(layer)


@lowers("MaxPool", "AveragePool")
def pool(draft: Draft, node: ir.Node) -> None:
    source, output = operand(node, 0), node.outputs[0]
    window = _window(node, node.attributes.get_ints("kernel_shape", ()))
    if _misses_image(window, _pair(dims(source)[2:], 1), _pair(dims(output)[2:], 1)):
        raise Unsupported("a window that covers nothing but padding")
    order = channels_last(len(dims(source)))
    layer = Pool(
        nodes=(str(node.name),),
        input=draft.read(source, order),
        output=draft.write(output, order),
        kind=_kind(node),
        window=window,
        count_padding=bool(node.attributes.get_int("count_include_pad", 0)),
    )
    draft.add(layer)


@lowers("GlobalMaxPool", "GlobalAveragePool")
def global_pool(draft: Draft, node: ir.Node) -> None:
    _reduce(draft, node, range(2, len(dims(operand(node, 0)))))


@lowers("ReduceMax", "ReduceMean")
def reduce(draft: Draft, node: ir.Node) -> None:
    given = optional_operand(node, 1)
    axes = node.attributes.get_ints("axes", ()) if given is None else constant_array(given, "axes").tolist()
    _reduce(draft, node, axes)


def _reduce(draft: Draft, node: ir.Node, axes: Sequence[int]) -> None:
    source, output = operand(node, 0), node.outputs[0]
    rank = len(dims(source))
    kept = sorted(set(range(rank)) - {axis % rank for axis in axes})
    if not axes or len(kept) != 2 or kept[0] != 0:
        raise Unsupported("a reduction that does not leave exactly the first axis and one other")
    order = channels_last(rank, kept[1])
    space = permute(dims(source), order)[1:-1]
    layer = Pool(
        nodes=(str(node.name),),
        input=draft.read(source, order),
        output=draft.write(output, order if len(dims(output)) == rank else natural(2)),
        kind=_kind(node),
        window=Window(size=(math.prod(space[:-1]), space[-1])),
    )
    draft.add(layer)


def _kind(node: ir.Node) -> Literal["max", "average"]:
    return "max" if "Max" in node.op_type else "average"


def _window(node: ir.Node, size: Sequence[int]) -> Window:
    if len(size) not in (1, 2):
        raise Unsupported(f"a {len(size)}-D window")
    if node.attributes.get_string("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise Unsupported("automatic padding")
    pads = node.attributes.get_ints("pads", ())
    if any(pad < 0 for pad in pads):
        raise Unsupported("negative padding")
    return Window(
        size=_pair(size, 1),
        stride=_pair(node.attributes.get_ints("strides", ()), 1),
        dilation=_pair(node.attributes.get_ints("dilations", ()), 1),
        before=_pair(pads[: len(size)], 0),
        after=_pair(pads[len(size) :], 0),
    )


def _pair(values: Sequence[int], default: int) -> tuple[int, int]:
    """Height and width. A 1-D operator works along the width."""
    *_, height, width = default, default, *values
    return height, width


def _misses_image(window: Window, image: tuple[int, int], steps: tuple[int, int]) -> bool:
    for axis in (0, 1):
        starts = np.arange(steps[axis]) * window.stride[axis] - window.before[axis]
        places = starts[:, None] + np.arange(window.size[axis]) * window.dilation[axis]
        if not ((places >= 0) & (places < image[axis])).any(axis=1).all():
            return True
    return False
