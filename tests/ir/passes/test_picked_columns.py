import numpy as np
import pytest

from tests.backends.cuda.whole_models import DEVICES, launches
from tests.ir.checks import started

DISTANCE = np.subtract.outer(np.arange(6), np.arange(6))
NO_DIAGONALS = np.multiply.outer(np.arange(6), np.arange(6))


def relative_bias(b, x, places):
    """The heads of 6 tokens, and the product of each with the vector at each of its places in a table."""
    heads = b.op("Reshape", b.op("MatMul", x, b.weight(8, 32)), [3, 6, 2, 16])
    heads = b.op("Transpose", heads, perm=[0, 2, 1, 3])
    scores = b.op("Reshape", b.op("MatMul", heads, b.weight(2, 16, 128)), [6, 6, 128])
    return heads, b.op("GatherElements", scores, np.tile(places, (6, 1, 1)), axis=-1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("places", "columns"),
    [(100 + NO_DIAGONALS, 64), (5 * NO_DIAGONALS, 128), (60 + 10 * DISTANCE, 64), (5 + DISTANCE[:, :4], 64)],
)
def test_heads_are_multiplied_where_they_lie_by_the_positions_that_are_read(places, columns, device):
    b, x = started((3, 6, 8))
    found = launches(b.model(relative_bias(b, x, places)[1]), device)
    assert any(text.startswith("conv in 2 groups") and f"x{2 * columns} window" in text for text in found)


@pytest.mark.parametrize("device", DEVICES)
def test_biases_by_distance_are_summed_in_one_pass(device):
    b, x = started((3, 6, 8), opset=23)
    buckets = 60 + np.sign(DISTANCE) * np.abs(DISTANCE) // 2
    (queries, by_query), (keys, by_key) = (relative_bias(b, x, places) for places in (buckets, buckets.T))
    bias = b.op("Transpose", by_key, perm=[0, 2, 1])
    bias = b.op("Add", *(b.op("Mul", each, np.float32(0.3)) for each in (by_query, bias)))
    found = launches(
        b.model(b.op("Attention", queries, keys, keys, b.op("Reshape", bias, [3, 2, 6, 6]))), device
    )
    assert any(text.startswith("masked attention") for text in found)
    assert sum(text.startswith("pointwise float16") for text in found) == 1
    assert not any(text.startswith("resample") for text in found)
