"""What is built and launched."""

import numpy as np
import pytest

from tensorgraft.backends.cuda.build import build
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.jobs.tma_gemm import PersistentGemm
from tensorgraft.errors import InputError
from tensorgraft.ops import fused_conv2d_bias_activation as fused
from tensorgraft.ops import plans
from tensorgraft.runtime.device import resolve as resolve_device
from tensorgraft.runtime.plan import resolve
from tensorgraft.transfer import DeviceArray, TransferManager
from tests.ops import cases

in_kernels = pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def built(monkeypatch):
    """The plans that are built during the test."""
    found = []

    def recording(*arguments, **options):
        found.extend(made := build(*arguments, **options))
        return made

    plans._pipeline.cache_clear()
    monkeypatch.setattr(plans, "build", recording)
    return found


@in_kernels
def test_weights_scales_and_batch_change_without_a_new_plan(built, device):
    for seed, (batch, scale) in enumerate([(4, 1.0), (3, 0.001), (4, -0.002)]):
        arguments = cases.call("int8", batch, seed=seed, conv_input_scale=scale, side_input_scale=scale * 99)
        cases.assert_right(fused(**arguments, device=device), arguments)
    assert len(built) == 1


@pytest.mark.parametrize(
    ("data_format", "filter_format", "launches"),
    [("NHWC", "OHWI", 1), ("NHWC", "HWIO", 2), ("NCHW", "OIHW", 5)],
)
def test_only_other_layouts_cost_further_launches(built, data_format, filter_format, launches):
    fused(**cases.formatted(cases.call("float16"), data_format, filter_format), device="interpreter")
    assert sum(len(plan.schedules[0].launches) for plan in built) == launches


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int8", "float16"])
def test_tma_descriptors_follow_the_arrays_and_the_batch(built, dtype, monkeypatch):
    if resolve_device("cuda").target != "sm_90":
        pytest.skip("needs Hopper")

    def only_tma(storage, target):
        return [
            [job for job in jobs if isinstance(job, PersistentGemm)][:1] for jobs in options(storage, target)
        ]

    monkeypatch.setattr("tensorgraft.backends.cuda.build.options", only_tma)
    transfers, held = TransferManager("cuda"), []
    for seed, batch in enumerate([4, 4, 3]):
        arguments = cases.call(dtype, batch, seed=seed, channels=128, outputs=80, side_input_scale=0.5)
        held.append(transfers.to_device({k: v for k, v in arguments.items() if isinstance(v, np.ndarray)}))
        cases.assert_right(transfers.from_device(fused(**arguments | held[-1])), arguments)
    assert len(built) == 1


def test_a_batch_in_slices_shares_its_filter_and_bias(built, monkeypatch):
    for module in ("backends.cuda.assembly", "runtime.executor"):
        monkeypatch.setattr(f"tensorgraft.{module}.MOST_ELEMENTS", 200)
    arguments = cases.call("int8", batch=7, size=(2, 2))
    cases.assert_right(fused(**arguments, device="interpreter"), arguments)
    assert 200 // resolve(built[0].largest, built[0].sizes((1,))) == 3
    with pytest.raises(InputError, match="32-bit"):
        fused(**cases.call("int8", size=(4, 4)), device="interpreter")


@in_kernels
@pytest.mark.parametrize("geometry", [{"outputs": 19}, {"groups": 16}], ids=str)
def test_device_arrays_give_a_device_array(geometry, device):
    arguments, transfers = cases.call("float16", **geometry), TransferManager(device)
    arguments["bias"] = arguments["bias"].astype(np.float16)
    arguments["conv_input_scale"] = np.array(0.5, np.float32)
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    result = fused(**arguments | transfers.to_device(arrays), device=device)
    assert isinstance(result, DeviceArray)
    cases.assert_right(transfers.from_device(result), arguments)
