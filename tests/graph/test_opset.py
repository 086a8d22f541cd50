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


def test_a_model_that_cannot_be_upgraded_keeps_its_opset():
    b = models.Builder(opset=10)
    y = b.op("Resize", b.input("x", ("N", 1, 3, 3)), [1.0, 1.0, 2.0, 2.0], mode="linear")
    assert prepared(b.model(y)).opset_imports[""] == 10


def test_versions_newer_than_onnx_runtime_still_run():
    newest = models.resnet(opset=onnx.defs.onnx_opset_version())
    newest.ir_version = onnx.IR_VERSION + 1
    prepared(newest, like=models.resnet())
