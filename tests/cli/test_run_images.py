from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tensorgraft as tg
from tests import models
from tests.cli.test_commands import parsed, tensorgraft

NAMES = ["a.png", "b.PNG", "c.png", "inner/d.png", "inner/e.png"]
PIXELS = np.random.default_rng(0).integers(0, 256, (len(NAMES), 6, 6, 3), np.uint8)
STEPS = tg.Preprocessing(mean=(0.4, 0.5, 0.6), std=0.25)
INPUTS = ((PIXELS / 255 - STEPS.mean) / 0.25).transpose(0, 3, 1, 2).astype("f")


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos/inner").mkdir(parents=True)
    for name, pixels in zip(NAMES, PIXELS, strict=True):
        Image.fromarray(pixels).save(f"photos/{name}")


def save(build, batch="batch", **options):
    b = models.Builder()
    model = b.model(build(b, b.input("x", (batch, 3, 6, 6))))
    tg.compile(model, device="cpu", **{"preprocessing": STEPS} | options).save("model.tge")


def means(b, x):
    return b.op("ReduceMean", x, [2, 3], keepdims=0, outputs=["y"])


@pytest.mark.parametrize(("batch", "uint8"), [("batch", False), ("batch", True), (1, False), (3, False)])
def test_a_folder_runs_in_batches_with_the_engines_own_preprocessing(batch, uint8):
    save(means, batch, uint8_images=uint8)
    Path("photos/broken.jpg").write_text("not an image")
    result = tensorgraft("run model.tge photos --batch 2 --device cpu -o out.npz")
    assert "broken.jpg" in result.stderr
    with np.load("out.npz") as found:
        assert found["files"].tolist() == NAMES
        np.testing.assert_allclose(found["y"], INPUTS.mean((2, 3)), atol=1e-5)


def test_outputs_whose_size_depends_on_the_image_stay_apart():
    save(lambda b, x: b.op("NonZero", b.op("Greater", x, 1.0), outputs=["y"]))
    assert parsed("run model.tge photos --device cpu -o out.npz")["outputs"]["y"]["shape"] is None
    with np.load("out.npz") as found:
        for row, image in enumerate(INPUTS):
            np.testing.assert_array_equal(found[f"y/{row}"], np.nonzero(image[None] > 1))


def test_options_stand_in_for_what_the_engine_does_not_know():
    save(means, preprocessing=None)
    assert "--mean and --std" in tensorgraft("run model.tge photos/a.png --device cpu").stderr
    parsed("run model.tge photos/a.png --device cpu --mean 0 --std 1 -o out.npy")
    np.testing.assert_allclose(np.load("out.npy"), PIXELS[:1].mean((1, 2)) / 255, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("photos -o out.npy", ".npz"), ("photos -o photos/a.png", "also an input"), ("empty", "no images")],
)
def test_a_run_that_would_lose_something_is_refused(arguments, cause):
    save(means)
    Path("empty").mkdir()
    assert cause in tensorgraft(f"run model.tge {arguments} --device cpu").stderr
