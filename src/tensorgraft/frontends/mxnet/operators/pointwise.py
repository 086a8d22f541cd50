"""Elementwise operators."""

import onnx_ir as ir

from tensorgraft.frontends.mxnet.operators.table import Call, converts
from tensorgraft.frontends.mxnet.params import DTYPES
from tensorgraft.frontends.mxnet.variables import computed_type

_ACTIVATIONS = {
    "relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softrelu": "Softplus", "softsign": "Softsign",
    "mish": "Mish",
}  # fmt: skip
_UNARY = {
    "relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh", "softsign": "Softsign", "abs": "Abs", "exp": "Exp",
    "log": "Log", "sqrt": "Sqrt", "erf": "Erf", "negative": "Neg", "reciprocal": "Reciprocal", "sign": "Sign",
    "floor": "Floor", "ceil": "Ceil", "sin": "Sin", "cos": "Cos",
    "_copy": "Identity", "identity": "Identity", "BlockGrad": "Identity", "stop_gradient": "Identity",
}  # fmt: skip
_BINARY = {
    name: op
    for op, names in {
        "Add": ("elemwise_add", "_add", "_plus", "_Plus", "broadcast_add", "broadcast_plus"),
        "Sub": ("elemwise_sub", "_sub", "_minus", "_Minus", "broadcast_sub", "broadcast_minus"),
        "Mul": ("elemwise_mul", "_mul", "_Mul", "broadcast_mul"),
        "Div": ("elemwise_div", "_div", "_Div", "broadcast_div"),
        "Pow": ("_power", "_Power", "broadcast_power"),
        "Max": ("_maximum", "_Maximum", "broadcast_maximum"),
        "Min": ("_minimum", "_Minimum", "broadcast_minimum"),
    }.items()
    for name in names
}
_SCALAR_SECOND = {
    "_plus_scalar": "Add", "_PlusScalar": "Add", "_minus_scalar": "Sub", "_MinusScalar": "Sub",
    "_mul_scalar": "Mul", "_MulScalar": "Mul", "_div_scalar": "Div", "_DivScalar": "Div",
    "_power_scalar": "Pow", "_PowerScalar": "Pow", "_maximum_scalar": "Max", "_MaximumScalar": "Max",
    "_minimum_scalar": "Min", "_MinimumScalar": "Min",
}  # fmt: skip
_SCALAR_FIRST = {
    "_rminus_scalar": "Sub", "_RMinusScalar": "Sub", "_rdiv_scalar": "Div", "_RDivScalar": "Div",
    "_rpower_scalar": "Pow", "_RPowerScalar": "Pow",
}  # fmt: skip


@converts("Activation")
def activation(call: Call) -> ir.Value:
    return call.add(_ACTIVATIONS[call.choice("act_type", _ACTIVATIONS)], call.x)


@converts("LeakyReLU", weighted=True)
def leaky_relu(call: Call) -> ir.Value:
    kind = call.choice("act_type", ("leaky", "prelu", "rrelu", "elu", "selu", "gelu"), "leaky")
    slope = call.number("slope", 0.25)
    mean_slope = (call.number("lower_bound", 0.125) + call.number("upper_bound", 0.334)) / 2
    if kind == "prelu":
        x, gamma = call.operands(2)
        if gamma.const_value is None or len(gamma.const_value.shape) == 1:
            gamma = call.along(gamma, x, 1)
        return call.add("PRelu", x, gamma)
    if kind in ("selu", "gelu"):
        return call.add(kind.title(), call.x)
    op = "Elu" if kind == "elu" else "LeakyRelu"
    return call.add(op, call.x, alpha=mean_slope if kind == "rrelu" else slope)


@converts(*_UNARY)
def unary(call: Call) -> ir.Value:
    return call.add(_UNARY[call.node.op], call.x)


@converts("square")
def square(call: Call) -> ir.Value:
    return call.add("Mul", call.x, call.x)


@converts("rsqrt")
def reciprocal_root(call: Call) -> ir.Value:
    return call.add("Reciprocal", call.add("Sqrt", call.x))


@converts("hard_sigmoid")
def hard_sigmoid(call: Call) -> ir.Value:
    return call.add("HardSigmoid", call.x, alpha=call.number("alpha", 0.2), beta=call.number("beta", 0.5))


@converts("clip")
def clip(call: Call) -> ir.Value:
    return call.add("Clip", call.x, call.number("a_min"), call.number("a_max"))


@converts(*_BINARY)
def binary(call: Call) -> ir.Value:
    return call.add(_BINARY[call.node.op], *call.operands(2))


@converts(*_SCALAR_SECOND, *_SCALAR_FIRST)
def with_scalar(call: Call) -> ir.Value:
    call.ignore("is_int")
    if call.node.op in _SCALAR_FIRST:
        return call.add(_SCALAR_FIRST[call.node.op], call.number("scalar"), call.x)
    return call.add(_SCALAR_SECOND[call.node.op], call.x, call.number("scalar"))


@converts("add_n", "ElementWiseSum")
def add_all(call: Call) -> ir.Value:
    return call.add("Sum", *call.operands(call.integer("num_args", len(call.inputs))))


@converts("Dropout")
def dropout(call: Call) -> ir.Value:
    call.choice("mode", ("training",), "training")
    call.ignore("p", "axes")
    return call.add("Identity", call.x)


@converts("MakeLoss", "make_loss")
def loss(call: Call) -> ir.Value:
    call.ignore("grad_scale", "valid_thresh", "normalization")
    return call.add("Identity", call.x)


@converts("Cast", "cast", "amp_cast")
def cast(call: Call) -> ir.Value:
    dtypes = {dtype.name: dtype for dtype in DTYPES.values()}
    dtype = computed_type(dtypes[call.choice("dtype", dtypes)])
    return call.add("Cast", call.x, to=ir.DataType.from_numpy(dtype))


@converts("amp_multicast")
def cast_to_widest(call: Call) -> list[ir.Value]:
    call.ignore("cast_narrow")
    return [call.add("Identity", x) for x in call.operands(call.integer("num_outputs"))]
