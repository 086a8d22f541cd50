"""Other libraries' arrays. Those on a GPU come from whichever libraries the machine has."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorgraft.errors import InputError
from tensorgraft.runtime.device import CPU, resolve
from tensorgraft.runtime.inputs import host_inputs
from tensorgraft.transfer import TransferManager
from tests.runtime.engine import toy


class Boxed:
    """An array of a library that speaks only the first DLPack."""

    __module__ = "boxes.core"

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def test_a_host_array_comes_back_as_its_own_librarys(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "boxes", SimpleNamespace(from_dlpack=lambda x: Boxed(np.from_dlpack(x))))
    x = toy.batch(5, 3).T
    assert_array_equal(toy.engine(device)(Boxed(x)).array, 6 * x)


def test_a_library_that_cannot_take_dlpack_gets_numpy(device):
    assert_array_equal(toy.engine(device)(Boxed(toy.batch())), 6 * toy.batch(), strict=True)


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in ("torch", "cupy")])
def library(request):
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        return SimpleNamespace(
            put=lambda x: module.from_numpy(x).cuda(),
            get=lambda x: x.cpu().numpy(),
            clear=lambda x: x.fill_(0),
            stream=lambda: module.cuda.stream(module.cuda.Stream()),
            from_dlpack=module.from_dlpack,
        )
    return SimpleNamespace(
        put=module.asarray,
        get=lambda x: x.get(),
        clear=lambda x: x.fill(0),
        stream=lambda: module.cuda.Stream(non_blocking=True),
        from_dlpack=module.from_dlpack,
    )


@pytest.fixture
def gpu():
    return resolve("cuda")


@pytest.mark.parametrize("mixed", [False, True])
def test_results_are_the_librarys_own_and_outlive_the_engine(library, gpu, mixed):
    steps = (toy.plan(gpu.target, 5, "x", "a"), toy.multiply(1, "a", "y")) if mixed else ()
    batches = [toy.batch(size, seed=seed) for seed, size in enumerate((3, 3, 3, 0, 0, 900, 3))]
    with toy.engine(gpu, *steps) as engine:
        results = [engine(library.put(x)) for x in batches]
    for x, y in zip(batches, results, strict=True):
        assert type(y) is type(library.put(x))
        assert_array_equal(library.get(y), 6 * x, strict=True)


def test_a_call_is_ordered_with_the_work_around_it_on_the_current_stream(library, gpu):
    engine, x = toy.engine(gpu), toy.batch(200_000)
    with library.stream():
        start, results = library.put(x), []
        for number in range(40):
            given = start + number
            results.append(engine(given) + 1)
            library.clear(given)
        for number, y in enumerate(results):
            assert_array_equal(library.get(y), 6 * (x + number) + 1)


def test_strided_and_misaligned_views_are_read_correctly(library, gpu):
    engine, x = toy.engine(gpu), toy.batch(6)
    for view in (lambda x: x[:5], lambda x: x[1:], lambda x: x[:5].T, lambda x: x[::2]):
        assert_array_equal(library.get(engine(view(library.put(x)))), 6 * view(x))


def test_out_is_filled_even_if_it_is_the_input(library, gpu):
    engine, x = toy.engine(gpu), toy.batch()
    given, out = library.put(x), library.put(0 * x)
    for factor in (6, 36, 216):
        assert engine(given, out=out) is out
        engine(given, out=given)
        assert_array_equal(library.get(out), factor * x)
        assert_array_equal(library.get(given), factor * x)
    with pytest.raises(InputError, match="strided"):
        engine(given, out=library.put(toy.batch(5, 3)).T)


def test_stream_takes_and_gives_the_librarys_arrays(library, gpu):
    batches = [toy.batch(seed=seed) for seed in range(40)]
    for x, y in zip(batches, toy.engine(gpu).stream(map(library.put, batches)), strict=True):
        assert_array_equal(library.get(y), 6 * x)


def test_a_wrong_type_or_device_is_refused(library, gpu):
    engine = toy.engine(gpu)
    engine(library.put(toy.batch()))
    with pytest.raises(InputError, match="has type float64"):
        engine(library.put(toy.batch().astype(np.float64)))
    with pytest.raises(InputError, match="'x' is on cuda:0, not on cpu"):
        toy.engine(CPU)(library.put(toy.batch()))


def test_device_arrays_can_be_read_as_host_inputs(library):
    assert_array_equal(host_inputs(library.put(toy.batch()), toy.INPUTS)["x"], toy.batch())


def test_the_transfer_manager_shares_buffers_with_the_library(library):
    transfers, x = TransferManager("cuda"), toy.batch()
    assert_array_equal(library.get(library.from_dlpack(transfers.to_device(x))), x)
    assert_array_equal(transfers.from_device_async(library.put(x) + 1).result(), x + 1)


@pytest.mark.gpu
def test_jax_arrays_come_back_as_jax_arrays(gpu, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, x = pytest.importorskip("jax"), toy.batch()
    given = jax.device_put(x)
    y = toy.engine(gpu)(given)
    assert y.device == given.device
    assert_array_equal(np.asarray(y), 6 * x)
