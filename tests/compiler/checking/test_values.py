"""No large mean, large neighbour or sea of zeros hides a ruined part."""

import numpy as np
import pytest

from tests.compiler.checking.outputs import failures, noise, scores, sigmoid


def test_an_error_is_measured_against_the_signal_and_not_the_mean():
    signal = noise(64, 24)
    found = scores(1013 + 3 * signal, 1013 + 3 * signal + 0.3 * noise(64, 24, seed=1))
    assert found[0].error == pytest.approx(0.1, rel=0.05)
    assert not found[0].passed


def test_columns_with_means_of_their_own_are_each_centred():
    expected = np.float32([1013, 288, 40]) + noise(64, 3)
    assert "part" in failures(expected, expected + 0.2 * noise(64, 3, seed=1))
    assert not failures(expected, expected + 0.02 * noise(64, 3, seed=1))


def test_a_pattern_that_all_samples_share_is_no_signal():
    expected = 100 * noise(1, 2, 16, 16) + noise(32, 2, 16, 16, seed=1)
    assert failures(expected, expected + 0.3 * noise(*expected.shape, seed=2))


@pytest.mark.parametrize(
    ("shape", "axis"), [((64, 2), 1), ((64, 300), 1), ((4, 5, 9, 9), 1), ((4, 50, 6), 2), ((3, 64), 0)]
)
def test_a_small_column_that_is_noise_fails(shape, axis):
    sizes = np.moveaxis(
        np.float32([1e-3, *[1e3] * (shape[axis] - 1)]).reshape(-1, *[1] * (len(shape) - 1)), 0, axis
    )
    expected = sizes * noise(*shape)
    actual = np.where(sizes < 1, sizes * noise(*shape, seed=1), expected)
    outputs = [(expected, np.ones(7, int))], [(actual, np.ones(7, int))]  # no axis is the batch
    assert "part" in failures(*outputs if axis == 0 else (expected, actual))
    assert not failures(expected, expected * (1 + 0.02 * noise(*shape, seed=2)))


def test_a_masks_fill_value_does_not_drown_the_rest():
    expected = np.where(noise(32, 40, seed=1) > 1, np.float32(-1e9), noise(32, 40))
    assert failures(expected, expected + noise(32, 40, seed=2), metric="relative")


def test_clipped_peaks_fail_though_the_bulk_is_right():
    expected = noise(8, 4000)
    assert "largest values" in failures(expected, expected.clip(-2.9, 2.9), metric="relative")


def test_a_rare_label_that_goes_missing_fails_and_one_that_never_fires_may_be_rough():
    logits = 3 * noise(200, 20)
    logits[:, :2] = -9
    logits[:3, 0] = 3
    rough, missing = logits.copy(), logits.copy()
    rough[:, 1] += noise(200)
    missing[:, 0] = -9
    assert not failures(sigmoid(logits), sigmoid(rough), ["Sigmoid"])
    assert "part" in failures(sigmoid(logits), sigmoid(missing), ["Sigmoid"])


def test_float32_rounding_is_no_error_however_small_the_signal():
    expected = np.float32(5e4) + np.float32(0.05) * noise(32, 4)
    assert not failures(expected, np.nextafter(expected, np.float32(0)), bits=32)
