"""ONNX Runtime's fused operators, as the standard ones that they stand for.

Its model optimiser writes them into files. A form that is not covered here stays as it is, for the host.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from tensorgraft.graph.editor import Editor
from tensorgraft.graph.inference import infer
from tensorgraft.graph.nodes import constant, is_needed, operand
from tensorgraft.graph.opset import AXES_AS_INPUT, CONTRIB, HAS_LAYER_NORMALIZATION

_COUNTS_KEYS = "tensorgraft.counts_keys"

Outputs = dict[int, ir.Value]  # by their places; none if the form is not covered


def expand(model: ir.Model, editor: Editor, node: ir.Node) -> None:
    """The node's inputs have their types already."""
    opset = model.opset_imports[""]
    # ONNX Runtime also keeps two of its own in the standard domain.
    squatting = node.op_type == "SimplifiedLayerNormalization" or (
        node.op_type == "LayerNormalization" and opset < HAS_LAYER_NORMALIZATION
    )
    rule = _RULES.get(node.op_type) if node.domain == CONTRIB or (squatting and not node.domain) else None
    if rule is None or any(x and (x.dtype is None or x.shape is None) for x in node.inputs):
        return
    infer(model, node)  # which refuses an invalid one
    outputs = rule(_Expansion(editor, node, opset))
    if all(place in outputs for place, value in enumerate(node.outputs) if is_needed(value)):
        editor.replace(node, [outputs.get(place, old) for place, old in enumerate(node.outputs)], rename=True)
        return
    while editor.added:
        editor.remove(editor.added.pop())


@dataclass(frozen=True)
class _Expansion:
    editor: Editor
    node: ir.Node
    opset: int

    def __call__(self, op: str, *inputs: ir.Value | ArrayLike | None, **attributes: Any) -> ir.Value:
        return self.editor.insert(self.node, op, *(x for x in inputs if x is not None), **attributes)

    def __getitem__(self, index: int) -> Any:
        return operand(self.node, index)

    @property
    def dtype(self) -> ir.DataType:
        return next(x.dtype for x in self.node.inputs if x and x.dtype and x.dtype.is_floating_point())

    def number(self, number: ArrayLike) -> np.ndarray:
        return np.array(number, self.dtype.numpy())

    def plus(self, x: ir.Value, *addends: ir.Value | None) -> ir.Value:
        for addend in filter(None, addends):
            x = self("Add", x, addend)
        return x

    def normalised(self, x: ir.Value, gain: ir.Value, bias: ir.Value | None, epsilon: float) -> ir.Value:
        def mean(x: ir.Value) -> ir.Value:
            return (
                self("ReduceMean", x, [-1])
                if self.opset >= AXES_AS_INPUT
                else self("ReduceMean", x, axes=[-1])
            )

        x = self("Cast", x, to=ir.DataType.FLOAT)
        x = x if "Simplified" in self.node.op_type else self("Sub", x, mean(x))
        floor = np.float32(self.node.attributes.get_float("epsilon", epsilon))
        x = self("Div", x, self("Sqrt", self("Add", mean(self("Pow", x, np.float32(2))), floor)))
        return self.plus(self("Mul", self("Cast", x, to=gain.dtype), gain), bias)


def _activation(node: ir.Node) -> tuple[str, list[np.float32], dict[str, float]]:
    """The activation fused into a convolution or a GEMM: its operator, further inputs and attributes."""
    op = node.attributes.get_string("activation", "") or "Identity"
    numbers = node.attributes.get_floats("activation_params", ())
    if op == "Clip":
        return op, list(map(np.float32, numbers)), {}
    named = {
        name.removeprefix("activation_"): attribute.value
        for name, attribute in node.attributes.items()
        if name in ("activation_alpha", "activation_beta", "activation_gamma")
    }
    return op, [], named | dict(zip(("alpha", "beta"), numbers, strict=False))


def _activated(e: _Expansion) -> Outputs:
    op, bounds, attributes = _activation(e.node)
    own = {name: value for name, value in e.node.attributes.items() if not name.startswith("activation")}
    result = e.plus(e(e.node.op_type.removeprefix("Fused"), e[0], e[1], e[2], **own), e[3])
    if op == "HardSwish":  # it is newer than some files that name it here
        return {0: e("Mul", result, e("HardSigmoid", result, alpha=1 / 6, beta=0.5))}
    return {0: e(op, result, *map(e.number, bounds), **attributes)}


def _matmul(e: _Expansion) -> Outputs:
    def factor(x: Any, side: str) -> Any:
        order = list(range(len(x.shape)))
        if len(order) > 2 and e.node.attributes.get_int(f"transBatch{side}"):
            order.insert(-1, order.pop(0))
        if len(order) > 1 and e.node.attributes.get_int(f"trans{side}"):
            order[-2:] = order[-1], order[-2]
        return x if order == sorted(order) else e("Transpose", x, perm=order)

    product, alpha = (
        e("MatMul", factor(e[0], "A"), factor(e[1], "B")),
        e.node.attributes.get_float("alpha", 1),
    )
    return {0: product if alpha == 1 else e("Mul", product, e.number(alpha))}


def _normalization(e: _Expansion) -> Outputs:
    last = e.node.attributes.get_int("axis", -1) in (-1, len(e[0].shape) - 1)
    return {0: e.normalised(e[0], e[1], e[2], 1e-5)} if last else {}


def _skip_normalization(e: _Expansion) -> Outputs:
    shift, bias = (None, e[3]) if "Simplified" in e.node.op_type else (e[3], e[4])
    total = e.plus(e[0], bias, e[1])
    return {0: e.normalised(total, e[2], shift, 1e-12), 3: total}


def _embedding(e: _Expansion) -> Outputs:
    total = e.plus(e("Gather", e[2], e[0]), e[1] and e("Gather", e[4], e[1]))
    length = e("Gather", e("Shape", e[0]), [1])
    total = e("Add", total, e("Gather", e[3], e[8]) if e[8] else e("Slice", e[3], [0], length))
    outputs = {0: e.normalised(total, e[5], e[6], 1e-12), 2: total}
    if e[7]:
        real = e("Cast", e("Equal", e[7], np.int32(1)), to=ir.DataType.INT32)
        outputs[1] = e("Squeeze", e("ReduceSum", real, [1]), [1])
        outputs[1].meta[_COUNTS_KEYS] = True
    return outputs


def _gelu(e: _Expansion) -> Outputs:
    x = e.plus(e[0], e[1])
    if e.node.op_type == "FastGelu":
        cubic = e("Add", x, e("Mul", e("Pow", x, e.number(3)), e.number(0.044715)))
        curve = e("Tanh", e("Mul", cubic, e.number(math.sqrt(2 / math.pi))))
    else:
        curve = e("Erf", e("Div", x, e.number(math.sqrt(2))))
    return {0: e("Mul", e("Mul", x, e("Add", curve, e.number(1))), e.number(0.5))}


def _quick_gelu(e: _Expansion) -> Outputs:
    return {
        0: e("Mul", e[0], e("Sigmoid", e("Mul", e[0], e.number(e.node.attributes.get_float("alpha", 1.702)))))
    }


def _attention(e: _Expansion) -> Outputs:
    if e[4] or e[6] or constant(e[1]) is None:
        return {}
    sizes = e.node.attributes.get_ints("qkv_hidden_sizes") or [e[1].shape[1] // 3] * 3
    return _attended(e, _parts(e, e.plus(e("MatMul", e[0], e[1]), e[2]), sizes), sizes, e[3], e[5])


def _multi_head_attention(e: _Expansion) -> Outputs:
    factors = [e[0], e[1], e[2]]
    if any(e.node.inputs[6:]) or not all(x and len(x.shape) == 3 and x.shape.is_static(2) for x in factors):
        return {}
    sizes = [x.shape[2] for x in factors]
    return _attended(
        e, list(map(e.plus, factors, _parts(e, e[3], sizes) if e[3] else [None] * 3)), sizes, e[4], e[5]
    )


def _parts(e: _Expansion, x: ir.Value, sizes: Sequence[int]) -> list[ir.Value]:
    return [e("Slice", x, [sum(sizes[:i])], [sum(sizes[: i + 1])], [-1]) for i in range(len(sizes))]


def _attended(
    e: _Expansion, factors: Sequence[ir.Value], sizes: Sequence[int], mask: Any, bias: ir.Value | None
) -> Outputs:
    attributes = e.node.attributes
    heads = attributes.get_int("num_heads", 0)
    if attributes.get_int("unidirectional", 0) or attributes.get_int("do_rotary", 0) or heads < 1:
        return {}
    query, key, value = (
        e("Transpose", e("Reshape", x, [0, 0, heads, size // heads]), perm=order)
        for x, size, order in zip(factors, sizes, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
    )
    scale = attributes.get_float("scale", 0.0) or (sizes[0] // heads) ** -0.5
    scores = e("Mul", e("Cast", e("MatMul", query, key), to=ir.DataType.FLOAT), np.float32(scale))
    scores = e.plus(scores, bias and e("Cast", bias, to=ir.DataType.FLOAT))
    if mask:
        if len(mask.shape) in (2, 3):
            seen = e("Greater", e("Unsqueeze", mask, [1, 2][: 4 - len(mask.shape)]), np.int32(0))
        elif mask.meta.get(_COUNTS_KEYS):
            places = e("Range", np.int64(0), e("Gather", e("Shape", key), np.int64(3)), np.int64(1))
            seen = e("Less", e("Cast", places, to=ir.DataType.INT32), e("Reshape", mask, [-1, 1, 1, 1]))
        else:
            return {}
        hiding = np.float32(attributes.get_float("mask_filter_value", -10000.0))
        scores = e("Add", scores, e("Where", seen, np.float32(0), hiding))
    mixed = e("MatMul", e("Cast", e("Softmax", scores, axis=-1), to=e.dtype), value)
    return {0: e("Reshape", e("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, sizes[2]])}


_RULES: dict[str, Callable[[_Expansion], Outputs]] = {
    "Attention": _attention,
    "EmbedLayerNormalization": _embedding,
    "MultiHeadAttention": _multi_head_attention,
    "QuickGelu": _quick_gelu,
    **dict.fromkeys(("FusedConv", "FusedGemm"), _activated),
    **dict.fromkeys(("FusedMatMul", "TransposeMatMul"), _matmul),
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu"), _gelu),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization"), _normalization),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_normalization),
}
