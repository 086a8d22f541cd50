import zlib

import numpy as np
import pytest
from onnx import numpy_helper

from tensorgraft.errors import CalibrationError, FileError
from tensorgraft.ir.tensor import Origin
from tensorgraft.quantize import saved
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.fingerprint import fingerprint
from tests import models
from tests.quantize.programs import calibrate, cleaned, quantize

PROTO = models.resnet(size=16)


@pytest.fixture(scope="module")
def calibration():
    return calibrate(PROTO)


def test_a_saved_calibration_gives_the_same_answers(calibration, tmp_path):
    calibration.save(tmp_path / "any.name")
    loaded = saved.read(tmp_path / "any.name", cleaned(PROTO))
    data = models.feeds(PROTO)
    assert loaded.samples == 64
    np.testing.assert_array_equal(*(quantize(PROTO, scales=s).run(data) for s in (calibration, loaded)))


def test_data_is_not_taken_for_a_calibration(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(3))
    assert all(saved.read(source, cleaned(PROTO)) is None for source in (tmp_path / "x.npy", tmp_path, [1]))


def test_another_models_calibration_is_refused(calibration):
    retrained = models.resnet(size=16, seed=1)
    with pytest.raises(CalibrationError, match="another model"):
        saved.read(calibration, cleaned(retrained))
    with pytest.raises(CalibrationError, match="different models"):
        calibration.merge(calibrate(retrained))


def test_the_fingerprint_ignores_the_batch_the_opset_and_the_last_bit_of_weights():
    other = models.resnet(size=16, batch=4, opset=13)
    for tensor in other.graph.initializer:
        nudged = np.nextafter(numpy_helper.to_array(tensor), np.float32(9))
        tensor.CopyFrom(numpy_helper.from_array(nudged, tensor.name))
    assert fingerprint(cleaned(other)) == fingerprint(cleaned(PROTO))


def test_the_fingerprint_notices_another_activation():
    other = models.resnet(size=16)
    next(node for node in other.graph.node if node.op_type == "Relu").op_type = "Tanh"
    assert fingerprint(cleaned(other)) != fingerprint(cleaned(PROTO))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:40], "truncated"),
        (lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:], "damaged"),
        (lambda data: data.replace(b" 2\n", b" 3\n", 1), "version 3"),
        (lambda data: data.replace(b"\n", b"\r\n"), "copied as text"),
        (lambda data: b"", "not a calibration"),
    ],
)
def test_a_bad_file_is_refused_by_name(calibration, tmp_path, damage, message):
    (tmp_path / "bad.tgc").write_bytes(damage(calibration.to_bytes()))
    with pytest.raises(FileError, match=f"bad.tgc.*{message}"):
        Calibration.load(tmp_path / "bad.tgc")


@pytest.mark.filterwarnings("ignore:Calibrated on")
@pytest.mark.parametrize("samples", [2, 64])
def test_the_file_holds_no_value_of_a_sample(samples):
    b = models.Builder()
    proto = b.model(b.gemm(b.input("x", ("batch", 12)), 12, 4))
    data = models.feeds(proto, batch=samples)
    written = calibrate(proto, data).to_bytes()
    content = zlib.decompress(written.split(b"\n", 2)[2])
    assert not any(value.tobytes() in content for value in data["x"].ravel())
    statistics = Calibration.from_bytes(written).statistics[Origin("x", 1)]
    assert (len(set(statistics.high)) == 1 and not statistics.total.any()) == (samples == 2)
