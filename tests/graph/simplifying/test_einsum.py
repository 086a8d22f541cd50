"""Products that are written as Einsum become MatMul, and answer as ONNX Runtime's Einsum does."""

import pytest

from tests import models
from tests.graph.checks import ops, prepared

ROWS, HEADS = ("batch", "length", 4), ("batch", "length", 2, 3)


def einsum(equation, *shapes):
    b = models.Builder()
    factors = [b.input(f"x{i}", s) if s[0] == "batch" else b.weight(*s) for i, s in enumerate(shapes)]
    return prepared(b.model(b.op("Einsum", *factors, equation=equation)))


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("abc,cde->abde", ROWS, (4, 2, 3)),
        ("abcd,dce->abe", HEADS, (3, 2, 5)),
        ("dc, abc -> adb", (5, 4), ROWS),
        ("...c,cd->...d", ROWS, (4, 5)),
        ("btnh,bsnh->bnts", HEADS, HEADS),
        ("...ij,...kj->...ik", HEADS, HEADS),
        ("bnts,bsnh->btnh", ("batch", 2, 5, "length"), HEADS),
        ("abc,cd->ad", ROWS, (4, 5)),  # a sum over one factor alone
        ("abc,de->abcde", ROWS, (2, 3)),  # no sum
    ],
)
def test_a_product_becomes_matmul(equation, left, right):
    found = ops(einsum(equation, left, right))
    assert "Einsum" not in found and "MatMul" in found


@pytest.mark.parametrize(
    ("equation", "left", "right"),
    [
        ("abc,cc->abc", ROWS, (4, 4)),  # a diagonal
        ("abc,cd->abd", ROWS, (1, 5)),  # broadcast along the sum
    ],
)
def test_other_forms_stay(equation, left, right):
    assert ops(einsum(equation, left, right)) == ["Einsum"]
