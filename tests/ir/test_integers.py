"""Integers in segments: fused in float32 where that is exact, and in their own type elsewhere."""

import numpy as np
import pytest

from tensorgraft.ir import reference
from tensorgraft.ir.passes.index_checks import with_indices_checked
from tests import models
from tests.ir.checks import assert_well_formed, whole

AWKWARD = np.array([[0, 1, -1, 7], [2**24 + 1, -(2**24) - 2, 2**40 + 1, 2**32]])


def built(build, batch="batch"):
    b = models.Builder()
    return b.model(build(b, b.input("x", (batch, 4), np.int64)))


def counts(b, x):
    return b.op("Cast", b.op("Greater", x, 0), to=7)


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: b.op("Cast", b.op("Unsqueeze", x, [1]), to=9),
        lambda b, x: b.op("Cast", b.op("Sub", 1, x), to=1),
        lambda b, x: b.op("Equal", b.op("Add", b.op("Mul", x, 3), 2), 23),
        lambda b, x: b.op("Less", b.op("Clip", x, -5, 5), 5),
        lambda b, x: b.op("ReduceSum", b.op("Mul", counts(b, x), 1000), [1]),
        lambda b, x: b.op("CumSum", counts(b, x), 1),
        lambda b, x: b.op("CumSum", counts(b, x), -1, exclusive=1),
        lambda b, x: b.op("CumSum", counts(b, x), 1, exclusive=1, reverse=1),
        lambda b, x: b.op("Gather", [5, -3], counts(b, x)),
        lambda b, x: b.op("Gather", b.weight(2, 3, 5), counts(b, x)),
    ],
)
def test_work_that_float32_gets_right_is_compiled(build):
    whole(built(build), {"x": AWKWARD}, tolerance=1e-7)


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: b.op("Unsqueeze", x, [1]),
        lambda b, x: b.op("Equal", x, 2**24),
        lambda b, x: b.op("Equal", x, b.op("Neg", x)),
        lambda b, x: b.op("Cast", b.op("Sub", x, 2**24), to=1),
        lambda b, x: b.op("Mul", counts(b, x), 2**24 + 1),
        lambda b, x: b.op("Div", counts(b, x), 2),
        lambda b, x: b.op("Cast", b.op("Cast", x, to=1), to=7),
        lambda b, x: b.op("ArgMax", x, axis=1),
        lambda b, x: b.op("CumSum", x, 1),
        lambda b, x: b.op("Equal", b.op("Cast", x, to=6), np.int32(1)),
        lambda b, x: b.op("Cast", b.op("ReduceSum", b.op("Slice", x, [0], [2], [1]), [1]), to=1),
        lambda b, x: b.op("Gather", [5, -(2**60) - 1], b.op("Mod", x, 2)),
    ],
)
def test_work_that_float32_could_get_wrong_is_exact(build):
    model = built(build)
    program = whole(model, {"x": AWKWARD})
    (found,), (expected,) = reference.run(program, [AWKWARD]), models.run(model, {"x": AWKWARD}).values()
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("batch", ["batch", 2])
def test_a_bad_index_spoils_outputs_of_every_type_and_shape(batch):
    b = models.Builder()
    rows = b.op("Gather", b.weight(8, 3), b.input("x", (batch, 2, 2), np.int64))
    joined = b.op("Concat", rows, b.op("Neg", rows), axis=1)
    model = b.model(b.op("ArgMax", joined, axis=3), b.op("Reshape", rows, [-1, 3]), joined)
    ids = np.array([[[0, -8], [7, 1]], [[3, 8], [0, 0]]])
    plain = whole(model, {"x": ids % 8})
    program = with_indices_checked(plain)
    assert_well_formed(program)
    for checked, unchecked in zip(*(reference.run(p, [ids % 8]) for p in (program, plain)), strict=True):
        np.testing.assert_array_equal(checked, unchecked)
    for output in reference.run(program, [ids]):
        spoiled = ((output == -(2**31)) | np.isnan(output)).reshape(2, -1)
        assert spoiled[1].all()
        assert (spoiled[0] == (batch == 2)).all()


@pytest.mark.parametrize(("batch", "flat"), [("batch", True), (3, True), ("batch", False)])
def test_each_text_gives_the_token_with_its_highest_id(batch, flat):
    b = models.Builder()
    ids = b.input("x", (batch, 4), np.int64)
    tokens = b.op("Add", b.op("Gather", b.weight(9, 5), ids), b.weight(4, 5))
    samples = b.op("Range", 0, b.op("Gather", b.op("Shape", ids), 0), 1)
    place = b.op("ArgMax", b.op("Cast", ids, to=6), axis=-1, keepdims=0)
    if flat:
        found = b.op("Gather", b.op("Flatten", tokens, axis=2), b.op("Add", place, b.op("Mul", samples, [4])))
    else:
        found = b.op(
            "GatherND",
            tokens,
            b.op("Concat", *(b.op("Unsqueeze", x, [-1]) for x in (samples, place)), axis=-1),
        )
    whole(b.model(found), {"x": np.array([[1, 8, 8, 0], [7, 2, 3, 4], [0, 1, 2, 3]])})


@pytest.mark.parametrize("batch", ["batch", 4096])
def test_positions_expanded_to_the_batch_become_a_constant(batch):
    b = models.Builder()
    ids = b.input("x", (batch, 4), np.int64)
    places = b.op("Add", b.op("Expand", np.arange(4), b.op("Shape", ids)), 2)
    model = b.model(
        b.op("Add", b.op("Gather", b.weight(9, 32), ids), b.op("Gather", b.weight(6, 32), places))
    )
    (layer,) = whole(model, {"x": np.arange(4 * 4096).reshape(-1, 4) % 9}).layers
    assert len(layer.tables) == 1


def test_the_same_places_in_each_matrix_are_picked_in_the_segment():
    b = models.Builder()
    x = b.input("x", ("batch", 3, 4))
    places = b.op(
        "Expand", [[[0, -1], [2, 2], [3, 1]]], b.op("Concat", b.op("Shape", x, end=1), [3, 2], axis=0)
    )
    model = b.model(b.op("GatherElements", x, places, axis=-1))
    whole(model, models.feeds(model))
