"""NonZero, NMS and what follows them, with their counts on the device, against ONNX Runtime."""

import os

import numpy as np
import onnx
import pytest

import tensorgraft as tg
from tensorgraft.frontends.onnx import read
from tensorgraft.graph import serialise
from tensorgraft.graph.bounding.bound import bounded
from tensorgraft.graph.clean import clean
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.specialise import specialise
from tensorgraft.runtime import host
from tests import models
from tests.custom.running import DEVICES, assert_same, compiled, random_boxes
from tests.ir.checks import outlined
from tests.random_graphs import random_model


def rows_where(b, x, column=0):
    """The places of the rows of `x` that are positive in a column, as PyTorch exports `torch.where`."""
    mask = b.op("Greater", b.op("Gather", x, column, axis=1), 0.0)
    return b.op("Squeeze", b.op("Transpose", b.op("NonZero", mask)), [1])


def selected(b, x, column=0):
    return b.op("Gather", x, rows_where(b, x, column))


def count(b, x):
    return b.op("Shape", x, end=1)


def scattered(b, x):
    places = rows_where(b, x)
    updates = b.op("Neg", b.op("Gather", x, places))
    indices = b.op("Expand", b.op("Reshape", places, [-1, 1]), b.op("Shape", updates))
    return b.op("ScatterElements", x, indices, updates)


def added(b, x):
    """Rows 4 to 8 add to rows 0 to 3 again, named from the end."""
    targets = b.op("Unsqueeze", b.op("Sub", b.op("Mod", places := rows_where(b, x), 4), 9), [1])
    return b.op("ScatterND", x, targets, b.op("Gather", x, places), reduction="add")


def scattered_by_coordinates(b, x):
    places = b.op("Transpose", b.op("NonZero", b.op("Greater", x, 0.0)))
    return b.op("ScatterND", x, b.op("Mul", places, [1, -1]), b.op("GatherND", x, places))


def first_rows(b, x, less=0):
    positive = b.op("Cast", b.op("Greater", b.op("Gather", x, 0, axis=1), 0.0), to=7)
    return b.op("Slice", x, [0], b.op("Sub", b.op("Mul", b.op("ReduceSum", positive), 2), less))


def top_two(b, x):
    k = b.op("ReduceMin", b.op("Concat", [2], count(b, y := selected(b, x)), axis=0))
    return b.op("TopK", y, k, axis=0, outputs=2)[1]


def padded_to_five(b, x):
    pads = b.op("Concat", [0, 0], b.op("Sub", [5], count(b, y := selected(b, x))), [0], axis=0)
    return b.op("Pad", y, pads, 7.0)


# Each takes `x` of shape (9, 4).
WHOLLY_PADDED = {
    "selection": selected,
    "selection of a selection": lambda b, x: selected(b, selected(b, x), 1),
    "compress": lambda b, x: b.op("Compress", x, b.op("Greater", b.op("Gather", x, 0, axis=1), 0.0), axis=0),
    "concatenation": lambda b, x: b.op(
        "Concat", selected(b, x), x, selected(b, x, 1), selected(b, x, 2), axis=0
    ),
    "flattening": lambda b, x: b.op("Reshape", selected(b, x), [-1]),
    "slice": lambda b, x: b.op("Slice", selected(b, x), [0], [3], [0]),
    "sum": lambda b, x: b.op("ReduceSum", b.op("Exp", selected(b, x)), [0]),
    "the count as a number": lambda b, x: b.op("Mul", x, b.op("Cast", count(b, selected(b, x)), to=1)),
    "product": lambda b, x: b.op("Softmax", b.gemm(selected(b, x), 4, 3)),
    "scatter": scattered,
    "masked assignment": lambda b, x: b.op(
        "ScatterND", x, b.op("Unsqueeze", at := rows_where(b, x), [1]), b.op("Neg", b.op("Gather", x, at))
    ),
    "added rows": added,
    "scatter by coordinates": scattered_by_coordinates,
    "mean": lambda b, x: b.op("ReduceMean", b.op("Exp", selected(b, x))),
    "a slice that ends on the data": first_rows,
    "one that may end before the start": lambda b, x: b.op("ReduceSum", first_rows(b, x, 11), [0]),
    "top k": top_two,
    "padding to a fixed size": padded_to_five,
    "negative indices": lambda b, x: b.op(
        "Gather", y := selected(b, x), b.op("Sub", [-1], b.op("Range", 0, b.op("Squeeze", count(b, y)), 1))
    ),
}
NEEDING_REAL_SIZES = {
    "softmax over the rows": lambda b, x: b.op("Softmax", selected(b, x), axis=0),
    "the last rows": lambda b, x: b.op("Slice", selected(b, x), [-2], [99], [0]),
    "reversal": lambda b, x: b.op("Slice", selected(b, x), [-1], [-99], [0], [-1]),
    "flattening a transposition": lambda b, x: b.op("Reshape", b.op("Transpose", selected(b, x)), [-1]),
    "a product over the rows": lambda b, x: b.op("MatMul", b.op("Transpose", y := selected(b, x)), y),
    "a running sum": lambda b, x: b.op("CumSum", selected(b, x), 0, reverse=1),
}


def built(function):
    b = models.Builder()
    return b.model(function(b, b.input("x", (9, 4))))


def tables():
    """With some, none and all of the rows selected."""
    x = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)
    return [{"x": each} for each in (x, -x, -np.abs(x), np.abs(x))]


def padded(model, shapes):
    return bounded(specialise(clean(read(model)), shapes))


@pytest.mark.parametrize("case", [*WHOLLY_PADDED, *NEEDING_REAL_SIZES])
def test_padding_changes_no_result(case):
    model = built((WHOLLY_PADDED | NEEDING_REAL_SIZES)[case])
    rewritten = padded(model, {"x": (9, 4)})
    unknown = [node.op_type for node in rewritten.graph if known_shape(node.outputs[0]) is None]
    assert (unknown in ([], ["Slice"])) == (case in WHOLLY_PADDED)
    session = host.session(serialise.whole(rewritten))
    for feeds in tables():
        expected = models.run(model, feeds)
        assert_same(dict(zip(expected, session.run(feeds), strict=True)), expected, 1e-5)


@pytest.mark.parametrize("seed", range(1, 2 * int(os.environ.get("TENSORGRAFT_TEST_GRAPHS", "6")), 2))
def test_padding_changes_no_result_of_a_random_graph(seed):
    """The graph's free batch is the number of samples that a mask selects."""
    model = random_model(seed)
    samples = models.feeds(model, batch=5)["x"]
    del model.graph.input[:]
    for name, kind, shape in [
        ("all", onnx.TensorProto.FLOAT, samples.shape),
        ("mask", onnx.TensorProto.BOOL, [5]),
    ]:
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    model.graph.node.insert(0, onnx.helper.make_node("Compress", ["all", "mask"], ["x"], axis=0))
    session = host.session(serialise.whole(padded(model, {})), optimise=False)
    for mask in ([0, 1, 0, 1, 1], [0, 0, 0, 1, 0], [1] * 5):
        feeds = {"all": samples, "mask": np.array(mask, bool)}
        expected = models.run(model, feeds)
        assert_same(dict(zip(expected, session.run(feeds), strict=True)), expected, 2e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "case", ["selection of a selection", "concatenation", "scatter", "added rows", "top k"]
)
def test_no_node_is_left_to_the_host(case, device, tmp_path):
    model = built(WHOLLY_PADDED[case])
    compiled(model, device).save(tmp_path / "model.tge")
    engine = tg.load(tmp_path / "model.tge", device=device)
    for feeds in tables():
        assert_same(engine.run(feeds), models.run(model, feeds))


@pytest.mark.parametrize("device", DEVICES)
def test_non_zero_of_several_axes_and_blocks(device):
    b = models.Builder()
    model = b.model(b.op("Transpose", b.op("NonZero", b.input("x", (3, 5, 401)))))
    feeds = {"x": b.random.normal(size=(3, 5, 401)).astype(np.float32).clip(0)}
    assert_same(compiled(model, device).run(feeds), models.run(model, feeds), 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("images", "classes", "boxes", "limits", "centred"),
    [(1, 1, 700, ([2**63 - 1], [0.6]), 0), (2, 3, 30, ([4], [0.1], [0.5]), 1)],
)
def test_non_max_suppression_selects_what_onnx_runtime_does(images, classes, boxes, limits, centred, device):
    b = models.Builder()
    given = b.input("boxes", (images, boxes, 4)), b.input("scores", (images, classes, boxes))
    model = b.model(b.op("NonMaxSuppression", *given, *limits, center_point_box=centred))
    scores = b.random.random((images, classes, boxes), np.float32).round(2)  # with ties
    feeds = {"boxes": random_boxes(b.random, images, boxes), "scores": scores}
    feeds["boxes"][:, ::5] = feeds["boxes"][:, ::5, [2, 3, 0, 1]]  # either pair of corners will do
    assert_same(compiled(model, device).run(feeds), models.run(model, feeds), 0)


GUARDED = """
    <ir_version: 10, opset_import: ["": 18]>
    detector (float[20, 4] boxes, float[20] scores) => (float[?, 4] found)
    <float half = {0.5}, int64[1] zero = {0}, int64[1] one = {1}, int64[2] both = {0, 1}, int64 two = {2},
     int64[1] three = {3}, int64[1] all = {1000}, float[1] iou = {0.2}, int64 none = {0}> {
        mask = Greater(scores, half)
        b = Compress<axis = 0>(boxes, mask)
        s = Compress<axis = 0>(scores, mask)
        size = Size(b)
        empty = Equal(size, none)
        keep = If(empty) <
            then_branch = a () => (int64[0] nothing) { nothing = Constant<value = int64[0] {}>() },
            else_branch = c () => (int64[?] places) {
                largest = ReduceMax<keepdims = 0>(b)
                scaled = Div(b, largest)
                b3 = Unsqueeze(scaled, zero)
                s3 = Unsqueeze(s, both)
                rows = NonMaxSuppression(b3, s3, all, iou)
                places = Gather<axis = 1>(rows, two)
            }>
        best = Slice(keep, zero, three, zero)
        found = Gather(b, best)
    }"""


@pytest.mark.parametrize("device", DEVICES)
def test_a_branch_that_guards_against_no_boxes_is_compiled(device):
    model, random = onnx.parser.parse_model(GUARDED), np.random.default_rng(0)
    engine = compiled(model, device)
    for scale in (1, 0.55, 0.1):
        feeds = {"boxes": random_boxes(random, 20), "scores": random.random(20, np.float32) * scale}
        assert_same(engine.run(feeds), models.run(model, feeds))
    (nms,) = (node for node in padded(model, {}).graph if node.op_type == "PaddedNMS")
    assert nms.attributes.get_int("bound") == 3


def test_a_guard_stays_if_its_branch_needs_real_sizes():
    model = onnx.parser.parse_model(GUARDED.replace("ReduceMax", "ReduceLogSum"))
    assert "If" in {node.op_type for node in padded(model, {}).graph}


@pytest.mark.parametrize("multiplies", [True, False])
def test_a_free_batch_is_fixed_only_to_keep_a_product_off_the_host(multiplies):
    b = models.Builder()
    rows = selected(b, b.input("x", ("batch", 4)))
    cut = outlined(b.model(b.gemm(rows, 4, 3) if multiplies else rows), tables()[0])
    assert (not cut.partition.fallbacks, "x[0]" in cut.inputs.reasons_fixed()) == (multiplies, multiplies)


def test_an_excluded_operator_stays_with_the_host():
    pytest.importorskip("triton")
    summary = tg.compile(built(selected), device="interpreter", exclude_ops=["NonZero"]).summary()
    assert "NonZero" in {fallback.op for fallback in summary.fallbacks}


def test_heads_after_a_selection_run_in_int8_and_export_without_padding(tmp_path):
    pytest.importorskip("triton")
    b = models.Builder()
    features = b.op("Reshape", selected(b, b.input("x", (9, 64))), [-1, 4, 4, 4])
    model = b.model(b.op("ReduceSum", b.op("Relu", b.conv(features, 4, 8, 3)), [0]))
    data = [{"x": x} for x in b.random.normal(size=(24, 9, 64)).astype(np.float32)]
    engine = tg.compile(model, device="interpreter", precision="int8", calibration=data)
    summary = engine.summary()
    assert (summary.fallbacks, summary.check.status, summary.mac_fraction) == ((), "passed", {"int8": 1.0})
    data[0]["x"][0] = np.nan  # the padding repeats this row, which is not selected
    assert_same(engine.run(data[0]), models.run(model, data[0]), 0.15)
    tg.export(engine, tmp_path / "qdq.onnx")
    assert {node.domain for node in onnx.load(tmp_path / "qdq.onnx").graph.node} == {""}


@pytest.mark.gpu
def test_cropped_outputs_stay_on_the_device():
    torch = pytest.importorskip("torch")
    engine = compiled(built(selected), "cuda")
    for feeds in tables():
        x = torch.from_numpy(feeds["x"]).cuda()
        torch.testing.assert_close(engine(x), x[x[:, 0] > 0])
