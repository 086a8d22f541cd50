"""The host's multiply-accumulates, against counts worked out from each operator's definition."""

import numpy as np
import onnx
import pytest

import tensorgraft as tg
from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tensorgraft.graph.macs import count_macs
from tests import models

CONTRIB = {"domain": "com.microsoft"}


def counted(model):
    return count_macs(clean(read(model)).graph).total()


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "macs"),
    [
        ("LSTM", [(5, 1, 8), (2, 24, 8), (2, 24, 6)], {"hidden_size": 6, "direction": "bidirectional"}, 3360),
        ("GRU", [(5, 1, 8), (1, 18, 8), (1, 18, 6)], {"hidden_size": 6}, 5 * 18 * 14),
        ("Conv", [("N", 4, 5, 5, 5), (6, 2, 3, 3, 3)], {"group": 2}, 6 * 27 * 2 * 27),
        ("ConvTranspose", [("N", 4, 2, 2, 2), (4, 3, 2, 2, 2)], {}, 32 * 24),
        ("DeformConv", [(1, 2, 4, 4), (3, 2, 2, 2), (1, 8, 3, 3)], {}, 27 * 8),
        ("Gemm", [(7, 2), (7, 3)], {"transA": 1}, 42),
        ("Einsum", [(2, 3), (3, 5), (5, 7)], {"equation": "ab,bc,cd->ad"}, 30 + 70),
        ("Einsum", [(4, 2, 3, 3), (4, 3, 5)], {"equation": "...abb,...bc->...ac"}, 120),
        ("Einsum", [(2, 3)], {"equation": "ab->ba"}, 0),
        ("Attention", [(1, 2, 5, 4), (1, 2, 7, 4), (1, 2, 7, 6)], {}, 2 * 5 * 7 * 10),
        ("Attention", [(1, 5, 8), (8, 24), (24,)], {"num_heads": 2, "unidirectional": 1, **CONTRIB}, 1360),
        ("MultiHeadAttention", [(1, 5, 8)] * 3, {"num_heads": 2, "unidirectional": 1, **CONTRIB}, 400),
    ],
)
def test_an_operator_is_counted(op, shapes, attributes, macs):
    b = models.Builder(opset=23)
    inputs = [b.input(f"x{index}", shape) for index, shape in enumerate(shapes)]
    assert counted(b.model(b.op(op, *inputs, **attributes))) == macs


@pytest.mark.parametrize(
    ("node", "runs"),
    [
        ('y = Loop (three, "", x) <body = b (int64 i, bool c, float[] h) => (bool d, float[] g) {STEP}>', 3),
        ("y = If (flag) <then_branch = t () => (float[] a) { a = MatMul (x, w) }, else_branch = ELSE>", 1),
        (
            "y = Scan (x, rows) <num_scan_inputs = 1, body = b (float[] h, float[] r) => (float[] g) {SCAN}>",
            5,
        ),
    ],
)
def test_a_subgraph_is_counted_for_each_run(node, runs):
    node = node.replace("STEP", "g = MatMul (h, w) d = Identity (c)").replace("SCAN", "g = MatMul (h, r)")
    node = node.replace("ELSE", "e () => (float[] z) { z = Neg (x) }")
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
        g (float[2, 4] x, float[4, 4] w, float[5, 4, 4] rows, bool flag) => (float[] y)
        <int64 three = {{3}}> {{ {node} }}""")
    assert counted(model) == runs * 32


def test_the_summary_counts_a_recurrent_layer_as_the_hosts_work():
    b = models.Builder()
    x = b.op("Tanh", b.op("Relu", b.op("MatMul", b.input("x", (5, 1, 8)), b.weight(8, 8))))
    model = b.model(b.op("RNN", x, b.weight(1, 8, 8), b.weight(1, 8, 8), hidden_size=8))
    summary = tg.compile(model, precision="fp32", device="cpu").summary()
    np.testing.assert_allclose(summary.compiled_fraction, 1 / 3)
    assert "33.3% compiled" in str(summary)
