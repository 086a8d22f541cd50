import numpy as np
import pytest
from PIL import Image

import tensorgraft as tg
from tests import models, networks

STEPS = tg.Preprocessing(mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
PIXELS = np.random.default_rng(0).integers(0, 256, (48, 8, 8, 3), np.uint8)
NORMALISED = ((PIXELS / 255 - STEPS.mean) / STEPS.std).astype(np.float32)


def network(channels_last=False):
    b = models.Builder()
    x = b.input("x", ("batch", 8, 8, 3) if channels_last else ("batch", 3, 8, 8))
    x = b.op("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x
    return b.model(b.conv(b.op("Relu", b.conv(x, 3, 8, 3)), 8, 8))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("device", ["cpu", "interpreter"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.05)])
def test_pixels_give_what_normalised_floats_give(channels_last, device, precision, tolerance):
    model = network(channels_last)
    options = {"calibration": PIXELS, "precision": precision, "device": device}
    engine = tg.compile(model, uint8_images=True, preprocessing=STEPS, **options)
    (expected,) = models.run(
        model, {"x": NORMALISED if channels_last else NORMALISED.transpose(0, 3, 1, 2)}
    ).values()
    assert not engine.summary().fallbacks
    assert np.linalg.norm(engine(PIXELS[:2]) - expected[:2]) < tolerance * np.linalg.norm(expected[:2])


def test_image_files_are_normalised_once(tmp_path):
    for index, image in enumerate(PIXELS):
        Image.fromarray(image).save(tmp_path / f"{index:02}.png")
    options = {"precision": "int8", "device": "cpu", "uint8_images": "x", "preprocessing": STEPS}
    from_files, from_array = (
        tg.compile(network(), calibration=data, **options) for data in (tmp_path, PIXELS)
    )
    np.testing.assert_allclose(from_files(PIXELS), from_array(PIXELS), atol=1e-4)


def test_pixels_added_to_a_products_result_are_read_as_numbers():
    b = models.Builder()
    x = b.op("Cast", b.input("x", ("batch", 16), np.uint8), to=1)
    model = b.model(b.op("Add", b.gemm(x, 16, 16), x), b.op("Max", "x", "x"))
    feeds = {"x": PIXELS.reshape(-1, 16)[:3]}
    engine = tg.compile(model, device="interpreter", min_segment_size=1)
    assert not engine.summary().fallbacks
    for name, expected in models.run(model, feeds).items():
        np.testing.assert_allclose(engine.run(feeds)[name], expected, atol=1e-3)


def test_an_input_that_is_no_image_is_refused():
    with pytest.raises(tg.InputError, match="1, 3 or 4 channels"):
        tg.compile(networks.chain(), uint8_images=True, device="cpu")
