"""Each exported operation is compared with PyTorch's own."""

import pytest

import tensorgraft as tg
from tensorgraft.errors import ModelError
from tests.integrations.pytorch.modules import assert_close, images, mirror, nn, torch

EXPORT_DECOMPOSITIONS = pytest.importorskip(
    "tensorgraft.integrations.pytorch.exporting.decompositions"
).EXPORT_DECOMPOSITIONS
WRONG = "its ONNX form gives other answers than PyTorch"


class Model(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work = work
        self.eval()

    def forward(self, x):
        return self.work(x)


def blamed(summary):
    return [fallback.op for fallback in summary.fallbacks if fallback.reason == WRONG]


def test_a_wrong_form_stays_in_pytorch_and_is_not_saved_though_the_example_is_blank(monkeypatch, tmp_path):
    monkeypatch.setitem(EXPORT_DECOMPOSITIONS, torch.ops.aten.sin.default, torch.tanh)
    model = Model(lambda x: (x * 2).sin().relu() + 1)
    engine = tg.compile(model, torch.zeros(5, 4), device="cpu", min_segment_size=1)
    assert blamed(engine.summary()) == ["aten.sin"]
    x = torch.linspace(-3, 3, 12).view(3, 4)
    assert_close(engine(x), model(x))
    with pytest.raises(ModelError, match=r"aten\.sin"):
        engine.save(tmp_path / "model.tge")


def test_the_exporters_own_mistakes_are_found_after_a_custom_operator_and_nothing_else_is(monkeypatch):
    def work(x):
        steps, large = x.round(), x * 1e4
        return [
            nn.functional.avg_pool2d(mirror(x), 2, divisor_override=3),
            (x.relu() + 1e-9).log(),  # the exporter drops so small a term
        ], [
            *steps.topk(20),
            *steps.topk(9, 2, sorted=False),
            steps.argmax(-1),
            x.log().argmax(-1),
            (large - large.mean(-1, keepdim=True)).sum(-1),
            torch.empty_like(x).copy_(large),
            x.masked_fill(x > 0, -torch.inf).softmax(0),
            x.half().var(-1),
            x.double().tan(),  # ONNX Runtime lacks it
        ]

    monkeypatch.delitem(EXPORT_DECOMPOSITIONS, torch.ops.aten.avg_pool2d.default)
    monkeypatch.delitem(EXPORT_DECOMPOSITIONS, torch.ops.aten.add.Tensor)
    x = images(2, size=40)
    fast = torch.compile(work, backend=tg.pytorch.backend, options={"min_segment_size": 1})
    assert_close(fast(x)[0], work(x)[0])
    assert set(blamed(tg.pytorch.summaries()[-1])) <= {"aten.avg_pool2d", "aten.add"}


@pytest.mark.parametrize("check", [True, False])
def test_samples_that_refer_to_later_ones_are_tried_unless_the_check_is_off(monkeypatch, check):
    def work(x, parent):
        return x.index_select(0, parent)

    monkeypatch.setitem(
        EXPORT_DECOMPOSITIONS, torch.ops.aten.index_select.default, lambda x, _, index: -x[index]
    )
    x, parent = torch.linspace(-3, 3, 10).view(5, 2), torch.tensor([4, 3, 3, 0, 1])
    options = {"check": check, "min_segment_size": 1}
    fast = torch.compile(work, backend=tg.pytorch.backend, dynamic=True, options=options)
    fast(x, parent)
    assert blamed(tg.pytorch.summaries()[-1]) == ["aten.index_select"] * check


@pytest.mark.parametrize("middle", [torch.neg, mirror])
def test_a_mistake_that_shows_only_on_the_data_is_caught_by_the_modules_own_answers(monkeypatch, middle):
    monkeypatch.setitem(EXPORT_DECOMPOSITIONS, torch.ops.aten.sin.default, lambda x: x.clamp(-5, 5).sin())
    model, x = Model(lambda x: middle((x * 2).sin() + 1)), torch.linspace(-1, 1, 64).view(16, 4)
    with pytest.raises(tg.AccuracyError, match="or the export"):
        tg.compile(model, x, device="cpu", check=x * 9)
    fast = torch.compile(model, backend=tg.pytorch.backend, dynamic=True, options={"check": x * 9})
    with pytest.warns(UserWarning, match="to PyTorch"):
        assert_close([fast(x), fast(x * 9)], [model(x), model(x * 9)])
