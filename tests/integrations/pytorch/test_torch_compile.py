"""The backend of `torch.compile`."""

import copy
import gc
import weakref

import pytest

import tensorgraft as tg
from tests.integrations.pytorch.modules import Cached, Net, assert_close, error, images, mirror, nn, torch


@pytest.fixture(autouse=True)
def no_earlier_builds(monkeypatch):
    """Dynamo may keep another test's graphs in that module's globals."""
    monkeypatch.setattr(
        "tensorgraft.integrations.pytorch.dynamo.backend._programs", weakref.WeakValueDictionary()
    )


def compiled(model, dynamic=None, **options):
    return torch.compile(model, backend=tg.pytorch.backend, dynamic=dynamic, options=options)


def segments():
    return [len(summary.segments) for summary in tg.pytorch.summaries()]


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="Did you mean 'precision'"):
        compiled(Net(), precison="fp16")(images(1))


def test_one_build_serves_a_dynamic_batch_around_a_custom_op():
    model = Net(mirror)
    fast = compiled(model, dynamic=True)
    for count in (2, 5, 3):
        x = images(count, seed=count).contiguous(memory_format=torch.channels_last)
        assert_close(fast(x=x), model(x))
    assert segments() == [2]


def test_changed_weights_and_other_instances_are_never_answered_for_with_old_engines():
    model, x = Net(), images(2)
    fast = compiled(model)
    assert_close(fast(x), model(x))
    other = Net(seed=1)
    assert_close(compiled(other)(x), other(x))
    assert_close(fast(x), model(x))
    assert segments() == [1, 1]

    model.load_state_dict(Net(seed=2).state_dict())
    with pytest.warns(UserWarning, match="weights have changed"):
        assert_close(fast(x), model(x))
    del other
    gc.collect()
    assert segments() == [1]


def test_training_and_gradients_are_left_to_pytorch():
    model, twin, x = Net(), Net(), images(4)
    fast = compiled(model)
    with torch.enable_grad(), pytest.warns(UserWarning, match="needs gradients"):
        fast(x).sum().backward()
        twin(x).sum().backward()
    assert_close(model.first.weight.grad, twin.first.weight.grad)
    model.train()
    with pytest.warns(UserWarning, match="training mode"):
        assert_close(fast(x), twin.train()(x))
    assert_close(model.norm.running_mean, twin.norm.running_mean)
    assert segments() == []


def test_a_frozen_model_that_is_thawed_gets_its_gradients():
    model, x = Net().requires_grad_(False), images(2)
    fast = compiled(model)
    with torch.enable_grad():
        assert not fast(x).requires_grad
        model.requires_grad_(True)
        with pytest.warns(UserWarning, match="needs gradients"):
            assert fast(x).requires_grad


def broken(x):
    torch._dynamo.graph_break()
    return x


def test_live_calibration_reaches_every_graph_and_answers_in_float_meanwhile():
    model = Net(broken)
    fast = compiled(model, precision="int8", live_calibration=64)
    for seed in range(8):
        assert_close(fast(x := images(8, seed)), model(x))
    assert segments() == []
    x = images(8, seed=9)
    assert 0 < error(fast(x), model(x)) < 0.05
    assert [(s.precision, s.check.status) for s in tg.pytorch.summaries()] == [("int8", "passed")] * 2


def test_stored_data_calibrates_a_whole_model_and_is_refused_after_a_graph_break():
    x = images(2, seed=9)
    for seed in range(2):
        model = Net(seed=seed)
        fast = compiled(model, precision="int8", calibration=images(64, seed))
        assert 0 < error(fast(x), model(x)) < 0.05
    with pytest.raises(tg.CalibrationError, match="live_calibration"):
        compiled(Net(broken), calibration=iter([images(64)]))(x)


def test_autocast_and_inference_mode_are_followed():
    model, x = Net(mirror), images(2)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_close(compiled(model)(x), model(x), 0.02)
    assert segments() == [2]


def test_an_input_that_is_changed_in_place_is_changed_even_if_it_overlaps_another():
    model = Net()

    def function(x, y):
        x.add_(1)
        return model(y), x

    fast = compiled(function)
    for overlap in (False, True):
        ours, theirs = images(2), images(2)
        found = fast(ours, ours[:] if overlap else images(2, seed=1))
        assert_close(found, function(theirs, theirs[:] if overlap else images(2, seed=1)))
        assert found[1] is ours
    assert segments() == [1]


def test_weights_are_followed_however_the_code_reaches_them():
    layers = [nn.Linear(4, 4).eval() for _ in range(2)]
    table = {"first": nn.ParameterList([torch.randn(4)]), 7: nn.Parameter(torch.randn(4))}

    def function(x, last):
        return last(layers[1](layers[0](x) * table["first"][0]).relu() + table[7])

    fast = compiled(function, device="cpu")
    x, last = torch.randn(2, 4), nn.Linear(4, 3).eval()
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(fast(x, last), function(x, last))
        last.bias = nn.Parameter(torch.randn(3))
        with pytest.warns(UserWarning, match="weights have changed"):
            torch.testing.assert_close(fast(x, last), function(x, last))


def test_a_region_that_fails_to_build_is_left_to_pytorch_and_the_others_are_compiled(monkeypatch):
    from tensorgraft.compiler.build_cache import BuildCache

    def built(cache, recipe, original=BuildCache.built):
        if any(node.op_type == "Gemm" for node in recipe.model.graph):
            raise KeyError("a bug")
        return original(cache, recipe)

    monkeypatch.setattr(BuildCache, "built", built)
    model, x = Net(mirror), images(2)
    with pytest.warns(UserWarning, match="leaves a region to PyTorch"):
        assert_close(compiled(model)(x), model(x))
    assert segments() == [1]
    assert "KeyError: 'a bug'" in tg.pytorch.summaries()[0].fallbacks[-1].reason


def test_an_engine_that_fails_on_a_call_gives_way_but_a_bad_input_is_pytorchs_own_error(monkeypatch):
    model, ids = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.Tanh()).eval(), torch.tensor([[1, 2]])
    fast = compiled(model)
    with pytest.raises(IndexError):
        fast(ids) + fast(ids + 9)
    monkeypatch.setattr(tg.Engine, "__call__", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="engine failed"):
        assert_close(fast(ids), model(ids))


def test_the_exporters_names_do_not_clash_with_those_of_the_graph(monkeypatch):
    def export(*args, original=torch.onnx.export, **kwargs):
        program = original(*args, **kwargs)
        next(iter(program.model.graph.initializers.values())).name = "x"  # as a folded constant may be named
        return program

    monkeypatch.setattr(torch.onnx, "export", export)
    model, x = Net(), images(2)
    assert_close(compiled(model)(x), model(x))
    assert segments() == [1]


def test_a_table_filled_from_an_attribute_breaks_no_graph_and_needs_no_data():
    model, x = nn.Sequential(Net(), Cached(), nn.Linear(4, 4)).eval(), images(32)
    expected = copy.deepcopy(model)(x)
    fast = compiled(model, precision="int8", calibration=x, check=False)
    assert error(fast(x), expected) < 0.05
    assert segments() == [1]


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.lstm(x.relu())[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_recurrent_module_is_traced_for_this_backend_alone(device):
    model, graphs = Reader().eval().to(device), []
    fast = compiled(model, precision="fp32", min_segment_size=1)
    with torch.no_grad():
        for steps in 5, 7, 3:
            x = torch.randn(2, steps, 6, device=device)
            assert error(fast(x), model(x)) < 2e-3
        assert tg.pytorch.summaries()  # some releases build again for each length
        torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert not any("lstm" in graph.code for graph in graphs)


@torch.enable_grad()
def test_a_recurrent_module_still_trains():
    model, x = Reader(), torch.randn(2, 5, 6)
    [expected] = torch.autograd.grad(model(x).sum(), model.lstm.weight_hh_l0)
    with pytest.warns(UserWarning, match="needs gradients"):
        [found] = torch.autograd.grad(compiled(model)(x).sum(), model.lstm.weight_hh_l0)
    assert_close(found, expected)
