"""Multiply-accumulates of ONNX nodes at batch 1, for the work that is left to the host.

Operators are looked up by name in any domain, so ONNX Runtime's fused and quantized forms count too.
A size or a trip count that depends on the data counts as 1.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import onnx_ir as ir

from tensorgraft.errors import ModelError
from tensorgraft.graph.nodes import bodies, constant, operand, reads, standard_op
from tensorgraft.graph.shapes import partial_shape
from tensorgraft.graph.simplify import simplify
from tensorgraft.shapes.dim import per_sample

Dims = tuple[int, ...]

_ENDLESS = 2**31 - 1  # exporters write a `while` loop with a trip count at least this large


def count_macs(nodes: Iterable[ir.Node]) -> Counter[ir.DataType]:
    """The multiply-accumulates of these nodes and their subgraphs, by the type of the factors."""
    macs: Counter[ir.DataType] = Counter()
    for node in nodes:
        if graphs := bodies(node):
            heaviest = max((count_macs(_inferred(node, body)) for body in graphs), key=Counter.total)
            macs.update({dtype: count * _trips(node) for dtype, count in heaviest.items()})
        elif (count := _COUNTS.get(node.op_type)) and (data := operand(node, 0)) and data.dtype is not None:
            quantizes = node.op_type.startswith("DynamicQuantize")
            macs[ir.DataType.INT8 if quantizes else data.dtype] += count(node)
    return macs


def _dims(value: ir.Value | None) -> Dims:
    return tuple(1 if dim is None else per_sample(dim) for dim in partial_shape(value) or (1,))


def _input(node: ir.Node, index: int) -> Dims:
    return _dims(operand(node, index))


def _convolution(node: ir.Node, weight: int = 1) -> int:
    filters, *window = _input(node, weight)
    return max(math.prod(_dims(node.outputs[0])), filters) * math.prod(window)


def _transposed_convolution(node: ir.Node) -> int:
    return math.prod(_input(node, 0)) * math.prod(_input(node, 1)[1:])


def _gemm(node: ir.Node) -> int:
    left = _input(node, 0)
    depth = left[-2] if node.attributes.get_int("transA", 0) and len(left) > 1 else left[-1]
    return math.prod(_dims(node.outputs[0])) * depth


def _recurrence(node: ir.Node) -> int:
    """Each step of each sequence meets every input weight and every recurrent weight once."""
    return math.prod(_input(node, 0)[:-1]) * (math.prod(_input(node, 1)) + math.prod(_input(node, 2)))


def _einsum(node: ir.Node) -> int:
    """Operands are contracted in pairs from the left, as ONNX Runtime does."""
    left, _, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    terms = [_labelled(term, _input(node, index)) for index, term in enumerate(left.split(","))]
    held, total = terms[0], 0
    for index, term in enumerate(terms[1:], start=2):
        held = {label: max(held.get(label, 1), term.get(label, 1)) for label in held | term}
        total += math.prod(held.values())
        later = set(result).union(*terms[index:])
        held = {label: size for label, size in held.items() if label in later or label.isdigit()}
    return total


def _labelled(term: str, dims: Dims) -> dict[str, int]:
    """Each label's size. The axes of an ellipsis are numbered from its last."""
    before, dots, after = term.partition("...")
    hidden = range(len(dims) - len(before) - len(after) if dots else 0)
    return dict(zip([*before, *map(str, reversed(hidden)), *after], dims, strict=False))


def _attention(node: ir.Node, past: int) -> int:
    """Scores and their weighted sum, from separate or packed queries, keys and values."""
    query, key = _input(node, 0), operand(node, 1)
    keys = _length(_dims(key)) if key is not None else _length(query)
    if (cached := operand(node, past)) is not None:
        keys += _length(_dims(cached))
    written = math.prod(_dims(node.outputs[0]))
    return keys * (written + (math.prod(query) if key is not None else written))


def _length(dims: Dims) -> int:
    """Heads come before the length in four dimensions, and after it in three or five."""
    return dims[2] if len(dims) == 4 else dims[min(1, len(dims) - 1)]


def _projected_attention(node: ir.Node, past: int) -> int:
    """ONNX Runtime's form, which also computes the queries, keys and values."""
    tokens, weight = _input(node, 0)[:-1], _input(node, 1)
    keys = tokens[-1] if tokens else 1
    if (cached := operand(node, past)) is not None:
        keys += _length(_dims(cached)[1:] or (1,))
    query, _, value = node.attributes.get_ints("qkv_hidden_sizes") or [weight[-1] // 3] * 3
    return math.prod(tokens) * (math.prod(weight) + keys * (query + value))


def _linear_model(node: ir.Node) -> int:
    return math.prod(_input(node, 0)[:-1]) * len(node.attributes.get_floats("coefficients", ()))


_COUNTS: Mapping[str, Callable[[ir.Node], int]] = {
    **dict.fromkeys(
        ("Conv", "ConvInteger", "DeformConv", "FusedConv", "NhwcConv", "NhwcFusedConv"), _convolution
    ),
    "QLinearConv": partial(_convolution, weight=3),
    **dict.fromkeys(("ConvTranspose", "ConvTransposeWithDynamicPads"), _transposed_convolution),
    **dict.fromkeys(("Gemm", "FusedGemm", "QGemm", "MatMul", "FusedMatMul", "TransposeMatMul"), _gemm),
    **dict.fromkeys(("MatMulInteger", "MatMulInteger16", "MatMulIntegerToFloat", "QLinearMatMul"), _gemm),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulBnb4", "MatMulNBits"), _gemm),
    **dict.fromkeys(("RNN", "GRU", "LSTM", "AttnLSTM", "DynamicQuantizeLSTM"), _recurrence),
    "Einsum": _einsum,
    "Attention": lambda node: (_projected_attention if node.domain else _attention)(node, past=4),
    "QAttention": partial(_projected_attention, past=8),
    "MultiHeadAttention": partial(_attention, past=6),
    "GroupQueryAttention": partial(_attention, past=3),
    **dict.fromkeys(("LinearClassifier", "LinearRegressor"), _linear_model),
}


def _trips(node: ir.Node) -> int:
    if standard_op(node) == "Loop" and (count := constant(operand(node, 0))) is not None:
        return int(count.item()) if 0 <= count.item() < _ENDLESS else 1
    if standard_op(node) == "Scan":
        states, axes = _scanned(node)
        return _input(node, states)[axes[0]]
    return 1


def _scanned(scan: ir.Node) -> tuple[int, Sequence[int]]:
    """How many of a Scan's inputs are states, and the axis along which it reads each of the others."""
    count = scan.attributes.get_int("num_scan_inputs", 1)
    return len(scan.inputs) - count, scan.attributes.get_ints("scan_input_axes", [0] * count)


def _inferred(node: ir.Node, body: ir.Graph) -> ir.Graph:
    """A copy of a subgraph that stands alone, with the shapes of its first run."""
    assert node.graph is not None
    graph = body.clone(allow_outer_scope_values=True)
    for index, (value, given) in enumerate(zip(graph.inputs, node.inputs, strict=False)):
        if given is not None and given.shape is not None:
            dims = list(_dims(given) if len(given.shape) else ())
            if standard_op(node) == "Scan" and index >= (scan := _scanned(node))[0]:
                del dims[scan[1][index - scan[0]]]
            value.type, value.shape = given.type, ir.Shape(dims)
    outer = {value: _stand_in(value) for value in reads(node)}
    for inner in graph.all_nodes():
        for index, read in enumerate(inner.inputs):
            if read in outer:
                inner.replace_input_with(index, outer[read])
    for value in (value for value in outer.values() if value.uses()):
        (graph.inputs.append if value.const_value is None else graph.register_initializer)(value)
    graph.opset_imports.update(node.graph.opset_imports)
    with suppress(ModelError):  # a branch that is never taken need not fit the shapes
        simplify(ir.Model(graph, ir_version=10))
    return graph


def _stand_in(value: ir.Value) -> ir.Value:
    shape = ir.Shape(_dims(value)) if value.shape else value.shape
    return ir.Value(name=value.name, type=value.type, shape=shape, const_value=value.const_value)
