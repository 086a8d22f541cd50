import numpy as np
import pytest

from tests.backends.cuda.whole_models import DEVICES, launches
from tests.ir.checks import started


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("middle", "spread", "columns"), [(60, 1, 2 * 64), (120, 1, 2 * 64), (60, 10, 2 * 128)]
)
def test_heads_are_multiplied_where_they_lie_by_the_positions_that_are_read(middle, spread, columns, device):
    b, x = started((3, 6, 8))
    heads = b.op("Reshape", b.op("MatMul", x, b.weight(8, 32)), [3, 6, 2, 16])
    scores = b.op("MatMul", b.op("Transpose", heads, perm=[0, 2, 1, 3]), b.weight(2, 16, 128))
    places = middle + spread * np.subtract.outer(np.arange(6), np.arange(6))
    bias = b.op("GatherElements", b.op("Reshape", scores, [6, 6, 128]), np.tile(places, (6, 1, 1)), axis=-1)
    found = launches(b.model(bias), device)
    assert any(text.startswith("conv in 2 groups") and f"x{columns} window" in text for text in found)
