from unittest.mock import Mock

import pytest

import tensorgraft as tg
from tests import networks

ray = pytest.importorskip("ray")
pytest.importorskip("ray.data")


def test_tensorgraft_never_starts_ray(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    model, dataset = networks.chain(), Mock(spec=ray.data.Dataset)

    for data in (networks.data(model), dataset):
        with pytest.raises(tg.DeviceError, match=r"Call ray\.init first"):
            tg.calibrate(model, tg.ray.sharded(data))
    with pytest.raises(tg.DeviceError, match=r"Call ray\.init first"):
        tg.ray.predict("model.tge", dataset)
