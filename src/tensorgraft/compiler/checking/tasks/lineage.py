"""What the last operators of a graph say about the meaning of its outputs."""

from collections.abc import Collection, Iterator

import onnx_ir as ir

# With constant parameters, these leave scores as scores and labels as labels.
_NEUTRAL = {
    *("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Resize", "Clip"),
    *("GlobalAveragePool", "ReduceMean", "Add", "Sub", "Mul", "Div", "BatchNormalization"),
}
_SIZED = {"Reshape", "Resize"}  # their other inputs may be computed from shapes
# With any other operands, these leave an embedding one: they pick, pool or scale its vectors.
_POOLING = {*_NEUTRAL, "Gather", "Slice", "ReduceSum", "ReduceMax"} - {"Resize"}
_NORMALISING = {"LayerNormalization", "RMSNormalization", "LpNormalization", "ReduceL2", "Sqrt"}
_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "Attention", "LSTM", "GRU", "RNN"}

SELECTING = {"TopK", "NonMaxSuppression", "NonZero", "Compress", "EfficientNMS_TRT"}
DECIDING = {"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"}


def head(value: ir.Value) -> str | None:
    """The operator that gives the value its meaning."""
    while (node := value.producer()) is not None:
        sources = [v for v in node.inputs if v is not None and v.const_value is None]
        if node.op_type not in _NEUTRAL or not sources or (len(sources) > 1 and node.op_type not in _SIZED):
            return node.op_type
        value = sources[0]
    return None


def tail(value: ir.Value) -> set[str]:
    """The operators between the value and the last products before it."""
    return {node.op_type for node in _upstream(value, _PRODUCTS) if node.op_type not in _PRODUCTS}


def follows_product(value: ir.Value) -> bool:
    """False for an input that is handed back, or a mask made from one."""
    return any(node.op_type in _PRODUCTS for node in _upstream(value, _PRODUCTS))


def products_between(source: ir.Value, output: ir.Value) -> int:
    """How many products `output` takes, at the most, to be computed from `source`. 0 if it is not."""
    while (node := source.producer()) and node.op_type in ("Identity", "Transpose") and node.inputs[0]:
        source = node.inputs[0]
    upstream = set(_upstream(output, ()))
    depth = {source: 0}
    for node in filter(upstream.__contains__, source.graph or ()):
        if found := [depth[value] for value in node.inputs if value in depth]:
            depth |= dict.fromkeys(node.outputs, max(found) + (node.op_type in _PRODUCTS))
    return depth.get(output, 0)


def is_embedding(output: ir.Value) -> bool:
    """Whether the output is normalised vectors, pooled or not."""
    pending, seen = [output], set()
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or node in seen:
            continue
        seen.add(node)
        # A root is a norm only as a divisor.
        if node.op_type in _NORMALISING and ("Normalization" in node.op_type or _divides(value)):
            return True
        if node.op_type in _POOLING or node.op_type in ("Expand", "Max", "Reciprocal"):
            pending += filter(None, node.inputs[:1] if node.op_type in _SIZED else node.inputs)
    return False


def _divides(value: ir.Value) -> bool:
    return any(
        node.op_type == "Reciprocal"
        or (node.op_type, index) == ("Div", 1)
        or (node.op_type in ("Clip", "Expand", "Max") and _divides(node.outputs[0]))
        for node, index in value.uses()
    )


def _upstream(value: ir.Value, stops: Collection[str]) -> Iterator[ir.Node]:
    """The nodes whose values reach this one, as far back as an operator in `stops`."""
    pending, seen = [value], set()
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in seen and node.op_type != "Shape":
            seen.add(node)
            yield node
            pending += () if node.op_type in stops else filter(None, node.inputs)
