import pytest

import tensorgraft as tg
from tensorgraft.compiler import choice
from tests import networks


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
