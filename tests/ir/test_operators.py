import numpy as np
import pytest
from onnx import TensorProto

from tensorgraft.ir import reference
from tensorgraft.ir.expression import Constant, walk
from tests import models
from tests.ir.checks import checked, lowered, started


@pytest.mark.parametrize(
    ("space", "filters", "kernel", "attributes"),
    [
        ((7, 9), 5, (3, 3), {}),
        ((7, 9), 5, (2, 4), {"strides": [3, 2], "pads": [0, 3, 1, 0]}),
        ((11, 9), 5, (3, 2), {"dilations": [2, 3], "pads": [2, 1, 0, 1]}),
        ((7, 9), 4, (3, 3), {"group": 2}),
        ((7, 9), 6, (5, 5), {"group": 6, "stride": 2}),  # depthwise
        ((7, 9), 12, (3, 3), {"group": 6}),  # depthwise with a multiplier
        ((2, 2), 5, (1, 1), {"pads": [2] * 4}),  # some outputs see only padding
        ((7, 9), 1, (7, 9), {"auto_pad": "VALID", "bias": False}),
        ((13,), 5, (4,), {"strides": [2], "dilations": [2], "pads": [3, 1]}),
    ],
)
def test_convolutions(space, filters, kernel, attributes):
    b, x = started(("batch", 6, *space))
    checked(b.model(b.conv(x, 6, filters, kernel, **attributes)))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "AveragePool counting padding"])
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    ("space", "attributes"),
    [
        ((8, 9), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}),  # overhangs when rounding up
        ((7, 5), {"kernel_shape": [2, 3], "strides": [3, 1], "pads": [1, 0, 0, 2]}),
        ((5, 5), {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4}),  # the last window is dropped
        ((10, 9), {"kernel_shape": [3, 2], "strides": [2, 2], "dilations": [2, 3], "pads": [1] * 4}),
        ((12,), {"kernel_shape": [7], "strides": [3], "pads": [0, 3]}),
    ],
)
def test_pools(op, ceil_mode, space, attributes):
    b, x = started(("batch", 3, *space))
    counting = {"count_include_pad": 1} if "counting" in op else {}
    checked(b.model(b.op(op.split()[0], x, ceil_mode=ceil_mode, **attributes, **counting)))


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
@pytest.mark.parametrize("space", [(5,), (3, 7), (2, 3, 4)])
def test_global_pools(op, space):
    b, x = started(("batch", 3, *space))
    checked(b.model(b.op(op, x)))


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceMax"])
@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize(("opset", "axes"), [(13, [2, 3]), (18, [-1, -2]), (18, [1, 2]), (18, [1, 3])])
def test_reductions(op, keepdims, opset, axes):
    b, x = started(("batch", 3, 4, 5), opset)
    y = b.op(op, x, axes, keepdims=keepdims) if opset >= 18 else b.op(op, x, axes=axes, keepdims=keepdims)
    checked(b.model(y))


@pytest.mark.parametrize("addend", [None, (), (5,), (1, 5), (3, 1), (3, 5)])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm(addend, trans_a, trans_b):
    b, x = started((7, 3) if trans_a else (3, 7))
    operands = [b.weight(5, 7) if trans_b else b.weight(7, 5), "" if addend is None else b.weight(*addend)]
    checked(b.model(b.op("Gemm", x, *operands, alpha=0.7, beta=-2.0, transA=trans_a, transB=trans_b)))


@pytest.mark.parametrize("shape", [(7,), ("batch", 7), ("batch", 3, 7), (2, 3, 1, 4, 7)])
def test_matmul_at_any_rank(shape):
    b, x = started(shape)
    checked(b.model(b.op("MatMul", x, b.weight(7, 5))))


@pytest.mark.parametrize("shape", [("batch", 3), ("batch", 3, 5), (2, 3, 4, 5)])
def test_batch_normalization(shape):
    b, x = started(shape)
    checked(b.model(b.batchnorm(x, 3, epsilon=0.1)))


PLAIN = "Relu LeakyRelu Sigmoid HardSigmoid HardSwish Tanh Elu Selu Softplus Softsign Mish Gelu Erf Exp Log"
PLAIN += " Sqrt Reciprocal Neg Abs Floor Ceil Identity Dropout Clip Swish"


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        *((op, (), {}) for op in PLAIN.split()),
        *(("LeakyRelu", (), {"alpha": alpha}) for alpha in (-0.5, 0.0, 3.0)),
        *(("Pow", (exponent,), {}) for exponent in (1.0, 2, 3.0, 0.5, -0.5, -2.0)),
        *(("Clip", bounds, {}) for bounds in ((-1.0,), ("", 2.0), (-1.0, 2.0), (2.0, -1.0))),
        ("HardSigmoid", (), {"alpha": 0.3, "beta": 0.1}),
        ("Elu", (), {"alpha": 2.0}),
        ("Selu", (), {"alpha": 2.0, "gamma": 3.0}),
        ("Swish", (), {"alpha": 1.7}),
        ("Gelu", (), {"approximate": "tanh"}),
    ],
)
def test_functions_of_one_tensor_from_tiny_to_huge(op, operands, attributes):
    sizes = np.concatenate([np.geomspace(1e-6, 1e6, 60), np.linspace(0.05, 7, 60)])
    values = np.concatenate([-sizes, sizes]).astype(np.float32)
    b, x = started(values.shape, opset=24 if op == "Swish" else 22)
    model = b.model(b.op(op, x, *operands, **attributes))
    (expected,) = models.run(model, {"x": values}).values()
    np.testing.assert_allclose(reference.run(lowered(model), [values])[0], expected, rtol=1e-5, atol=1e-6)


def test_softplus_keeps_its_digits_far_below_zero():
    values = np.linspace(-80, 0, 500, dtype=np.float32)
    b, x = started(values.shape)
    (actual,) = reference.run(lowered(b.model(b.op("Softplus", x))), [values])
    np.testing.assert_allclose(actual, np.logaddexp(0, values.astype(np.float64)), rtol=3e-4)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu"])
@pytest.mark.parametrize("other", [(5,), (4, 1), (3, 1, 1), (2, 1, 4, 1), (2, 3, 4, 5)])
@pytest.mark.parametrize("is_constant", [False, True])
def test_broadcasting_against_a_channels_last_tensor(op, other, is_constant):
    b, x = started((2, 3, 4, 5))
    y = b.weight(*other) if is_constant else b.input("y", other)
    checked(b.model(b.op(op, b.conv(x, 3, 3), y)))


@pytest.mark.parametrize("op", ["Sum", "Mean", "Max", "Min"])
def test_three_operands_that_all_broadcast(op):
    b, x = started((4, 1))
    checked(b.model(b.op(op, b.weight(2, 1, 1), x, b.input("y", (5,)))))


@pytest.mark.parametrize(
    ("array", "shape"),
    [
        (np.full((3, 4, 5), 2), ()),
        (np.arange(3).reshape(3, 1, 1) + np.zeros((4, 5)), (3,)),
        (np.arange(5) + np.zeros((3, 4, 1)), (1, 1, 5, 1)),
    ],
)
def test_constants_shrink_along_axes_where_they_are_uniform(array, shape):
    b, x = started(("batch", 3, 4, 5))
    program = lowered(b.model(b.op("Max", b.conv(x, 3, 3), array.astype(np.float32))))
    found = [n for layer in program.layers for n in walk(layer.epilogue) if isinstance(n, Constant)]
    assert [constant.value.shape for constant in found] == [shape]


@pytest.mark.parametrize(
    "shape", [(0, -1), (0, 6, 20), (0, 24, 5), (0, 2, 3, 4, 5), (0, 5, 4, 6), (-1, 4, 5), (-1, 5), (-1, 1)]
)
@pytest.mark.parametrize("batch", ["batch", 2])
def test_reshapes_of_a_channels_last_tensor(shape, batch):
    b, x = started((batch, 3, 4, 5))
    checked(b.model(b.op("Reshape", b.conv(x, 3, 6), shape)))


def test_squeeze_unsqueeze_flatten_and_the_default_transpose():
    b, x = started((2, 1, 3, 5))
    y = b.op("Unsqueeze", b.op("Transpose", b.op("Squeeze", x, [1])), [0, -1])
    checked(b.model(y, b.op("Flatten", y, axis=2)))


def test_a_float16_model_keeps_its_types():
    b, x = started(("batch", 3, 5, 5), dtype=np.float16)
    y = b.op("Relu", b.op("Conv", x, b.weight(4, 3, 3, 3, dtype=np.float16), b.weight(4, dtype=np.float16)))
    program = checked(b.model(b.op("Cast", y, to=TensorProto.FLOAT)), tolerance=2e-3)
    assert program.layers[1].weight.dtype == np.float16


@pytest.mark.parametrize(
    ("space", "weight", "attributes"),
    [
        ((4, 5), (4, 3, 2, 2), {"strides": [2, 2]}),
        ((4, 5), (4, 3, 3, 4), {"strides": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 2]}),
        ((4, 5), (4, 3, 3, 2), {"strides": [2, 1], "dilations": [2, 3], "group": 2}),
        ((4, 5), (4, 1, 4, 4), {"strides": [2, 2], "pads": [1] * 4, "group": 4}),
        ((4, 5), (4, 3, 2, 2), {"strides": [3, 3], "pads": [2, 3, 3, 2]}),  # crops beyond the window's reach
        ((4, 5), (4, 3, 3, 3), {"strides": [2, 2], "output_shape": [8, 10]}),
        ((4, 5), (4, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_UPPER"}),
        ((4, 5), (4, 3, 3, 3), {"strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((4, 5), (4, 3, 3, 3), {}),
        ((6,), (4, 3, 5), {"strides": [3], "pads": [1, 2]}),
    ],
)
def test_transposed_convolutions(space, weight, attributes):
    b, x = started(("batch", 4, *space))
    bias = b.weight(weight[1] * attributes.get("group", 1))
    checked(b.model(b.op("ConvTranspose", x, b.weight(*weight), bias, **attributes)))


@pytest.mark.parametrize("constant", [None, 0, 1])
@pytest.mark.parametrize(
    "shapes",
    [((3, 4), (4, 5)), ((2, 1, 3, 4), (5, 4, 2)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((3, 4), (2, 4, 5))],
)
def test_matrix_products_broadcast(shapes, constant):
    b = models.Builder()
    factors = [b.weight(*s) if i == constant else b.input(f"x{i}", s) for i, s in enumerate(shapes)]
    checked(b.model(b.op("MatMul", *factors)))


@pytest.mark.parametrize("flags", [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("constant_left", [False, True])
def test_gemm_of_activations(flags, constant_left):
    b, x = started((4, 4))
    left, addend = b.weight(4, 4) if constant_left else b.input("a", (4, 4)), b.input("c", (4,))
    checked(b.model(b.op("Gemm", left, x, addend, alpha=0.5, beta=2.0, transA=flags[0], transB=flags[1])))


def test_comparisons_and_logic():
    b, x = started(("batch", 3, 8))
    x, y = b.op("Round", x), b.op("Round", b.input("y", ("batch", 1, 8)))
    truths = [b.op(op, x, y) for op in ("Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual")]
    truths += [b.op(op, truths[1], truths[4]) for op in ("And", "Or", "Xor")]
    truths += [b.op("Not", truths[0]), b.op("Cast", x, to=TensorProto.BOOL)]
    quotient = b.op("Div", x, y)
    truths += [b.op("IsNaN", quotient), b.op("IsInf", quotient), b.op("IsInf", quotient, detect_positive=0)]
    numbers = [b.op("Where", truths[0], x, 7.0), b.op("Cast", truths[2], to=TensorProto.FLOAT)]
    checked(b.model(*truths, *numbers))


def test_more_functions():
    b, x = started(("batch", 3, 8))
    ops = (
        "Sin",
        "Cos",
        "Tan",
        "Asin",
        "Acos",
        "Atan",
        "Sinh",
        "Cosh",
        "Asinh",
        "Acosh",
        "Atanh",
        "Sign",
        "Round",
    )
    results = [b.op(op, x) for op in ops] + [b.op(op, x, alpha=0.5) for op in ("Celu", "ThresholdedRelu")]
    results += [b.op("Pow", x, 2.5), b.op("Pow", 2.0, x), b.op("Mod", b.op("Mul", x, 9.0), -4.0, fmod=1)]
    checked(b.model(*results))
