import numpy as np
import pytest

from tensorgraft.quantize.recording.padding import mask_inputs, real_tokens
from tests import encoders, models
from tests.quantize.programs import calibrate, cleaned

IDS = np.array([[7, 8, 9, 0, 0], [0, 0, 0, 4, 5], [1, 2, 3, 4, 5]])


@pytest.mark.parametrize(
    "style", [{}, {"mask": "filled"}, {"mask": "indexed", "attention": "node", "opset": 23}], ids=str
)
def test_the_mask_is_found_by_where_it_goes(style):
    assert mask_inputs(cleaned(encoders.text(**style))) == ["mask"]


def test_flags_that_reach_no_attention_are_no_mask():
    b = models.Builder()
    x = b.op("Mul", b.input("x", ("batch", 4)), b.input("known", ("batch", 4)))
    assert mask_inputs(cleaned(b.model(b.op("Softmax", b.gemm(x, 4, 4))))) == []


@pytest.mark.parametrize("mask", [IDS != 0, IDS == 0, np.where(IDS, 0, -np.inf)])
def test_either_value_of_a_mask_may_be_the_one_that_hides(mask):
    found = real_tokens(["mask"], {"ids": IDS, "types": 0 * IDS, "mask": mask})
    np.testing.assert_array_equal(found, IDS != 0)


def test_hidden_tokens_that_differ_are_no_padding():
    assert real_tokens(["mask"], {"ids": np.arange(15).reshape(3, 5), "mask": IDS != 0}) is None


def test_what_padded_tokens_hold_changes_no_statistics():
    proto, batch = encoders.text(), encoders.padded(64)
    other = batch | {"ids": np.where(batch["mask"], batch["ids"], 2)}
    first, second = (calibrate(proto, data).statistics for data in (batch, other))
    assert {found.count for found in first.values() if found.channels > 1} == {batch["mask"].sum()}
    for origin, statistics in first.items():
        np.testing.assert_array_equal(statistics.high, second[origin].high)
        np.testing.assert_allclose(statistics.total, second[origin].total, atol=1e-3)
