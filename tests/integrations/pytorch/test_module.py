"""A compiled module in the place of its original."""

import copy
import inspect
import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

import tensorgraft as tg
from tests.integrations.pytorch.modules import assert_close, module_of, nn, torch


@dataclass
class Output:
    scores: torch.Tensor
    hidden: torch.Tensor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.scores = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True)), nn.Linear(8, 3)
        self.config = SimpleNamespace(gain=2.0, label="tiny")
        self.eval()

    def forward(self, x, limit=None, return_dict=None, **unused):
        hidden = self.body(x)
        scores = self.scores(hidden) * self.config.gain
        scores = scores if limit is None else scores.clamp(max=limit)
        return (hidden, scores) if return_dict is False else Output(scores, hidden)


X = torch.linspace(-1, 1, 12).view(3, 4)


@pytest.fixture(scope="module")
def pair():
    return (model := Model()), tg.compile(model, X[:2], device="cpu")


def test_it_has_the_originals_class_attributes_weights_and_signature(pair):
    model, fast = pair
    assert isinstance(fast, Model) and isinstance(fast, nn.Module) and isinstance(fast, tg.Engine)
    assert (fast.config, fast.body, fast.original) == (model.config, model.body, model)
    assert (fast.device, fast.dtype, fast.training) == (torch.device("cpu"), torch.float32, False)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    parent = nn.Sequential(fast).to("cpu").eval()
    assert parent.state_dict().keys() == nn.Sequential(model).state_dict().keys()
    assert type(parent(X)) is Output
    assert_close(vars(parent(X)), vars(model(X)))
    with pytest.raises(AttributeError, match="'missing'"):
        _ = fast.missing
    with pytest.raises(tg.ModelError, match="cannot be pickled"):
        pickle.dumps(fast)


def test_arguments_that_change_no_value_are_accepted_and_one_that_may_is_named(pair):
    model, fast = pair
    assert_close(vars(fast(limit=None, x=X)), vars(model(X)))
    assert_close(fast(X, return_dict=False, mask=torch.ones(7)), model(X, return_dict=False))
    # These values are all under the limit, but others would not be.
    with pytest.raises(tg.InputError, match=r"'limit' is 1000\.0; the engine is built for None"):
        fast(X, return_dict=True, limit=1000.0, note="")


def test_a_changed_attribute_or_hook_is_an_error_only_if_it_changes_the_result(pair):
    model, fast = pair
    fast.config.label = "renamed"
    assert_close(fast(X).scores, model(X).scores)
    model.config.gain = 3.0
    with pytest.raises(tg.ModelError, match=r"config\.gain changed"):
        fast(X)
    model.config.gain = 2.0
    with (
        model.body.register_forward_hook(lambda *args: -args[2]),
        pytest.raises(tg.ModelError, match="'body'"),
    ):
        fast(X)
    assert_close(fast(X).scores, model(X).scores)


def test_a_deep_copy_does_not_follow_the_original(pair):
    model, fast = pair
    other = copy.deepcopy(fast)
    assert_close(other(X).scores, model(X).scores)
    other.scores.bias.add_(1)
    with pytest.raises(tg.ModelError, match="have changed"):
        other(X)
    other.close()
    assert_close(fast(X).scores, model(X).scores)


def test_a_module_that_holds_a_compiled_one_compiles(pair):
    outer = module_of(lambda self, x: self.inner(x + 1).scores, inner=pair[1])
    assert_close(tg.compile(outer, X, device="cpu")(X), pair[0](X + 1).scores)


def test_outputs_names_results_before_submodules_and_the_rest_is_not_computed():
    model = Model()
    fast = tg.compile(model, X, device="cpu", outputs="hidden", min_segment_size=1)
    assert_close(vars(fast(X)), {"scores": None, "hidden": model(X).hidden})
    assert [layer.macs for layer in fast.summary().layers if layer.macs] == [4 * 8]
    assert_close(fast(X, return_dict=False), (model(X).hidden, None))
    assert_close(tg.compile(model, X, device="cpu", outputs="scores").run(X), {"scores": model(X).scores})
    inner = tg.compile(model, X, device="cpu", outputs=["body.0", "body"])
    assert_close(inner(X), (model.body[0](X), model.body(X)))
    with pytest.raises(tg.InputError, match="Did you mean 'hidden'"):
        tg.compile(model, X, device="cpu", outputs="hiden")


def test_sizes_and_named_tuples_come_back_as_they_are_returned():
    model = module_of(lambda self, x: (x.exp().add(1).log().max(1), x.shape))
    (values, _), shape = found = tg.compile(model, X[:2], device="cpu")(X)
    assert (type(found[0]), shape) == (type(model(X)[0]), X.shape)
    assert_close(values, model(X)[0].values)


def test_a_failed_export_is_a_few_lines_with_the_place_and_a_way_out(capfd):
    def forward(self, x):
        return x if x.sum() > 0 else -x

    with pytest.raises(
        tg.ModelError, match=r"(?s)depends on the values.*x\.sum\(\) > 0.*torch\.compile"
    ) as failure:
        tg.compile(module_of(forward), X, device="cpu")
    assert len(str(failure.value).splitlines()) == 3 and failure.value.__cause__ is None
    assert capfd.readouterr() == ("", "")
