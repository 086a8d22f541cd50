import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal

from tensorgraft.errors import InputError, ModelError, OutOfMemoryError
from tensorgraft.runtime.engine.engine import Engine
from tests.runtime.engine import toy

ENGINE, HOST = 6, 7
RANGES = {"x": ((1, 4), (8, 20))}


def answerer(engine, width, size=3):
    x = toy.batch(size, width)
    y = engine(x)
    assert_array_equal(y, x * (y[0, 0] / x[0, 0]))
    return y[0, 0] / x[0, 0]


def test_the_host_answers_while_one_build_runs_for_every_batch_size(device):
    engine = toy.engine(device)
    engine.recipe.may_build.clear()
    assert [answerer(engine, 9, size) for size in (3, 3, 4)] == [HOST] * 3
    assert answerer(engine, 5) == ENGINE
    engine.recipe.may_build.set()
    engine.prepare({"x": (4, 9)})
    assert answerer(engine, 9, 100) == ENGINE
    assert engine.recipe.widths == [9]


def test_a_miss_waits_for_its_build_if_it_may_not_fall_back(device):
    engine = toy.engine(device, fallback=False)
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: answerer(engine, 9), range(4))) == {ENGINE}
    assert engine.recipe.widths == [9]


def test_only_prepare_builds_if_calls_may_not(device):
    engine = toy.engine(device, build_at_runtime=False)
    assert answerer(engine, 9) == HOST
    engine.prepare({"x": (1, 8)})
    assert answerer(engine, 8) == ENGINE
    assert engine.recipe.widths == [8]


def test_a_miss_is_an_error_if_it_may_neither_build_nor_fall_back(device):
    engine = toy.engine(device, build_at_runtime=False, fallback=False)
    with pytest.raises(InputError, match=r"not built for 'x' of shape \(3, 9\)"):
        engine(toy.batch(3, 9))


def test_a_failed_build_is_logged_and_not_tried_again(device, caplog):
    engine = toy.engine(device)
    with caplog.at_level(logging.WARNING, "tensorgraft"):
        assert answerer(engine, 13) == HOST
        with pytest.raises(ModelError, match="unlucky"):
            engine.prepare({"x": (3, 13)})
    assert answerer(engine, 13) == HOST
    engine.close()
    assert engine.recipe.widths == [13]
    assert "unlucky" in caplog.text


def test_a_build_that_ran_out_of_memory_is_tried_again(device):
    engine = toy.engine(device, fallback=False)
    engine.recipe.error = OutOfMemoryError("full")
    with pytest.raises(OutOfMemoryError):
        answerer(engine, 13)
    engine.recipe.error = None
    assert answerer(engine, 13) == ENGINE


def test_the_cache_drops_the_least_recently_used_but_never_what_the_engine_came_with(device):
    engine = toy.engine(device, fallback=False, cache_size=2)
    for width in (1, 2, 1, 3, 1, 5, 2):
        assert answerer(engine, width) == ENGINE
    assert engine.recipe.widths == [1, 2, 3, 2]


@pytest.mark.parametrize("build_at_runtime", [True, False])
def test_the_host_never_answers_inside_a_declared_range(device, build_at_runtime):
    engine = toy.engine(device, ranges=RANGES, build_at_runtime=build_at_runtime)
    assert [answerer(engine, width, size=50) for width in (4, 20, 21, 3)] == [ENGINE, ENGINE, HOST, HOST]
    with pytest.raises(ModelError, match="unlucky"):
        answerer(engine, 13)


@pytest.mark.parametrize("shape", [5, (-1, 5), (1.5, 5), (5,)])
def test_prepare_refuses_what_is_not_a_shape_of_the_input(toy_interpreter, shape):
    with pytest.raises(InputError, match="shape"):
        toy.engine(toy_interpreter).prepare({"x": shape})


def test_an_empty_batch_of_a_new_shape_is_built_at_batch_one(device):
    engine = toy.engine(device)
    engine.prepare({"x": (0, 9)})
    assert answerer(engine, 9) == ENGINE


@pytest.mark.parametrize("targets", [[], ["sm_80"]])
def test_an_engine_with_nothing_for_this_device_builds_on_first_use(device, targets):
    if device.target in targets:
        pytest.skip("this is that device")
    engine = Engine(toy.Recipe(), device, toy.INPUTS, toy.OUTPUTS, [toy.built(t, 5) for t in targets])
    assert answerer(engine, 5) == ENGINE
    assert engine.summary().device == device.target
