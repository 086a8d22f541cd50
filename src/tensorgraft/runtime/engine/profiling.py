"""Running a call step by step, and timing the kernels of each."""

from collections.abc import Mapping

import numpy as np

from tensorgraft.errors import DeviceError, InputError
from tensorgraft.profile import KernelTime, Profile
from tensorgraft.runtime.engine.call import Call
from tensorgraft.runtime.engine.resources import Resources
from tensorgraft.runtime.engine.runner import Runner
from tensorgraft.runtime.executor import Executor
from tensorgraft.runtime.inputs import Shape
from tensorgraft.runtime.peaks import Rates
from tensorgraft.runtime.plan import Launch, Sizes, resolve
from tensorgraft.runtime.variant import HostModel
from tensorgraft.shapes.dim import Values

Timed = tuple[list[KernelTime], float]  # a step's kernels, and its microseconds as a whole


def profile(
    runner: Runner, call: Call, shapes: Mapping[str, Shape], resources: Resources, seconds: float
) -> Profile:
    device = resources.device
    if device.kind == "interpreter":
        raise DeviceError("The interpreter's times say nothing about a GPU's. Profile on 'cuda' or 'cpu'.")
    if any(shape[:1] == (0,) for shape in shapes.values()):
        raise InputError("The batch is empty, so there is nothing to time.")
    kernels, total = [], 0.0
    share = seconds / max(len(runner.steps), 1)
    symbols = runner.variant.symbols(shapes)
    for step, loaded in zip(runner.variant.steps, runner.steps, strict=True):
        if isinstance(loaded, Executor):
            found, whole = (_on_gpu if device.gpu else _on_cpu)(loaded, symbols, call, resources, share)
        else:
            assert isinstance(step, HostModel)
            found, whole = _on_host(step, call, share)
            symbols |= call.read_back(step.sizes)
        kernels += found
        total += whole
    return Profile(device.gpu.name if device.gpu else str(device), dict(shapes), tuple(kernels), total)


def against_floor(launch: Launch, microseconds: float, peaks: Rates, sizes: Sizes = ()) -> KernelTime:
    work = launch.work
    nbytes, macs = resolve(work.traffic, sizes) + work.weight_bytes, resolve(work.macs, sizes)
    moving, multiplying = nbytes / peaks.bytes_a_microsecond, macs / peaks.macs_a_microsecond(work.factors)
    return KernelTime(
        name=launch.label,
        work=work.shape,
        time=microseconds,
        floor=max(moving, multiplying),
        bound="memory" if moving >= multiplying else "products",
        bytes=nbytes,
        macs=macs,
        tactic=work.tactic,
        writes=work.writes,
    )


def _on_gpu(executor: Executor, symbols: Values, call: Call, resources: Resources, seconds: float) -> Timed:
    from tensorgraft.runtime.cuda import profiler
    from tensorgraft.runtime.cuda.executor import GraphExecutor

    gpu, plan, workspace = resources.device.gpu, executor.plan, resources.workspace(call.stream)
    assert gpu and isinstance(executor, GraphExecutor)
    call.launch(executor, symbols)  # which gives its outputs their memory
    arrays = [call.device(port.name) for port in plan.inputs + plan.outputs]
    point = executor.measure(arrays[: len(plan.inputs)], symbols)
    part = executor.slices(point)[0]  # a huge batch runs in several
    sizes, timed_sizes = executor.sizes(point), executor.sizes(part)
    scale = resolve(plan.work, sizes) / resolve(plan.work, timed_sizes)
    with workspace.lock, gpu.current():
        calls = executor.calls([array.address for array in arrays], part, workspace)
        each, whole = profiler.microseconds(gpu, calls, call.stream, seconds)
    peaks, timed = profiler.peaks(gpu), zip(plan.schedule(timed_sizes).launches, each, strict=True)
    kernels = [against_floor(launch, taken * scale, peaks, sizes) for launch, taken in timed]
    return kernels, whole * scale


def _on_cpu(executor: Executor, symbols: Values, call: Call, resources: Resources, seconds: float) -> Timed:
    from tensorgraft.runtime.cpu import profiler
    from tensorgraft.runtime.cpu.executor import CpuExecutor

    assert isinstance(executor, CpuExecutor)
    call.launch(executor, symbols)  # which gives its outputs their memory
    plan = executor.plan
    arrays = [np.asarray(call.host(port.name), order="C") for port in plan.inputs + plan.outputs]
    point, addresses = executor.measure(arrays[: len(plan.inputs)], symbols), [x.ctypes.data for x in arrays]
    each, whole = profiler.microseconds(executor, addresses, point, resources.workspace(call.stream), seconds)
    peaks, timed = (
        profiler.peaks(executor.isa, executor.threads),
        zip(plan.schedules[0].launches, each, strict=True),
    )
    return [against_floor(launch, taken, peaks, executor.sizes(point)) for launch, taken in timed], whole


def _on_host(model: HostModel, call: Call, seconds: float) -> Timed:
    from tensorgraft.runtime import host_profiler

    kernels, whole, results = host_profiler.profile(model, {x: call.host(x) for x in model.inputs}, seconds)
    call.store(zip(model.outputs, results, strict=True))
    return kernels, whole
