"""Calls captured in a caller's CUDA graph: PyTorch's and CuPy's on a GPU, and the stand-in's without one."""

import sys
import time
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorgraft as tg
from tensorgraft.errors import DeviceError
from tensorgraft.runtime import dlpack
from tensorgraft.runtime.device import resolve
from tests.runtime.engine import toy


def on_standin(standin, monkeypatch):
    """As little of CuPy as a call uses. Its memory is freed as soon as an array is dropped."""
    stream = standin.new_stream()

    class Array:
        device, flags = nullcontext(), SimpleNamespace(c_contiguous=True)
        device.id = 0

        def __init__(self, shape, dtype, offset=0):
            self.shape, self.dtype = shape, np.dtype(dtype)
            self.nbytes = int(np.prod(shape)) * self.dtype.itemsize
            self.base = standin.allocate(offset + self.nbytes + 1)
            self.data = SimpleNamespace(ptr=self.base + offset)

        def __del__(self):
            del standin.memory[self.base]

        def __dlpack_device__(self):
            return dlpack.CUDA, 0

        def __dlpack__(self, max_version=None, **_):
            return dlpack.export(self.data.ptr, self.shape, self.dtype, self, (dlpack.CUDA, 0), max_version)

    def view(array):
        return standin.array(array.data.ptr, np.prod(array.shape), array.dtype).reshape(array.shape)

    @contextmanager
    def capture():
        graph = SimpleNamespace()
        standin.begin_capture(stream)
        try:
            yield graph
        finally:
            ended = standin.end_capture(stream)
        graph.replay, graph.destroy = ended.replay, ended.destroy

    cuda = SimpleNamespace(
        get_current_stream=lambda _: SimpleNamespace(ptr=stream),
        Device=nullcontext,
        memory=SimpleNamespace(OutOfMemoryError=MemoryError),
    )
    cupy = type(sys)("cupy")
    cupy.ndarray, cupy.cuda = Array, cuda
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return SimpleNamespace(
        empty=lambda shape, offset=0: Array(shape, np.float32, 4 * offset),
        fill=lambda array, x: np.copyto(view(array), x),
        get=lambda array: view(array).copy(),
        stream=stream,
        capture=capture,
    )


def on_torch(torch):
    @contextmanager
    def capture():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield SimpleNamespace(replay=graph.replay, destroy=graph.reset)

    return SimpleNamespace(
        empty=lambda shape, offset=0: torch.zeros(offset + np.prod(shape), device="cuda")[offset:].view(
            shape
        ),
        fill=lambda array, x: array.copy_(torch.from_numpy(x)),
        get=lambda array: array.cpu().numpy(),
        capture=capture,
    )


def on_cupy(cupy):
    @contextmanager
    def capture():
        held, graph = [], SimpleNamespace()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                yield graph
            finally:
                held.append(stream.end_capture())
        graph.replay, graph.destroy = lambda: held[0].launch(), held.clear

    return SimpleNamespace(
        empty=lambda shape, offset=0: cupy.zeros(offset + np.prod(shape), "f")[offset:].reshape(shape),
        fill=lambda array, x: array.set(x),
        get=lambda array: array.get(),
        capture=capture,
    )


@pytest.fixture(
    params=["standin", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("torch", "cupy"))]
)
def library(request, monkeypatch):
    if request.param == "standin":
        return on_standin(request.getfixturevalue("standin"), monkeypatch)
    return {"torch": on_torch, "cupy": on_cupy}[request.param](pytest.importorskip(request.param))


def assert_replays(library, graph, x, y, factor=6):
    for seed in range(3):
        library.fill(x, given := toy.batch(*x.shape, seed))
        graph.replay()
        assert_array_equal(library.get(y), factor * given)


@pytest.mark.parametrize("warm_up", [False, True])
@pytest.mark.parametrize(("size", "offset"), [(3, 0), (3, 1), (2500, 0)])  # misaligned; over `max_batch`
def test_a_captured_call_replays_on_new_inputs(library, warm_up, size, offset):
    engine, x = toy.engine(resolve("cuda")), library.empty((size, 5), offset)
    if warm_up:
        engine(x)
    with library.capture() as graph:
        y = engine(engine(x))
    assert_replays(library, graph, x, y, 36)


@pytest.mark.parametrize("in_place", [False, True])
def test_two_plans_are_captured_into_the_callers_array(library, in_place):
    device, x = resolve("cuda"), library.empty((3, 5))
    engine = toy.engine(device, toy.plan(device.target, 5, "x", "a"), toy.plan(device.target, 5, "a", "y"))
    y = x if in_place else library.empty((3, 5))
    with library.capture() as graph:
        engine(x, out=y)
    assert_replays(library, graph, x, y, 36)


def test_a_graph_outlives_its_engine_whose_weights_are_freed_after_it(library):
    device, x = resolve("cuda"), library.empty((3, 5))
    engine = toy.engine(device)
    with library.capture() as graph:
        y = engine(x)
    executor = weakref.ref(engine._dispatcher.variants.find({"x": (3, 5)}).only_executor)
    engine(library.empty((900, 5)))  # the stream's arena grows
    engine.close()
    assert_replays(library, graph, x, y)
    graph.destroy()
    for _ in range(100):  # the driver reports the graph's end from a thread of its own
        toy.engine(device).close()
        if executor() is None:
            break
        time.sleep(0.01)
    assert executor() is None


def test_an_engine_that_is_collected_meanwhile_does_not_invalidate_the_capture(library):
    device, x = resolve("cuda"), library.empty((3, 5))
    engine, garbage = toy.engine(device), toy.engine(device)
    garbage(x)
    with library.capture() as graph:
        del garbage
        y = engine(x)
    assert_replays(library, graph, x, y)


def test_what_was_dropped_during_a_capture_is_freed_later(standin, monkeypatch):
    library, device = on_standin(standin, monkeypatch), resolve("cuda")
    garbage = toy.engine(device)
    garbage(toy.batch())
    with library.capture():
        del garbage
    assert standin.memory
    toy.engine(device).close()
    assert (standin.memory, standin.objects.keys() - {library.stream}) == ({}, set())


def test_what_a_graph_cannot_replay_is_refused_and_the_capture_goes_on(library):
    device, x, wide = resolve("cuda"), library.empty((3, 5)), library.empty((3, 9))
    engine = toy.engine(device)
    mixed = toy.engine(device, toy.plan(device.target, 5, "x", "a"), toy.multiply(1, "a", "y"))
    with library.capture() as graph:
        with pytest.raises(DeviceError, match="runs on the CPU"):
            mixed(x)
        with pytest.raises(DeviceError, match=r"engine\.prepare"):
            engine(wide)
        with pytest.raises(DeviceError, match="on the host"):
            engine(x, out=toy.batch())
        y = engine(x)
    assert_replays(library, graph, x, y)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["tg.compile", "torch.compile"])
def test_a_compiled_module_is_captured_between_pytorchs_own_kernels(route):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layers = [torch.nn.Conv2d(16, 16, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(16, 16, 1)]
    model = torch.nn.Sequential(*layers, torch.nn.ReLU()).eval().cuda()
    x = torch.randn(2, 16, 8, 8, device="cuda")
    with torch.no_grad():
        fast = (
            tg.compile(model, x)
            if route == "tg.compile"
            else torch.compile(model, backend=tg.pytorch.backend)
        )
        fast(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = fast(x + 1) * 2
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert torch.equal(y, fast(x + 1) * 2)
            torch.testing.assert_close(y, model(x + 1) * 2, atol=0.02, rtol=0.01)
