import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.profile import KernelTime, Profile
from tensorgraft.runtime.engine import archive
from tensorgraft.runtime.engine.profiling import against_floor
from tensorgraft.runtime.peaks import Peaks
from tensorgraft.runtime.plan import Launch, Work, resolve
from tests import models, networks
from tests.backends.cpu.running import needs_kernels

H100 = Peaks("sm_90", cycles_a_microsecond=132 * 1830, bytes_a_microsecond=3.35e6)


@pytest.mark.parametrize("name", ["host", 'a "quoted\\" é\n name'])
def test_the_cpu_times_each_node_that_runs(name):
    model = networks.segmented()
    model.graph.node[4].name = name
    profile = tg.compile(model, device="cpu").profile(networks.data(model), seconds=0)
    assert [kernel.name[-3:] for kernel in profile.kernels if kernel.work == "Trilu"] == [name[-3:]]
    assert sum("Conv" in kernel.work for kernel in profile.kernels) == 4
    assert profile.shapes == {"x": (64, 4, 6, 6)}
    assert profile.time > 0 and not any(kernel.floor for kernel in profile.kernels if kernel.work == "Trilu")


@needs_kernels
@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_a_cpu_profile_has_each_kernels_floor_and_leaves_the_engine_right(precision):
    model = networks.chain(depth=3)
    x = networks.data(model)
    engine = tg.compile(model, calibration=x, precision=precision, device="cpu")
    profile = engine.profile(x[:8], seconds=0)
    assert sum(kernel.macs for kernel in profile.kernels) == 8 * sum(x.macs for x in engine.summary().layers)
    assert all(kernel.floor > 0 for kernel in profile.kernels)
    assert networks.error(engine, model, x) < 0.05


def test_an_empty_batch_and_the_interpreter_are_refused():
    model = networks.chain(depth=2)
    with pytest.raises(tg.InputError, match="empty"):
        tg.compile(model, device="cpu").profile(networks.data(model)[:0])
    with pytest.raises(tg.DeviceError, match="interpreter"):
        tg.compile(model, device="interpreter", shapes=(1, 16, 6, 6)).profile(networks.data(model, 1))


def test_a_saved_plan_knows_each_launchs_bytes_and_products(tmp_path):
    b = models.Builder()
    model = b.model(b.op("MatMul", b.input("x", ("batch", 64)), b.weight(64, 128), outputs=["y"]))
    tg.compile(model, device="interpreter", shapes=(1, 64)).save(tmp_path / "model.tge")
    (plan,) = archive.read(tmp_path / "model.tge").built[0].variant.steps
    (work,) = (launch.work for launch in plan.schedules[0].launches)
    macs, traffic = (resolve(size, plan.sizes((1,))) for size in (work.macs, work.traffic))
    assert (macs, traffic, work.factors) == (64 * 128, 4 * (64 + 128), "float32")
    assert work.weight_bytes == pytest.approx(4 * 64 * 128, rel=0.1)


@pytest.mark.parametrize(
    ("work", "floor", "bound"),
    [
        (Work(traffic=2_000_000, weight_bytes=1_350_000, macs=1, factors="int8"), 1, "memory"),
        # The data sheet gives 1,979, 989 and 495 trillion operations a second. A product counts as two.
        (Work(macs=2 * 10**9, factors="int8"), 4e9 / 1979e6, "products"),
        (Work(macs=2 * 10**9, factors="float16"), 4e9 / 989e6, "products"),
        (Work(macs=2 * 10**9, factors="tf32"), 4e9 / 495e6, "products"),
    ],
)
def test_the_floor_is_the_slower_of_memory_and_products(work, floor, bound):
    found = against_floor(Launch("conv", "", (), 1, work=work), 10.0, H100)
    assert (found.floor, found.bound) == (pytest.approx(floor, rel=0.01), bound)


def test_gaps_add_up_over_kernels_that_do_the_same_work():
    kernels = [("a", "small", 5, 1), ("b", "large", 20, 14), ("c\x1b", "small", 5, 1)]
    profile = Profile("H100", {"x": (1, 3)}, tuple(KernelTime(*row, "memory") for row in kernels), 30)
    listed, gaps, _ = str(profile).split("\n\n")
    assert "c\\x1b" in listed
    assert gaps.splitlines()[2].split() == ["10.0", "2.0", "8.0", "memory", "#" * 20, "2", "small"]


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 12])
def test_the_cost_of_timing_cancels_out(count):
    profiler = pytest.importorskip("tensorgraft.runtime.cuda.profiler", exc_type=tg.DeviceError)
    true = np.random.default_rng(0).uniform(2, 50, count)

    def run(stretches):
        order = [(first + step) % count for first, length in stretches for step in range(length)]
        assert all(now in (0, before + 1) for before, now in zip([-1, *order], order, strict=False))
        return [7 + true.take(range(first, first + n), mode="wrap").sum() for first, n in stretches]

    each, whole = profiler._marginal_times(count, run, 0)
    np.testing.assert_allclose([*each, whole], [*true, true.sum()])


@pytest.mark.gpu
@pytest.mark.parametrize("model", [models.resnet(width=16), networks.segmented()], ids=["whole", "segmented"])
def test_a_gpu_profile_covers_every_layer_and_leaves_the_engine_right(model):
    x = networks.data(model, 8)
    engine = tg.compile(model, precision="fp16", device="cuda", shapes=x.shape)
    profile = engine.profile(x, seconds=0.1)
    print(profile)
    assert sum(kernel.macs for kernel in profile.kernels) == 8 * sum(x.macs for x in engine.summary().layers)
    assert profile.floor > 0 and profile.time > 0
    assert networks.error(engine, model, x) < 5e-3
