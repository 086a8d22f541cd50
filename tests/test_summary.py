import json
import math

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
