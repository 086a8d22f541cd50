import numpy as np
import pytest

from tensorgraft.ir.tensor import Origin
from tensorgraft.quantize import sketches
from tensorgraft.quantize.calibration import Calibration
from tests.quantize.measuring import measure

CHANNELS = 300


def tokens(rank, noise):
    random = np.random.default_rng(0)
    along = random.normal(size=(40, 30, rank)) @ random.normal(size=(rank, CHANNELS))
    return np.float32(5 + along + noise * random.normal(size=along.shape))


def test_the_probes_that_files_depend_on_are_the_bits_of_shake_128():
    # FIPS 202's digest of the empty message starts with 7f 9c.
    assert "".join("01"[int(sign > 0)] for sign in sketches.probes(CHANNELS)[0, :16]) == f"{0x7F9C:016b}"


@pytest.mark.parametrize(("rank", "noise"), [(0, 0), (8, 0), (8, 0.3)])
@pytest.mark.parametrize("coarse", [False, True])
def test_the_main_directions_survive_merging_and_saving(rank, noise, coarse):
    values, origin = tokens(rank, noise), Origin("x", 2)
    first, second = (measure(half, 2, factor=True) for half in np.split(values, 2))
    calibration = Calibration("", len(values), {origin: first.merge(second)})
    calibration = calibration.coarse() if coarse else calibration
    found = Calibration.from_bytes(calibration.to_bytes()).statistics[origin].covariance
    np.testing.assert_array_equal(found, calibration.statistics[origin].covariance)
    exact, apart = np.cov(values.reshape(-1, CHANNELS).T, bias=True), ~np.eye(CHANNELS, dtype=bool)
    assert np.linalg.norm((found - exact)[apart]) <= 0.02 * np.linalg.norm(exact) + 1e-3
    assert np.linalg.eigvalsh(found).min() > -1e-6
