import pytest

import tensorgraft as tg
from tests import networks

MODEL = networks.hostile()
DATA = networks.data(MODEL)


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_the_hostile_layer_adds_the_most_error(device):
    engine = tg.compile(MODEL, calibration=DATA, precision="int8", device=device, check=False)
    found = tg.compare(engine, DATA[:4])
    assert not found.passed
    assert max(found.layers, key=lambda layer: layer.added).name == "layer3"
    assert found.layers[-1].error == pytest.approx(networks.error(engine, MODEL, DATA[:4]), rel=0.05)
    assert "FAILED" in str(found)


def test_a_float_engine_has_no_error():
    found = tg.compare(tg.compile(MODEL, device="cpu"), DATA)
    assert found.passed
    assert max(layer.error for layer in found.layers) < 1e-5


def test_what_is_no_engine_or_no_data_gets_a_message():
    with pytest.raises(tg.InputError, match=r"tensorgraft\.load"):
        tg.compare("model.tge", DATA)
    engine = tg.compile(MODEL, device="cpu")
    for data, message in [
        (None, "check data is of type NoneType"),
        (DATA[..., :1], "In the check data"),
        (tg.calibrate(MODEL, DATA), "holds no samples"),
    ]:
        with pytest.raises(tg.CalibrationError, match=message):
            tg.compare(engine, data)
