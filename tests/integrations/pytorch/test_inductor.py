"""Under `torch.compile`, Inductor takes what no engine does."""

import pytest

import tensorgraft as tg
from tests.integrations.pytorch.modules import Net, assert_close, images, mirror, torch

inductor = pytest.importorskip("tensorgraft.integrations.pytorch.inductor").inductor


def compiled(model, **options):
    options |= {"exclude_ops": ["aten.sin"], "check": False}
    return torch.compile(model, backend=tg.pytorch.backend, options=options, dynamic=True)


def between(x):
    return mirror(x.sin()).sin()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_operations_between_engines_are_one_graph_for_inductor(device, remainders):
    model = Net(between).to(device)
    fast = compiled(model, precision="fp32")
    for count in (2, 3):
        x = images(count, seed=count).to(device)
        torch.testing.assert_close(fast(x), model(x), atol=2e-3, rtol=2e-3)
    called = [str(node.target) for node in remainders[0].graph.nodes if node.op == "call_function"]
    assert [name.split(".")[1] for name in called] == ["sin", "mirror", "sin"]
    assert len(tg.pytorch.summaries()[-1].segments) == 2


@pytest.mark.parametrize(("remainder", "graphs"), [("inductor", 1), ("eager", 0)])
def test_a_graph_that_needs_gradients_goes_to_inductor_unless_that_is_turned_off(
    remainder, graphs, remainders
):
    model, x = Net(between), images(2)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        assert_close(compiled(model, remainder=remainder)(x), model(x))
    assert len(remainders) == graphs


def exported():
    return torch.fx.experimental.proxy_tensor.make_fx(lambda x: x.sin() + 1)(torch.ones(3))


def test_graphs_do_not_share_dynamos_limit_on_recompilations(remainders):
    for _ in range(10):
        assert_close(inductor(exported())(torch.zeros(3)), torch.ones(3))
    assert len(remainders) == 10


def test_pytorch_runs_eagerly_where_inductor_cannot_work(monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError("No working C++ compiler found")

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", fail)
    function = inductor(exported())
    with pytest.warns(UserWarning, match="Inductor cannot compile") as caught:
        for _ in range(2):
            assert_close(function(torch.zeros(3)), torch.ones(3))
    assert sum("Inductor" in str(each.message) for each in caught) == 1
