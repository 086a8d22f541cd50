import asyncio
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorgraft.errors import InputError, ModelError
from tensorgraft.runtime.variant import HostModel, Spec
from tensorgraft.transfer import DeviceArray, TransferManager
from tensorgraft.transfer.copier import Copier
from tests import models
from tests.runtime.engine import toy


def outputs(*names):
    return [Spec(name, ("batch", "width"), "float32") for name in names]


@pytest.fixture
def transfers(device):
    with TransferManager(device) as manager:
        yield manager


def test_batches_of_any_size_in_any_order_need_no_build(device):
    engine = toy.engine(device)
    for size in (3, 1, 200, 3, 64, 0, 1000, 200):
        x = toy.batch(size)
        assert_array_equal(engine(x), 6 * x, strict=True)
    assert engine.recipe.widths == []


def test_inputs_may_be_keywords_but_not_one_dict(device):
    engine, x = toy.engine(device), toy.batch(2)
    given = {engine.inputs[0].name: x}
    assert_array_equal(engine(**given), 6 * x)
    with pytest.raises(InputError, match="no further input"):
        engine(x, **given)
    with pytest.raises(InputError, match=r"engine\(\*\*inputs\)"):
        engine(given)


@pytest.mark.parametrize("size", [16, 17, 48, 53])
def test_a_batch_beyond_the_plans_limit_runs_in_slices(device, size):
    engine, x = toy.engine(device, toy.plan(device.target, 5, max_batch=16)), toy.batch(size)
    assert_array_equal(engine(x), 6 * x)


def test_an_empty_batch_runs_where_the_outputs_shape_is_not_declared(device):
    engine = toy.engine(device, outputs=[Spec("y", None, "float32")])
    assert engine(toy.batch(0)).shape == (0, 5)


def test_run_gives_outputs_by_name_in_the_models_order(device):
    steps = (
        toy.plan(device.target, 5, "x", "a"),
        toy.multiply(-1, "a", "b"),
        toy.plan(device.target, 5, "b", "c"),
    )
    engine, x = toy.engine(device, *steps, outputs=outputs("c", "a")), toy.batch()
    results = engine.run({"x": x})
    assert list(results) == ["c", "a"]
    assert_array_equal(results["c"], -36 * x)
    assert_array_equal(engine(x)[1], 6 * x)


def test_a_value_between_two_plans_stays_on_the_device(device, transfers, monkeypatch):
    engine = toy.engine(device, toy.plan(device.target, 5, "x", "a"), toy.plan(device.target, 5, "a", "y"))
    x = transfers.to_device(toy.batch())
    engine(x)
    with monkeypatch.context() as patch:
        patch.delattr(Copier, "copy")
        y = engine(x)
    assert isinstance(y, DeviceArray)
    assert_array_equal(transfers.from_device(y), 36 * toy.batch())


def test_a_host_result_returns_to_the_device_that_the_input_came_from(device, transfers):
    engine = toy.engine(device, toy.multiply(4))
    y = engine(transfers.to_device(toy.batch()))
    assert isinstance(y, DeviceArray)
    assert_array_equal(transfers.from_device(y), 4 * toy.batch())


def test_a_misaligned_device_input_is_read_correctly(device, transfers):
    buffer = transfers.to_device(np.arange(16, dtype=np.float32))
    y = toy.engine(device)(transfers.array_at(buffer.address + 4, 60, (3, 5), np.float32))
    assert_array_equal(transfers.from_device(y).ravel(), 6 * np.arange(1, 16))


def test_a_strided_host_input_is_read_correctly(device):
    x = toy.batch(5, 6).T[::-2]
    assert_array_equal(toy.engine(device)(x), 6 * x)


def test_a_later_call_never_overwrites_a_result(device, transfers):
    engine, batches = toy.engine(device), [toy.batch(seed=seed) for seed in range(4)]
    results = [(engine(x), engine(transfers.to_device(x))) for x in batches]
    for x, (on_host, on_device) in zip(batches, results, strict=True):
        assert_array_equal(on_host, 6 * x)
        assert_array_equal(transfers.from_device(on_device), 6 * x)


def test_an_output_that_is_an_input_is_a_copy(device, transfers):
    engine, x = toy.engine(device, outputs=outputs("x", "y")), toy.batch()
    assert not np.shares_memory(engine(x)[0], x)
    buffer = transfers.to_device(x)
    same, _ = engine(buffer)
    transfers.to_device(0 * x, buffer)
    assert_array_equal(transfers.from_device(same), x)


def test_changing_a_constant_output_does_not_change_the_model(device):
    b = models.Builder()
    name = b.constant([1.0, 2.0])
    step = HostModel((), (name,), b.model(name).SerializeToString())
    engine = toy.engine(device, step, outputs=[Spec(name, (2,), "float32")])
    engine(toy.batch())[:] = 0
    assert_array_equal(engine(toy.batch()), [1, 2])


def test_a_value_that_is_not_what_a_plan_was_built_for_never_reaches_its_kernels(device):
    engine = toy.engine(device, toy.multiply(1, "x", "a"), toy.plan(device.target, 6, "a", "y"))
    with pytest.raises(ModelError, match=r"'a' is float32\[3, 5\], but .* float32\[3, 6\]"):
        engine(toy.batch())


def test_a_device_array_of_another_type_is_refused(device, transfers):
    with pytest.raises(InputError, match="'x' has type float64; the model expects float32"):
        toy.engine(device)(transfers.to_device(np.ones((3, 5))))


def test_out_is_filled_and_returned(device, transfers):
    engine, x = toy.engine(device), toy.batch()
    strided, buffer = np.zeros((5, 3), np.float32).T, transfers.allocate(x)
    assert engine(x, out=strided) is strided
    assert engine.run({"x": x}, out={"y": buffer})["y"] is buffer
    assert_array_equal(strided, 6 * x)
    assert_array_equal(transfers.from_device(buffer), 6 * x)


def test_out_may_be_an_input(device):
    engine, x, same = toy.engine(device, outputs=outputs("y", "x")), toy.batch(), toy.batch(seed=1)
    engine(x, out=(x, same))
    assert_array_equal(x, 6 * toy.batch())
    assert_array_equal(same, toy.batch())


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.zeros((2, 5), np.float32), r"'x' is float32\[2, 5\]; it must be float32\[3, 5\]"),
        (np.zeros((3, 5)), "is float64"),
        (np.broadcast_to(np.float32(0), (3, 5)), "read-only"),
        ([[0] * 5] * 3, "is a list"),
    ],
)
def test_an_unfit_out_is_refused_before_any_is_written(device, bad, message):
    good = np.zeros((3, 5), np.float32)
    with pytest.raises(InputError, match=message):
        toy.engine(device, outputs=outputs("y", "x"))(toy.batch(), out=(good, bad))
    assert not good.any()


def test_a_submitted_call_can_be_waited_for_or_awaited(device, transfers):
    engine, x = toy.engine(device), toy.batch()

    async def ask():
        return await engine.submit({"x": x})

    assert_array_equal(asyncio.run(ask())["y"], 6 * x)
    assert_array_equal(engine.submit(x).result(), 6 * x)
    assert_array_equal(transfers.from_device(engine.submit(transfers.to_device(x)).result()), 6 * x)


@pytest.mark.parametrize("host_first", [False, True])
def test_stream_keeps_order_though_the_source_reuses_its_buffer(device, host_first):
    steps = (toy.multiply(1, "x", "a"), toy.plan(device.target, 5, "a", "y")) if host_first else ()
    buffer = toy.batch()

    def batches():
        for number in range(50):
            buffer[:] = number
            yield buffer

    assert [y[2, 4] for y in toy.engine(device, *steps).stream(batches())] == list(range(0, 300, 6))


def test_stream_reads_no_further_ahead_than_its_depth(device):
    drawn = itertools.count()
    next(toy.engine(device).stream((toy.batch() for _ in drawn), depth=3))
    assert next(drawn) <= 3


def test_stream_gives_the_results_before_a_bad_batch(device):
    results = toy.engine(device).stream([toy.batch(), toy.batch(), np.zeros(5, np.int8), toy.batch()])
    assert len([next(results), next(results)]) == 2
    with pytest.raises(InputError):
        next(results)
