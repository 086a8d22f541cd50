import json
import math

import onnx

import tensorgraft as tg
from tensorgraft.runtime.engine import codec
from tensorgraft.summary import Check, Fallback, FusedLayer, Score, Segment, Summary

SUMMARY = Summary(
    device="sm_90",
    precision="int8",
    shapes={"x": ("batch", 3, 8, 8)},
    segments=(Segment(2, ("x",), ("y",), (FusedLayer("stem", "Conv", ("stem", "relu"), "int8", 1728),)),),
    fallbacks=(Fallback("top\x1b[2Jk", "TopK", "unsupported operator"),),
    mac_fraction={"int8": 0.75, "fp32": 0.25},
    check=Check("passed", "on 9 samples", (Score("y", "relative error", 0.02, 0.05),), ("head",)),
    notes=("A note.",),
)


def test_a_summary_survives_json():
    assert codec.decode(Summary, json.loads(json.dumps(codec.encode(SUMMARY, None))), None) == SUMMARY


def test_the_table_states_every_fact():
    for fact in (
        "x (batch, 3, 8, 8)",
        "75.0% int8",
        "passed: on 9 samples",
        "0.02",
        "head",
        "TopK",
        "A note.",
    ):
        assert fact in str(SUMMARY)
    assert "1,728" in SUMMARY.format(layers=True)


def test_names_cannot_drive_the_terminal():
    assert r"top\x1b[2Jk" in str(SUMMARY)


def test_an_error_that_is_not_finite_passes_no_tolerance():
    assert not Score("y", "metric", math.inf, math.inf).passed
    assert not Score("y", "metric", math.nan, 1).passed


def test_a_host_node_between_segments_shows_the_bytes_that_it_moves():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        g (float[2, 8] x) => (float[1, 1] y) {
            a = Relu(x)
            b = ReduceMax<keepdims=1>(a)
            c = Sin(a)
            d = ReduceMin<keepdims=1>(c)
            y = Add(b, d)
        }""")
    options = {"exclude_ops": ["ReduceMax", "Sin"], "min_segment_size": 1, "precision": "fp32"}
    summary = tg.compile(model, device="interpreter", **options).summary()
    moved = {f.op: (f.bytes_to_host, f.bytes_to_device) for f in summary.fallbacks}
    assert moved == {"ReduceMax": (64, 4), "Sin": (0, 64)}
    assert "Bytes to host" in str(summary)
    assert "Bytes" not in str(tg.compile(model, device="cpu", **options).summary())
