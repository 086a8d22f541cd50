"""Machines that are not the developer's: other GPUs, old drivers and faults, on the stand-in driver."""

import sys
import warnings
from dataclasses import replace

import pytest
from numpy.testing import assert_array_equal

import tensorgraft as tg
from tensorgraft.errors import DeviceError, OutOfMemoryError
from tensorgraft.runtime.device import CPU, resolve
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.transfer import TransferManager
from tests import models
from tests.runtime.engine import toy

pytest.importorskip("cuda.bindings")
from tests.runtime.cuda.standin import Card, Graph

T4 = Card("Tesla T4", (7, 5))
X = toy.batch()


@pytest.fixture
def saved(tmp_path):
    def save(target):
        path = tmp_path / f"{target}.tge"
        Engine(toy.Recipe(), CPU, toy.INPUTS, toy.OUTPUTS, [toy.built(target, 5)]).save(path)
        return path

    return save


@pytest.fixture(params=["no driver", "no GPU", "stub library", "old GPU", "no Triton"])
def unusable(request, standin, saved, monkeypatch):
    """A machine that we cannot build for, and the words that say why."""
    saved("sm_80")  # its cubin, while Triton's assembler can be found
    match request.param:
        case "no driver":
            standin.version = None
            return "No NVIDIA driver"
        case "no GPU":
            standin.cards = []
            return "NO_DEVICE"
        case "stub library":
            standin.init_error = "STUB_LIBRARY"
            return "STUB_LIBRARY"
        case "old GPU":
            standin.cards = [T4]
            return "sm_75"
    monkeypatch.setitem(sys.modules, "triton", None)
    return "'cuda' extra"


def test_auto_is_the_cpu_where_kernels_cannot_be_built(unusable, standin, saved):
    b = models.Builder()
    compiled = tg.compile(b.model(b.op("Mul", b.input("x", ("n", 5)), 6.0)))
    with warnings.catch_warnings(action="error"):
        loaded = tg.load(saved("cpu"))
    for engine in (compiled, loaded):
        assert engine.device is CPU
        assert_array_equal(engine(X), 6 * X)
    assert not standin.contexts


def test_a_gpu_engine_says_why_it_runs_on_the_cpu(unusable, saved):
    with pytest.warns(UserWarning, match=f"built for sm_80, but will run on the CPU.*{unusable}"):
        tg.load(saved("sm_80"))
    with pytest.raises(DeviceError, match=unusable):
        tg.load(saved("sm_80"), "cuda")


def test_an_engine_for_this_gpu_runs_on_it_without_triton(standin, saved, monkeypatch):
    path = saved("sm_90")
    monkeypatch.setitem(sys.modules, "triton", None)
    engine = tg.load(path)
    assert str(engine.device) == "cuda:0"
    assert_array_equal(engine(X), 6 * X)


def test_an_engine_for_another_gpu_that_may_not_build_says_that_the_cpu_answers(standin, saved):
    with pytest.warns(UserWarning, match="not sm_90.*answer on the CPU"):
        tg.load(saved("sm_80"), build_at_runtime=False)


def test_auto_passes_over_an_old_gpu_but_copies_can_use_it(standin):
    standin.cards = [T4, Card()]
    assert str(resolve("auto")) == "cuda:1"
    assert str(TransferManager().device) == "cuda:0"


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ({"init_error": "SYSTEM_DRIVER_MISMATCH"}, DeviceError, r"\(803\).*kernel module"),
        ({"init_error": "NOT_INITIALIZED"}, DeviceError, "forked"),
        ({"init_error": "OUT_OF_MEMORY"}, OutOfMemoryError, "CUDA cannot start"),
        ({"cards": [Card(context_error="OUT_OF_MEMORY")]}, OutOfMemoryError, "H100.*out of memory"),
        ({"cards": [Card(context_error="DEVICE_UNAVAILABLE")]}, DeviceError, "exclusive"),
        ({"version": 12000}, DeviceError, r"only CUDA 12\.0.*driver 535"),
        ({"version": 11040}, DeviceError, r"only CUDA 11\.4.*driver 535"),
    ],
)
def test_a_broken_gpu_is_an_error_that_names_the_cause(standin, saved, device, fault, error, words):
    vars(standin).update(fault)
    with pytest.raises(error, match=words):
        tg.load(saved("sm_90"), device)
    assert_array_equal(tg.load(saved("cpu"), "cpu")(X), 6 * X)


def test_a_gpu_that_was_full_works_once_it_has_room(standin, saved):
    standin.cards[0].context_error = "OUT_OF_MEMORY"
    with pytest.raises(OutOfMemoryError):
        tg.load(saved("sm_90"))
    standin.cards[0].context_error = None
    assert_array_equal(tg.load(saved("sm_90"))(X), 6 * X)


@pytest.mark.parametrize(
    ("version", "capability", "programmatic"),
    [(12020, (9, 0), False), (12040, (9, 0), True), (12020, (8, 6), False), (13000, (8, 9), False)],
)
def test_engines_run_and_profile_from_driver_535(standin, version, capability, programmatic):
    standin.version, standin.cards = version, [Card(capability=capability)]
    engine = toy.engine(resolve("auto"))
    assert_array_equal(engine(X), 6 * X)
    graphs = [each for each in standin.objects.values() if isinstance(each, Graph)]
    assert {edge[2] for graph in graphs for edge in graph.edges} == {programmatic}
    assert len(engine.profile(X, seconds=0.01).kernels) == 2


def test_a_cubin_of_cuda_13_asks_for_driver_580(standin):
    plan = toy.plan("sm_90", 5)
    kernel = replace(plan.kernels["scale"], code=b"\x7fELF..Cuda compilation tools, release 13.4, V13.4.59")
    standin.version = 12080
    with pytest.raises(DeviceError, match=r"assembled with CUDA 13.*only CUDA 12\.8.*580"):
        toy.engine(resolve("cuda"), replace(plan, kernels={"scale": kernel}))(X)


def test_only_the_gpu_that_is_used_gets_a_context(standin, saved):
    from tensorgraft.compiler.build import Placement

    standin.cards = [Card(context_error="OUT_OF_MEMORY"), Card(), Card(), Card()]
    # As for a PyTorch module, whose own device takes the place of "auto".
    engine = toy.engine(replace(Placement(), device="cuda:3").place)
    assert_array_equal(engine(X), 6 * X)
    assert_array_equal(tg.load(saved("sm_90"), "cuda:3")(X), 6 * X)
    assert standin.contexts == {3}
