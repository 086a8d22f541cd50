import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.compiler.variety import Variety
from tests import networks

RANDOM = np.random.default_rng(0)


def counted(samples):
    variety = Variety()
    list(variety.watch([{"x": samples}]))
    return variety.count()


def frames(scenes, shape, count=64, noise=0.05):
    """Noisy copies, nearly all of them of the first scene."""
    random = np.random.default_rng(1)
    distinct = random.normal(size=(scenes, *shape))
    chosen = (
        np.maximum(np.arange(count) - (count - scenes), 0) if len(shape) == 3 else np.arange(count) % scenes
    )
    return np.float32(distinct[chosen] + noise * random.normal(size=(count, *shape)))


@pytest.mark.parametrize(
    ("scenes", "shape"),
    [(1, (3, 32, 32)), (2, (3, 32, 32)), (3, (40, 40, 3)), (2, (100,)), (1, (8000,)), (3, (20, 30))],
)
def test_noisy_copies_count_once(scenes, shape):
    assert counted(frames(scenes, shape)) == scenes


def test_so_do_pixels():
    assert counted((128 + 30 * frames(2, (32, 32, 3))).clip(0, 255).astype(np.uint8)) == 2


@pytest.mark.parametrize(
    "samples",
    [
        pytest.param(RANDOM.normal(size=(64, 3, 16, 16)), id="images"),
        pytest.param(1013 + RANDOM.normal(size=(64, 96)), id="a large mean"),
        pytest.param(
            RANDOM.normal(size=(64, 30)) + 1e6 * (RANDOM.random((64, 1)) < 0.5) * np.eye(30)[0],
            id="a huge flag",
        ),
        pytest.param(RANDOM.normal(size=(64, 1)), id="one feature"),
        pytest.param(np.eye(64, dtype="f"), id="one-hot"),
        pytest.param(np.column_stack([np.ones((64, 31), int), np.arange(64)]), id="one token apart"),
    ],
)
def test_different_samples_all_count(samples):
    assert counted(samples) == 64


def test_a_long_stream_is_seen_to_its_end():
    assert (
        counted(
            np.concatenate(
                [frames(1, (3, 8, 8), 1000), np.random.default_rng(2).normal(size=(1000, 3, 8, 8))]
            )
        )
        > 30
    )


def test_data_of_few_scenes_is_refused_unless_the_caller_checks_on_other_data():
    model, data = networks.chain(depth=2), frames(2, (16, 6, 6))
    for refused in (
        lambda: tg.compile(model, calibration=data, device="cpu"),
        lambda: tg.calibrate(model, data),
    ):
        with pytest.raises(tg.CalibrationError, match="64 calibration samples are near copies of only 2"):
            refused()
    engine = tg.compile(model, calibration=data, check=networks.data(model), device="cpu")
    assert networks.error(engine, model, networks.data(model, 4, seed=3)) < 0.05
