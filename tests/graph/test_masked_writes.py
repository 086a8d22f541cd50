"""Writes under a mask, in the forms that exporters give them, against ONNX Runtime."""

import numpy as np
import pytest

import tensorgraft as tg
from tests import models
from tests.ir import checks


def written(mask_of, updates_of, dtype=1):
    """`updates_of` is given the number of places, and an input of the data's shape."""
    b, x = checks.started(("batch", "tokens", 5))
    gate, source = (b.input(name, ("batch", "tokens", 5)) for name in ("gate", "source"))
    mask = mask_of(b, gate)
    count = b.op("ReduceSum", b.op("Cast", b.op("Reshape", b.op("Cast", mask, to=9), [-1]), to=7))
    x, source = (b.op("Cast", b.op("Floor", value), to=dtype) for value in (x, source))
    places = b.op("Transpose", b.op("NonZero", mask))
    return b.model(b.op("ScatterND", x, places, updates_of(b, count, source)))


def elements(b, gate):
    return b.op("Greater", gate, 0.0)


def tokens(b, gate):
    return elements(b, b.op("Gather", gate, 0, axis=2))


def spread_tokens(b, gate):
    return b.op("Expand", b.op("Unsqueeze", tokens(b, gate), [2]), b.op("Shape", gate))


def first_elements(b, count, source):
    return b.op("Slice", b.op("Reshape", source, [-1]), [0], count)


def repeated(b, row, count):
    return b.op("Expand", row, b.op("Concat", count, [5], axis=0))


FORMS = {
    "one number": (elements, lambda b, count, source: b.op("Reshape", b.op("Expand", 7.0, count), [-1])),
    "one row": (tokens, lambda b, count, source: repeated(b, b.weight(5), count)),
    "rows": (tokens, lambda b, count, source: b.op("Slice", b.op("Flatten", source, axis=2), [0], count)),
    "masked_scatter": (elements, first_elements),
    "masked_scatter of tokens": (spread_tokens, first_elements),
    "a mask of floats": (lambda b, gate: b.op("Relu", gate), first_elements),
    "truth values": (elements, first_elements, 9),
    "integers": (elements, first_elements, 7),
}


@pytest.mark.parametrize("shift", [-9, 0, 9])  # no place, some, and all
@pytest.mark.parametrize("form", FORMS)
def test_a_write_under_a_mask_needs_no_count(form, shift):
    feeds = models.feeds(model := written(*FORMS[form]))
    feeds["gate"] += shift
    program = checks.whole(model, feeds)
    assert "Opaque" not in checks.kinds(program)
    assert not any(isinstance(size, int) for size in program.tensors["x"].shape[:2])


@pytest.mark.parametrize("values", ["number", "row", "selected rows"])
def test_rows_that_are_scattered_element_by_element_need_no_count(values):
    b, x = checks.started(("batch", "tokens", 5))
    mask = tokens(b, b.input("gate", ("batch", "tokens", 5)))
    places = b.op(
        "Transpose", b.op("NonZero", b.op("Expand", b.op("Unsqueeze", mask, [2]), b.op("Shape", x)))
    )
    selected = b.op("Softmax", b.op("GatherND", x, b.op("Transpose", b.op("NonZero", mask))))
    count = b.op("ReduceSum", b.op("Cast", b.op("Reshape", mask, [-1]), to=7))
    rows = repeated(b, {"number": 3.0, "row": b.weight(5), "selected rows": selected}[values], count)
    model = b.model(b.op("ScatterND", x, places, b.op("Reshape", rows, [-1])))
    assert "Opaque" not in checks.kinds(checks.whole(model, models.feeds(model)))


@pytest.mark.parametrize(
    "updates_of",
    [
        lambda b, n, source: b.op("Slice", b.op("Reshape", source, [-1]), [1], b.op("Add", n, 1)),
        lambda b, n, source: b.op("Slice", b.op("Reshape", source, [-1]), [0], b.op("Mul", n, 2), [0], [2]),
        lambda b, n, source: b.op("Expand", first_elements(b, b.op("Min", n, [1]), source), n),
    ],
)
def test_values_that_are_not_simply_the_first_keep_their_scatter(updates_of):
    model = written(elements, updates_of)
    assert "ScatterND" in {node.op_type for node in checks.outlined(model, models.feeds(model)).model.graph}


def test_places_beyond_the_last_value_get_nan_on_a_gpu():
    model = written(elements, lambda b, count, source: b.op("Slice", [1.0, 2.0], [0], count))
    feeds = {name: np.zeros((1, 2, 5), np.float32) for name in ("x", "gate", "source")}
    feeds["gate"][0, 1, 1:4] = 1
    with tg.compile(model, feeds, device="interpreter", precision="fp32", check=False) as engine:
        (found,) = engine.run(feeds).values()
    assert np.isnan(found[0, 1, 3])
