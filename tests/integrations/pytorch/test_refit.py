import copy

import pytest

import tensorgraft as tg
from tests.integrations.pytorch.modules import nn, torch


def error(found, expected):
    return float((torch.as_tensor(found) - expected).norm() / expected.norm())


@pytest.mark.parametrize("excluded", [(), ("Tanh",)])
def test_a_module_takes_merged_weights_and_so_does_its_file(excluded, tmp_path):
    torch.manual_seed(0)
    layers = [part for kind in (nn.ReLU, nn.Tanh, nn.ReLU) for part in (nn.Linear(32, 32), kind())]
    model, x = nn.Sequential(*layers).eval(), torch.randn(64, 32)
    options = {"precision": "int8", "device": "cpu", "min_segment_size": 1, "exclude_ops": excluded}
    fast = tg.compile(model, x[:2], calibration=x, **options)
    if not excluded:
        fast.save(tmp_path / "model.tge")
    first = copy.deepcopy(model)
    with torch.no_grad():
        model[2].weight += 0.03 * torch.randn(32, 2) @ torch.randn(2, 32)
        fast.refit(model, check=x)
        assert error(fast(x), model(x)) < 0.05 < error(fast(x), first(x))
        assert fast.summary().check.status == "passed" and fast.summary().mac_fraction["int8"] > 0.6
        if not excluded:
            loaded = tg.load(tmp_path / "model.tge", "cpu")
            loaded.refit(model, check=x)
            assert error(loaded(x.numpy()), model(x)) < 0.05
