import numpy as np
import pytest

from tensorgraft.errors import CalibrationError, FileError
from tensorgraft.quantize import saved
from tensorgraft.quantize.interchange.fixed import FixedScales, Scale
from tensorgraft.quantize.interchange.tensorrt import read_cache, write_cache
from tests import models
from tests.quantize.programs import calibrate, cleaned, quantize

CACHE = "TRT-8600-EntropyCalibration2\nx: 3c010a14\n(Unnamed Layer* 0) [Scale]_output:0: 3f800000\n"
PROTO = models.resnet(size=16)


@pytest.mark.parametrize(
    "text",
    [
        CACHE,
        CACHE.replace("\n", "\r\n"),
        "\ufeff" + CACHE,
        "\n" + CACHE.replace("\n", " \n\n"),
        CACHE.strip(),
    ],
    ids=["plain", "crlf", "bom", "blank lines", "no last newline"],
)
def test_a_cache_reads_however_an_editor_saved_it(tmp_path, text):
    (tmp_path / "cache").write_bytes(text.encode())
    scales = {name: scale.scale for name, scale in read_cache(tmp_path / "cache").activations.items()}
    assert scales == pytest.approx({"x": 0.00787594, "(Unnamed Layer* 0) [Scale]_output:0": 1})


def test_two_scales_for_one_tensor_are_refused(tmp_path):
    (tmp_path / "cache").write_text(CACHE + "x: 3c010a14\nx: 3f800000\n")
    with pytest.raises(FileError, match=r"Line 5 .* 'x' a second scale"):
        read_cache(tmp_path / "cache")


def test_a_name_that_would_become_two_lines_is_not_written(tmp_path):
    with pytest.raises(FileError, match="cannot hold the name"):
        write_cache(tmp_path / "cache", FixedScales({"x: 3f800000\ny": Scale(1)}))


def test_a_truncated_cache_names_the_line(tmp_path):
    (tmp_path / "cache").write_text(CACHE[:-3])
    with pytest.raises(FileError, match="Line 3"):
        read_cache(tmp_path / "cache")


@pytest.mark.parametrize("name", ["resnet50.txt", "detectnet_v2-cal.bin", "qat2ptq.cache"])
def test_real_caches_write_back_with_the_same_scales(shared, tmp_path, name):
    path = shared / "cases" / "calibration-caches" / name
    write_cache(tmp_path / name, read_cache(path))
    assert (tmp_path / name).read_text().splitlines()[1:] == path.read_text().splitlines()[1:]


def test_a_cache_written_from_a_calibration_quantizes_the_model(tmp_path):
    write_cache(tmp_path / "cache", calibrate(PROTO))
    quantized = quantize(PROTO, scales=saved.read(tmp_path / "cache", cleaned(PROTO)))
    assert set(quantized.weight_types()[:-1]) == {"int8"}
    assert quantized.error() < 0.05


def test_names_that_match_nothing_are_reported(tmp_path):
    (tmp_path / "cache").write_text(CACHE)
    with pytest.warns(UserWarning, match="1 of 2 .*Unnamed Layer"):
        saved.read(tmp_path / "cache", cleaned(PROTO))
    with pytest.raises(CalibrationError, match=r"No scale matches.*'data'.*'x'"):
        saved.read(FixedScales({"data": Scale(1)}), cleaned(PROTO))


def test_fixed_scales_survive_as_bytes():
    scales = FixedScales({"x": Scale(0.1, -3)}, {"conv": np.float32([0.3, 0.7])})
    restored = FixedScales.from_bytes(scales.to_bytes())
    assert restored.activations == scales.activations
    np.testing.assert_array_equal(restored.weights["conv"], scales.weights["conv"], strict=True)
