"""Branches, loops and defined operators, compiled whole and compared with ONNX Runtime."""

import numpy as np
import onnx
import pytest

from tensorgraft.ir import reference
from tests import models
from tests.ir.checks import outlined, whole

X = np.float32([[1, -2, 3], [0.5, 4, -1]])
HEAD = '<ir_version: 10, opset_import: ["": 21]> model (float[batch, 3] x) => '


def parsed(text):
    return onnx.parser.parse_model(HEAD + text)


def assert_right_for(model, *arrays):
    program = whole(model, {"x": X})
    for x in arrays:
        found = dict(zip(program.outputs, reference.run(program, [x]), strict=True))
        for name, expected in models.run(model, {"x": x}).items():
            np.testing.assert_allclose(found[name], expected, 1e-5, 1e-6, strict=True)


def branching(condition, otherwise="b = Log(x)"):
    return parsed(f"""(float[] y)
    <float zero = {{0}}, int64 two = {{2}}, int64 first = {{0}}, int64[1] one = {{1}}> {{
        {condition}
        y = If(c) <then_branch = yes () => (float[] a) {{ a = Tanh(x) }},
                   else_branch = no () => (float[] b) {{ {otherwise} }}>
    }}""")


ON_DATA = "s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)"


def test_a_branch_on_the_data_gives_the_taken_side_and_none_of_the_other_s_nan():
    assert_right_for(branching(ON_DATA), X, -X, np.tile(X, (3, 1)))


def test_a_branch_on_the_batch_leaves_it_free():
    model = branching("s = Shape(x) n = Gather(s, first) c = Equal(n, two)", "b = Neg(x)")
    assert_right_for(model, X, X[:1], np.tile(X, (3, 1)))


@pytest.mark.parametrize(
    "otherwise",
    [
        "b = ReduceSum(x, one)",  # another shape
        "i = Cast<to = 7>(x) b = GatherElements<axis = 1>(x, i)",  # it could fail where it is not taken
        "u = Unique(x) m = ReduceMax(u) b = Add(x, m)",  # it needs the host
    ],
)
def test_a_branch_that_cannot_be_compiled_stays_whole(otherwise):
    assert "If" in [x.op for x in outlined(branching(ON_DATA, otherwise), {"x": X}).partition.fallbacks]


def test_a_counted_loop_is_unrolled_with_its_step_numbers_and_scanned_outputs():
    model = parsed("""(float[] y, float[] steps) <int64 n = {3}, bool go = {1}> {
        y, steps = Loop(n, go, x) <body = step (int64 i, bool c, float[] v) =>
            (bool d, float[] w, float[] s) {
            d = Identity(c) f = Cast<to = 1>(i) t = Mul(v, x) w = Add(t, f) s = Tanh(w)
        }>
    }""")
    assert_right_for(model, X, np.tile(X, (2, 1)))


def test_a_loop_stops_where_the_data_say():
    model = parsed("""(float[] y) <int64 n = {6}, bool go = {1}, float most = {20}> {
        y = Loop(n, go, x) <body = step (int64 i, bool c, float[] v) => (bool d, float[] w) {
            w = Add(v, v) top = ReduceMax<keepdims = 0>(w) d = Less(top, most)
        }>
    }""")
    assert_right_for(model, X, X / 100, X * 100)


def test_a_loop_with_no_count_ends_by_a_condition_that_is_known():
    model = parsed("""(float[] y) <bool go = {1}, int64 last = {2}> {
        y = Loop("", go, x) <body = step (int64 i, bool c, float[] v) => (bool d, float[] w) {
            w = Sin(v) d = Less(i, last)
        }>
    }""")
    assert_right_for(model, X)


def test_a_scan_follows_its_axes_and_directions():
    model = parsed("""(float[] total, float[] y) <int64[1] axes = {1}> {
        start = ReduceMax<keepdims = 0>(x, axes)
        total, y = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], body = step (float[] a, float[] b) => (float[] c, float[] d) {
                c = Sub(b, a) d = Tanh(c)
        }>
    }""")
    assert_right_for(model, X, X[:1])


def test_an_operator_gives_way_to_the_function_that_defines_it():
    model = parsed("""(float[] y, float[] mean) <int64[1] axes = {0}> {
        gain = ReduceMax<keepdims = 0>(x, axes)
        y, mean = LayerNormalization<epsilon = 0.5>(x, gain)
    }""")
    assert_right_for(model, X, X[:1])
