"""Dense layers, normalisations, reductions and the heads that a network is trained with."""

import onnx_ir as ir

from tensorgraft.frontends.mxnet.operators.table import Call, converts

_REDUCTIONS = {
    "mean": "ReduceMean", "prod": "ReduceProd", "sum": "ReduceSum", "sum_axis": "ReduceSum",
    "max": "ReduceMax", "max_axis": "ReduceMax", "min": "ReduceMin", "min_axis": "ReduceMin",
}  # fmt: skip


@converts("FullyConnected", weighted=True)
def fully_connected(call: Call) -> ir.Value:
    (width,) = call.sizes("num_hidden", 1)
    x, weight, *bias = call.weighted(width)
    call.require_shape(weight, width, None)
    if call.flag("flatten", True):
        return call.add("Gemm", call.add("Flatten", x), weight, *bias, transB=1)
    y = call.add("MatMul", x, call.add("Transpose", weight))
    return call.add("Add", y, *bias) if bias else y


@converts("Embedding", weighted=True)
def embedding(call: Call) -> ir.Value:
    x, table = call.operands(2)
    (rows,), (width,) = call.sizes("input_dim", 1), call.sizes("output_dim", 1)
    call.require_shape(table, rows, width)
    call.ignore("dtype", "sparse_grad")
    return call.add("Gather", table, call.add("Clip", call.add("Cast", x, to=ir.DataType.INT64), 0, rows - 1))


@converts("BatchNorm", "BatchNorm_v1", "CuDNNBatchNorm", "_contrib_SyncBatchNorm", weighted=True)
def batch_norm(call: Call) -> ir.Value:
    x, gamma, beta, mean, variance = call.operands(5)
    call.ignore("momentum", "use_global_stats", "output_mean_var", "ndev", "key")
    for vector in (gamma, beta, mean, variance):
        call.require_shape(vector, gamma.const_value.size if gamma.const_value else None)
    if call.flag("fix_gamma", True):
        gamma = call.add("Expand", 1.0, call.add("Shape", gamma))
    epsilon, axis = call.number("eps", 1e-3), call.integer("axis", 1)
    if axis == 1:
        return call.add("BatchNormalization", x, gamma, beta, mean, variance, epsilon=epsilon)
    scale = call.add("Div", gamma, call.add("Sqrt", call.add("Add", variance, epsilon)))
    shift = call.add("Sub", beta, call.add("Mul", mean, scale))
    return call.add("Add", call.add("Mul", x, call.along(scale, x, axis)), call.along(shift, x, axis))


@converts("InstanceNorm", weighted=True)
def instance_norm(call: Call) -> ir.Value:
    return call.add("InstanceNormalization", *call.operands(3), epsilon=call.number("eps", 1e-3))


@converts("LayerNorm", weighted=True)
def layer_norm(call: Call) -> ir.Value:
    x, gamma, beta = call.operands(3)
    call.ignore("output_mean_var")
    epsilon, axis = call.number("eps", 1e-5), call.integer("axis", -1)
    if axis == -1:
        return call.add("LayerNormalization", x, gamma, beta, epsilon=epsilon)
    centred = call.add("Sub", x, call.add("ReduceMean", x, [axis]))
    variance = call.add("ReduceMean", call.add("Mul", centred, centred), [axis])
    y = call.add("Div", centred, call.add("Sqrt", call.add("Add", variance, epsilon)))
    return call.add("Add", call.add("Mul", y, call.along(gamma, x, axis)), call.along(beta, x, axis))


@converts("L2Normalization")
def l2_normalization(call: Call) -> ir.Value:
    mode = call.choice("mode", ("instance", "channel", "spatial"), "instance")
    axes = [1] if mode == "channel" else _axes_from(call, 1 if mode == "instance" else 2)
    squares = call.add("Add", call.add("ReduceSumSquare", call.x, axes), call.number("eps", 1e-10))
    return call.add("Div", call.x, call.add("Sqrt", squares))


@converts("LRN")
def local_response(call: Call) -> ir.Value:
    alpha, beta, bias = call.number("alpha", 1e-4), call.number("beta", 0.75), call.number("knorm", 2)
    return call.add("LRN", call.x, size=call.sizes("nsize", 1)[0], alpha=alpha, beta=beta, bias=bias)


@converts(*_REDUCTIONS)
def reduce(call: Call) -> ir.Value:
    op, axes, keep = _REDUCTIONS[call.node.op], call.integers("axis"), int(call.flag("keepdims"))
    if call.flag("exclude") and axes:
        marks = call.add("ScatterElements", call.add("Expand", 1, _rank(call)), axes, [0] * len(axes))
        others = call.add("Reshape", call.add("NonZero", marks), [-1])
        return call.add(op, call.x, others, keepdims=keep, noop_with_empty_axes=1)
    y = call.add(op, call.x, axes or None, keepdims=keep)
    return y if keep else call.add("Expand", y, [1])  # MXNet has no scalars


@converts("softmax", "log_softmax")
def softmax(call: Call) -> ir.Value:
    call.require_off("use_length")
    call.choice("dtype", ("float16", "float32", "float64"), "float32")
    temperature = call.number("temperature", 1)
    x = call.x if temperature == 1 else call.add("Div", call.x, temperature)
    return call.add(
        "Softmax" if call.node.op == "softmax" else "LogSoftmax", x, axis=call.integer("axis", -1)
    )


@converts("SoftmaxActivation")
def softmax_activation(call: Call) -> ir.Value:
    channels = call.choice("mode", ("instance", "channel"), "instance") == "channel"
    return call.add("Softmax", call.x, axis=1 if channels else -1)


@converts("SoftmaxOutput", "Softmax", labelled=True)
def softmax_output(call: Call) -> ir.Value:
    call.ignore("grad_scale", "ignore_label", "use_ignore", "normalization", "out_grad", "smooth_alpha")
    channels, last = call.flag("multi_output"), call.flag("preserve_shape")
    if channels or last:
        return call.add("Softmax", call.x, axis=1 if channels else -1)
    rows = call.add("Softmax", call.add("Flatten", call.x), axis=1)
    return call.add("Reshape", rows, call.add("Shape", call.x))


@converts("LinearRegressionOutput", "MAERegressionOutput", "LogisticRegressionOutput", labelled=True)
def regression_output(call: Call) -> ir.Value:
    call.ignore("grad_scale")
    return call.add("Sigmoid" if call.node.op == "LogisticRegressionOutput" else "Identity", call.x)


def _rank(call: Call) -> ir.Value:
    return call.add("Shape", call.add("Shape", call.x))


def _axes_from(call: Call, first: int) -> ir.Value:
    return call.add("Range", first, call.add("Squeeze", _rank(call)), 1)
