import pytest

import tensorgraft as tg
from tensorgraft.compiler import choice
from tests import networks
from tests.backends.cpu.running import needs_kernels


@pytest.fixture
def clock(monkeypatch):
    """Sets how long a candidate takes, as a function of its recipe."""

    def set_times(seconds):
        monkeypatch.setattr(choice, "_timings", lambda _, candidates: list(map(seconds, candidates)))

    return set_times


def auto(model, **options):
    return tg.compile(model, **{"calibration": networks.data(model), "device": "cpu"} | options).summary()


@pytest.mark.parametrize(("int8", "chosen"), [(0.5, "int8"), (0.99, "fp32"), (2, "fp32")])
def test_int8_is_chosen_only_if_it_is_clearly_faster(clock, int8, chosen):
    clock(lambda recipe: int8 if recipe.precisions.default else 1)
    assert auto(networks.chain(depth=3)).precision == chosen


@pytest.mark.parametrize(("repaired", "chosen"), [(0.8, "int8"), (1.2, "fp32")])
def test_a_repaired_engine_is_timed_again(clock, repaired, chosen):
    clock(lambda recipe: repaired if recipe.precisions.overrides else 0.5 if recipe.precisions.default else 1)
    assert auto(networks.hostile()).precision == chosen


@needs_kernels
@pytest.mark.parametrize("kernels", [0.5, 2])
def test_the_cpus_kernels_must_beat_the_host_alone(clock, kernels, host_alone_never_wins, monkeypatch):
    monkeypatch.setattr(choice, "_race", host_alone_never_wins)
    model = networks.chain(depth=3)
    assert "the host alone" in auto(model, calibration=None).notes[0]
    clock(lambda recipe: 1 if recipe.host_only else kernels)
    engine = tg.compile(model, device="cpu")
    assert bool(engine.summary().segments) == (kernels < 1)
    assert networks.error(engine, model, networks.data(model)) < 1e-5


def test_the_summary_gives_the_times():
    assert "Timed at batch 1: int8" in auto(networks.chain(depth=3)).notes[0]


def test_without_data_the_models_own_types_stay():
    model = networks.chain(depth=3)
    summary = auto(model, calibration=None, example_inputs=networks.data(model), device="interpreter")
    assert (summary.precision, summary.check.status) == ("fp32", "passed")


def test_where_nothing_can_be_timed_the_summary_says_so():
    summary = auto(networks.chain(depth=3), device="interpreter")
    assert summary.precision == "int8"
    assert "without timing" in summary.notes[0]


@pytest.mark.parametrize(("many", "last_field"), [(1, ["int8", "fp16"]), (10**12, ["int8", "fp16", None])])
def test_a_large_float32_model_is_not_built_only_to_lose(many, last_field, monkeypatch):
    fields = []

    def first_wins(_, candidates):
        fields.append([recipe.precisions.default for recipe in candidates])
        return candidates[0], ()

    monkeypatch.setattr(choice, "_race", first_wins)
    monkeypatch.setattr(choice, "_MANY_MACS", many)
    model = networks.chain(depth=3)
    assert auto(model, device="interpreter").precision == "int8"
    assert fields == [last_field]
    assert auto(model, device="interpreter", tolerance=1e-6).precision == "fp32"
