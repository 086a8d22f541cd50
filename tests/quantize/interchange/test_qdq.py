"""Q/DQ models from other tools keep their scales and their answers."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import tensorgraft as tg
from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tensorgraft.quantize.interchange.fixed import Scale
from tensorgraft.quantize.interchange.qdq import strip
from tests import models


def pair(b, x, scale, zero, output=None, **attributes):
    scale = np.asarray(scale, np.float32)
    stored = b.op("QuantizeLinear", x, scale, zero, **attributes)
    return b.op("DequantizeLinear", stored, scale, zero, outputs=[output] if output else 1, **attributes)


def stripped(proto):
    model = clean(read(proto))
    scales = strip(model)
    result = ir.to_proto(model)
    onnx.checker.check_model(result)
    return result, scales


def operators(proto):
    return [node.op_type for node in proto.graph.node]


def assert_same_answers(original, result, tolerance, inputs=None):
    inputs = inputs or models.feeds(original)
    expected, actual = models.run(original, inputs), models.run(result, inputs)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("zero", "signed"), [(np.uint8(0), -128), (np.int8(-128), -128), (np.int8(5), 5)])
def test_a_relu_that_the_range_implies_is_kept(zero, signed):
    b = models.Builder()
    original = b.model(pair(b, b.input("x", ("batch", 64)), 2**-8, zero, "y"))
    result, scales = stripped(original)
    assert operators(result) == ["Clip"]
    assert scales.activations == {"y": Scale(2**-8, signed)}
    assert_same_answers(original, result, 2**-9)


def test_without_a_zero_point_the_type_is_uint8():
    b = models.Builder()
    stored = b.op("QuantizeLinear", b.input("x", (2, 8)), 0.5)
    _, scales = stripped(b.model(b.op("DequantizeLinear", stored, 0.5, outputs=["y"])))
    assert scales.activations == {"y": Scale(0.5, -128)}


@pytest.mark.parametrize("stored", [False, True], ids=["float weights", "int8 weights"])
@pytest.mark.parametrize("product", ["Conv", "Gemm", "MatMul", "Transpose"])
def test_weights_keep_a_scale_for_each_output_channel(stored, product):
    b = models.Builder()
    shape, axis = {"Conv": ((4, 6, 1, 1), 0), "MatMul": ((6, 4), 1)}.get(product, ((4, 6), 0))
    scale, zero = np.float32([0.01, 0.02, 0.005, 0.1]), np.zeros(4, np.int8)
    if stored:
        w = b.op("DequantizeLinear", b.random.integers(-128, 128, shape, np.int8), scale, zero, axis=axis)
    else:
        w = pair(b, b.weight(*shape), scale, zero, axis=axis)
    if product == "Transpose":
        product, w = "MatMul", b.op("Transpose", w)
    x = pair(b, b.input("x", (2, 6, 1, 1) if product == "Conv" else (2, 6)), 0.25, np.int8(0))
    original = b.model(b.op(product, x, w, name="product", **({"transB": 1} if product == "Gemm" else {})))
    result, scales = stripped(original)
    assert len(operators(result)) == 2
    np.testing.assert_array_equal(scales.weights["product"], scale)
    on_the_grid = {"x": np.rint(models.feeds(original)["x"] * 4) / 4}
    assert_same_answers(original, result, 1e-4, on_the_grid)


def test_repeated_pairs_become_one_tensor():
    b = models.Builder()
    x = b.input("x", (2, 3, 4))
    first, second = (pair(b, x, 0.02, np.int8(0)) for _ in range(2))
    flat = pair(b, b.op("Flatten", first), 0.02, np.int8(0))
    original = b.model(b.op("Neg", flat), b.op("Abs", second))
    result, _ = stripped(original)
    assert sorted(operators(result)) == ["Abs", "Clip", "Flatten", "Neg"]
    assert_same_answers(original, result, 0.0101)


def test_each_reader_keeps_its_own_range():
    b = models.Builder()
    x = b.input("x", (2, 32))
    original = b.model(
        pair(b, x, 0.002, np.uint8(0), "narrow"), pair(b, x, 0.02, np.int8(0), "wide"), b.op("Neg", x)
    )
    result, scales = stripped(original)
    assert set(scales.activations) == {"narrow", "wide"}
    assert_same_answers(original, result, 0.0101)


def test_integer_inputs_and_outputs_stay_integers():
    b = models.Builder()
    x = b.op("DequantizeLinear", b.input("x", (2, 8), np.uint8), 0.5, np.uint8(3), outputs=["real"])
    original = b.model(b.op("QuantizeLinear", b.op("Neg", x), 0.25, np.int8(0)))
    result, scales = stripped(original)
    assert scales.activations == {"real": Scale(0.5, -125)}
    assert_same_answers(original, result, 0, {"x": np.arange(16, dtype=np.uint8).reshape(2, 8)})


@pytest.mark.parametrize(
    ("scale", "zero", "attributes"),
    [
        (0.001, np.int16(0), {}),
        (0.1, np.zeros((), ir.DataType.INT4.numpy()), {}),
        (0.1, np.zeros((), ir.DataType.FLOAT8E4M3FN.numpy()), {}),
        ([0.01, 0.02, 0.03, 0.04], np.zeros(4, np.int8), {"axis": 1}),
        (np.full((2, 2), 0.02), np.zeros((2, 2), np.int8), {"axis": 1, "block_size": 2}),
    ],
    ids=["int16", "int4", "float8", "each channel", "blocks"],
)
def test_other_forms_stay_with_their_weights(scale, zero, attributes):
    b = models.Builder(opset=21)
    x = pair(b, b.input("x", (2, 4)), scale, zero, **attributes)
    w = b.op("DequantizeLinear", b.random.integers(-127, 128, (4, 3), np.int8), 0.01, np.int8(0))
    original = b.model(b.op("MatMul", x, w))
    result, scales = stripped(original)
    assert scales is None
    assert sorted(operators(result)) == sorted(operators(original))
    assert_same_answers(original, result, 0)


def quantized_by_onnxruntime(folder, **options):
    from onnxruntime import quantization

    source = models.resnet(width=16)
    batches = iter([models.feeds(source, batch=16)])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    # With BatchNormalization folded, as ONNX Runtime asks of a model that it is to quantize.
    quantization.quantize_static(ir.to_proto(clean(read(source))), folder / "qdq.onnx", Reader(), **options)
    return onnx.load(folder / "qdq.onnx")


def assert_engine_agrees(proto, **options):
    inputs = models.feeds(proto, batch=4)
    engine = tg.compile(proto, precision="int8", device="cpu", **options)
    (expected,) = models.run(proto, inputs).values()
    assert np.linalg.norm(engine(inputs["x"]) - expected) < 0.02 * np.linalg.norm(expected)
    return engine.summary()


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "extra",
    [{}, {"AddQDQPairToWeight": True, "DedicatedQDQPair": True, "ActivationSymmetric": True}],
    ids=["plain", "QAT style"],
)
def test_a_model_quantized_by_onnxruntime_compiles_with_its_own_scales(tmp_path, per_channel, extra):
    summary = assert_engine_agrees(
        quantized_by_onnxruntime(tmp_path, per_channel=per_channel, extra_options=extra)
    )
    assert not summary.fallbacks
    assert summary.mac_fraction["int8"] > 0.99


def test_nodes_left_to_the_host_keep_the_relus_that_were_folded_away(tmp_path):
    proto = quantized_by_onnxruntime(tmp_path)
    assert "Relu" not in operators(proto)
    assert assert_engine_agrees(proto, exclude_ops=["Add", "MaxPool"]).fallbacks


def test_weights_trained_before_a_batchnorm_keep_their_grid():
    b = models.Builder()
    x = pair(b, b.input("x", ("batch", 16, 8, 8)), 0.03, np.int8(0))
    w = pair(b, b.weight(32, 16, 3, 3, scale=0.1), np.full(32, 0.001), np.zeros(32, np.int8), axis=0)
    y = b.op("Relu", b.batchnorm(b.op("Conv", x, w, pads=[1] * 4), 32))
    assert assert_engine_agrees(b.model(pair(b, y, 0.02, np.uint8(0)))).mac_fraction == {"int8": 1}


@pytest.mark.parametrize("symmetric", [False, True])
def test_an_exported_model_reads_back(tmp_path, symmetric):
    source = models.resnet(width=16)
    data = [models.feeds(source, batch=32)]
    tg.export(source, tmp_path / "qdq.onnx", symmetric=symmetric, calibration=data, check=False)
    assert assert_engine_agrees(onnx.load(tmp_path / "qdq.onnx")).mac_fraction["int8"] > 0.99
