import numpy as np
import onnx
import pytest

from tests import models
from tests.graph.checks import ops, prepared


@pytest.mark.parametrize(
    ("opset", "op", "attributes"),
    [
        (9, "Clip", {"max": 0.5}),
        (9, "Pad", {"pads": [0, 0, 1, 2, 0, 0, 3, 4], "value": 1.5}),
        (7, "Upsample", {"scales": [1.0, 1.0, 2.0, 1.5]}),
        (8, "Upsample", {"scales": [1.0, 1.0, 3.0, 2.0], "mode": "linear"}),
        (9, "Slice", {"starts": [1], "ends": [-1], "axes": [3]}),
        (11, "Dropout", {"ratio": 0.3}),
        (11, "ReduceSum", {"axes": [1, -1], "keepdims": 0}),
        (11, "ReduceSum", {}),
        (11, "Split", {"axis": 1, "split": [1, 2], "outputs": 2}),
        (11, "Squeeze", {"axes": [2]}),
        (12, "Unsqueeze", {"axes": [1, -1]}),
        (11, "Softmax", {}),
        (11, "LogSoftmax", {"axis": -2}),
        (12, "Hardmax", {"axis": 1}),
        (9, "TopK", {"k": 2, "outputs": 2}),
        (8, "Affine", {"alpha": 2.0, "beta": 0.5}),
        (7, "ImageScaler", {"scale": 2.0, "bias": [1.0, 2.0, 3.0]}),
        (9, "Crop", {"border": [1, 0, 1, 0]}),
        (9, "Crop", {"border": [1, 0, 0, 0], "scale": [1, 2]}),
        (9, "ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
        (9, "ParametricSoftplus", {"alpha": 2.0, "beta": 0.5}),
        (8, "MeanVarianceNormalization", {"across_channels": 1}),
        (8, "MeanVarianceNormalization", {"normalize_variance": 0}),
    ],
)
def test_old_operators_keep_their_meaning(opset, op, attributes):
    b = models.Builder(opset=opset)
    b.op(op, b.input("x", ("N", 3, 1, 4)), **attributes)
    assert prepared(b.model(*b.nodes[0].output)).opset_imports[""] == 13


def test_an_old_softmax_on_the_last_axis_stays_one_node():
    b = models.Builder(opset=11)
    assert ops(prepared(b.model(b.op("Softmax", b.op("Relu", b.input("x", ("N", 3))))))) == [
        "Relu",
        "Softmax",
    ]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(2.0, 1.5), (0.6, 0.45), (1.7, 0.6)])
@pytest.mark.parametrize("computed", [False, True])
def test_resize_of_opset_10_keeps_its_pixels(mode, scales, computed):
    b = models.Builder(opset=10)
    x, factors = b.input("x", ("N", 2, 7, 9)), b.constant([1.0, 1.0, *scales])
    model = prepared(b.model(b.op("Resize", x, b.op("Abs", factors) if computed else factors, mode=mode)))
    assert model.opset_imports[""] == 13
    assert ops(model) == ["Resize"] * (2 if (mode, scales) == ("nearest", (1.7, 0.6)) else 1)


@pytest.mark.parametrize(
    ("opset", "build"),
    [
        (10, lambda b, x: b.op("Scatter", x, [[[2, 0]]], b.weight(1, 1, 2), axis=2)),
        (9, lambda b, x: b.op("DynamicSlice", x, [1], [3], [2])),
        (
            7,
            lambda b, x: b.op("BatchNormalization", x, *np.arange(24, dtype="f").reshape(4, 2, 3), spatial=0),
        ),
    ],
)
def test_old_operators_with_several_inputs_keep_their_meaning(opset, build):
    b = models.Builder(opset=opset)
    assert prepared(b.model(build(b, b.input("x", ("N", 2, 3))))).opset_imports[""] == 13


@pytest.mark.parametrize(("lengths", "opset"), [('""', 13), ("lengths", 8)])
def test_scan_of_opset_8_is_upgraded_unless_it_has_lengths(lengths, opset):
    model = onnx.parser.parse_model(f"""<ir_version: 4, opset_import: ["": 8]>
        g (float[2, 3] h, float[2, 4, 3] x) => (float[2, 3] last, float[2, 4, 3] all)
        <int64[2] lengths = {{4, 2}}> {{
            last, all = Scan ({lengths}, h, x) <num_scan_inputs = 1, directions = [1], body =
                b (float[3] s, float[3] r) => (float[3] t, float[3] o) {{
                    t = Add (s, r)
                    o = Softmax <axis = 0> (t) }}> }}""")
    assert prepared(model).opset_imports[""] == opset


def test_versions_newer_than_onnx_runtime_still_run():
    newest = models.resnet(opset=onnx.defs.onnx_opset_version())
    newest.ir_version = onnx.IR_VERSION + 1
    prepared(newest, like=models.resnet())
