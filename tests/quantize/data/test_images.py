import numpy as np
import pytest
from PIL import ExifTags, Image

from tensorgraft.errors import CalibrationError
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.quantize.data.batches import batches
from tensorgraft.runtime.variant import Spec

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
IMAGE = Image.fromarray(PIXELS)
UNIT = {"mean": 0, "std": 1}
PLAIN = Preprocessing(**UNIT)


def read(folder, shape, preprocessing=PLAIN, dtype="float32"):
    return np.vstack([batch["x"] for batch in batches(folder, [Spec("x", shape, dtype)], preprocessing)])


def test_pixels_are_cropped_normalised_and_laid_out_as_the_model_wants(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    steps = Preprocessing(crop=8, mean=(0.1, 0.2, 0.3), std=(0.5,))
    expected = (PIXELS[None, 2:10, 4:12] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(read(tmp_path, ("batch", 8, 8, 3), steps), expected, atol=1e-6)
    np.testing.assert_allclose(
        read(tmp_path, (1, 3, "h", "w"), steps), expected.transpose(0, 3, 1, 2), atol=1e-6
    )


@pytest.mark.parametrize(
    ("steps", "size", "crop"),
    [
        (PLAIN, (8, 6), np.s_[:, 1:7]),
        (Preprocessing(resize=9, **UNIT), (12, 9), np.s_[1:7, 3:9]),
        (Preprocessing(resize=(6, 6), **UNIT), (6, 6), np.s_[:]),
    ],
)
def test_images_are_resized_and_then_cropped_to_the_models_size(tmp_path, steps, size, crop):
    IMAGE.save(tmp_path / "a.png")
    expected = np.asarray(IMAGE.resize(size, Image.Resampling.BILINEAR))[crop]
    np.testing.assert_array_equal(read(tmp_path, ("batch", 6, 6, 3), steps, "uint8")[0], expected)


def test_a_folder_as_people_keep_it(tmp_path):
    (tmp_path / "deep" / "er").mkdir(parents=True)
    IMAGE.convert("RGBA").save(tmp_path / "a.PNG")
    IMAGE.convert("CMYK").save(tmp_path / "b.Tiff")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    IMAGE.rotate(90, expand=True).save(tmp_path / "c.png", exif=exif)
    Image.fromarray(PIXELS[..., 0]).save(tmp_path / "deep" / "er" / "grey.png")
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep" / "sixteen.png")
    np.save(tmp_path / "labels.npy", np.arange(5))
    for stray in ("Thumbs.db", "._a.png", "broken.jpg"):
        (tmp_path / stray).write_text("stray")
    with pytest.warns(UserWarning, match="broken.jpg"):
        found = read(tmp_path, ("batch", 12, 16, 3), dtype="uint8")
    np.testing.assert_array_equal(found, [PIXELS] * 3 + [PIXELS[..., :1].repeat(3, -1)] * 2)


@pytest.mark.parametrize("suffix", ["png", "pgm", "tif"])
def test_sixteen_bit_pixels_are_scaled(tmp_path, suffix):
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(read(tmp_path, ("batch", 12, 16, 1), dtype="uint8")[0], PIXELS[..., :1])


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_pixels_with_no_known_white_are_not_calibrated_on(tmp_path, dtype):
    Image.fromarray(PIXELS[..., 0].astype(dtype)).save(tmp_path / "a.tif")
    with pytest.warns(UserWarning, match="white is unknown"), pytest.raises(CalibrationError, match="empty"):
        read(tmp_path, ("batch", 12, 16, 1))


def test_steps_may_be_arrays_that_are_shaped_to_broadcast(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    mean = np.reshape([0.1, 0.2, 0.3], (1, 3, 1, 1))
    found = read(tmp_path, ("batch", 3, 12, 16), Preprocessing(crop=np.array([12, 16]), mean=mean, std=0.5))
    np.testing.assert_allclose(found, (PIXELS.transpose(2, 0, 1) / 255 - mean) / 0.5, atol=1e-6)


@pytest.mark.parametrize(
    "steps", [None, Preprocessing(resize=9), Preprocessing(mean=0.5), Preprocessing(std=0.5)]
)
def test_a_float_input_needs_the_mean_and_the_std_stated(tmp_path, steps):
    IMAGE.save(tmp_path / "a.png")
    with pytest.raises(CalibrationError, match="that the model was trained with"):
        read(tmp_path, ("batch", 3, 8, 8), steps)
    assert read(tmp_path, ("batch", 3, 8, 8), steps, "uint8").max() > 1


def test_a_grey_model_gets_one_channel(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    found = read(tmp_path, ("batch", 1, 12, 16))
    np.testing.assert_allclose(found[0, 0], PIXELS @ [0.299, 0.587, 0.114] / 255, atol=1 / 255)


def test_options_and_models_that_do_not_suit_images_get_a_message(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    with pytest.raises(CalibrationError, match="1, 3 or 4 channels"):
        read(tmp_path, ("batch", 128))
    with pytest.raises(CalibrationError, match="mean has 2 values"):
        read(tmp_path, ("batch", 3, 8, 8), Preprocessing(mean=(0, 0), std=1))
    with pytest.raises(CalibrationError, match="cannot be 0"):
        Preprocessing(std=(0,))


def test_a_link_back_to_the_folder_repeats_nothing(tmp_path):
    IMAGE.save(tmp_path / "a.png")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert len(read(tmp_path, ("batch", 8, 8, 3), Preprocessing(np.int64(9), np.int64(8), **UNIT))) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mean": (124, 117, 104)}, "by 255"),
        ({"resize": 256 / 0.9}, "whole numbers"),
        ({"mean": "0.5"}, "finite number"),
        ({"std": [np.nan]}, "finite number"),
    ],
)
def test_steps_in_the_wrong_units_are_refused(options, message):
    with pytest.raises(CalibrationError, match=message):
        Preprocessing(**options)
