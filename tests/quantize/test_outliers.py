import numpy as np
import pytest

import tensorgraft as tg
from tests import models, networks


def with_a_giant_weight():
    """One rare feature drives one output through a weight that dwarfs the rest of its row."""
    b = models.Builder()
    first, second = b.weight(32, 128, scale=32**-0.5), b.random.standard_normal((128, 4), np.float32)
    second[7, 0] = 5000 * second.std()
    x = b.op("MatMul", b.input("x", ("batch", 6, 32)), first, name="first")
    x = b.op("Relu", b.op("Sub", x, np.float32(np.arange(128) == 7) * np.float32(2.2)))
    return b.model(b.op("Tanh", b.op("MatMul", x, second / 30, name="second")))


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_giant_weight_is_added_in_float_and_its_product_stays_in_int8(tmp_path, device):
    model = with_a_giant_weight()
    data, new = networks.data(model), networks.data(model, 8, seed=2)
    (expected,) = models.run(model, {"x": new}).values()

    def error(engine):
        return np.median(np.abs(engine(new) - expected)[..., 0]) / np.median(np.abs(expected[..., 0]))

    assert error(tg.compile(model, calibration=data, precision="int8", device=device, check=False)) > 0.15
    tg.compile(model, calibration=data, precision="int8", device=device, tolerance=0.15).save(tmp_path / "e")
    engine = tg.load(tmp_path / "e", device)
    assert {layer.name: layer.precision for layer in engine.summary().layers}["second"] == "int8"
    assert "Outlier columns" in str(engine.summary())
    assert error(engine) < 0.05
