"""Every kernel against the layer reference: in the interpreter, and where there is one, on the GPU."""

import numpy as np
import pytest

from tensorgraft.backends.cuda import targets
from tensorgraft.backends.cuda.assembly import assemble, kernel_key
from tensorgraft.backends.cuda.build import build
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.ir import reference
from tensorgraft.ir.expression import Load, apply
from tensorgraft.ir.layer import Pointwise
from tensorgraft.runtime.device import resolve
from tests.backends.cuda import programs
from tests.backends.cuda.running import run

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
BATCH = 3  # so that no row count is a multiple of a tile


def plans_for(device, all_programs):
    return build(all_programs, target=resolve(device).target, gpu=None, points=[{"batch": BATCH}])


def assert_runs_right(program, plan, device):
    inputs = programs.inputs(program, BATCH)
    programs.assert_matches(program, run(plan, inputs, device), reference.run(program, inputs))


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


# One process takes all the cases of a type, since the fixture builds them all.
@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=pytest.mark.xdist_group(name))
        for name in ("int8", "float8_e4m3fn", "float16", "bfloat16", "float32", "tf32")
    ],
)
def built(request, device):
    if request.param == "float8_e4m3fn" and not targets.find(resolve(device).target).float8:
        pytest.skip("needs fp8")
    dtype = {"tf32": "float32"}.get(request.param, request.param)
    made = [programs.make(case, dtype, tf32=request.param == "tf32") for case in programs.CASES]
    plans = plans_for(device, made)
    return dict(zip(programs.CASES, zip(made, plans, strict=True), strict=True))


@pytest.mark.parametrize("case", programs.CASES)
def test_kernel_matches_the_reference(case, built, device):
    assert_runs_right(*built[case], device)
    if device == "cuda":  # the interpreter would take too long
        assert_samples_stay_apart(*built[case], device)


def assert_samples_stay_apart(program, plan, device):
    """NaN in the middle sample changes neither of the others."""
    inputs = programs.inputs(program, BATCH)
    clean = run(plan, inputs, device)
    for array in (array for array in inputs if array.dtype.kind == "f"):
        array.reshape(BATCH, -1)[1] = np.nan
    for before, after in zip(clean, run(plan, inputs, device), strict=True):
        np.testing.assert_equal(after.reshape(BATCH, -1)[::2], before.reshape(BATCH, -1)[::2])


def each_way(program, device, limit):
    """Plans that between them use each job of the program, with up to `limit` of its tactics."""
    storage, target = Storage(program), targets.find(resolve(device).target)
    starts, random, routes = options(storage, target), np.random.default_rng(0), []
    plain = [(jobs[0], jobs[0].tactics(target)[0]) for jobs in starts]
    for position, jobs in enumerate(starts):
        for job in (job for job in jobs if not isinstance(job.layers[0], Pointwise)):
            tactics = job.tactics(target)
            for index in random.permutation(len(tactics))[:limit]:
                routes.append(
                    [*plain[:position], (job, tactics[index]), *plain[position + len(job.layers) :]]
                )
    compiled = compile_all((job.description(tactic) for route in routes for job, tactic in route), target)
    kernels = {kernel_key(text): kernel for text, kernel in compiled.items()}
    fitting = [r for r in routes if all(job.description(tactic) in compiled for job, tactic in r)]
    return [assemble(storage, [({"batch": BATCH}, route)], kernels, target.name) for route in fitting]


@pytest.mark.parametrize("dtype", ["int8", "float16"])
@pytest.mark.parametrize("case", [programs.bottleneck, programs.residual_with_ragged_channels, programs.stem])
def test_every_tactic_and_fusion_gives_the_same_answer(case, dtype, device):
    program = programs.make(case, dtype)
    plans = each_way(program, device, limit=2 if device == "interpreter" else 12)
    assert_runs_right(program, plans[0], device)
    first, *others = (run(plan, programs.inputs(program, BATCH), device) for plan in plans)
    for other in others:
        if dtype == "float16" and device == "interpreter":  # its sums are ordered by the tile
            programs.assert_matches(program, other, first)
        else:
            np.testing.assert_equal(other, first)


@pytest.mark.parametrize(("width", "following"), [(32, 128), (128, 256)])
def test_chains_of_other_widths_match_the_reference(width, following, device):
    program = programs.make(lambda b: programs.bottleneck(b, width, following), "int8")
    shortest = min(each_way(program, device, limit=1), key=lambda plan: len(plan.schedules[0].launches))
    assert any(launch.label.count("+") == 2 for launch in shortest.schedules[0].launches)
    assert_runs_right(program, shortest, device)


def test_int8_rounds_half_to_even_and_saturates(device):
    b = programs.Builder("int8")
    stored = b.input(8, zero_points=False)
    b.tensors[stored].encoding.scale[:] = 1
    [plan] = plans_for(device, [b.program(stored)])
    [result] = run(plan, [np.array([[0.5, 1.5, 2.5, -0.5, -1.5, 127.5, 1e9, -1e9]], np.float32)], device)
    assert result.tolist() == [[0, 2, 2, 0, -2, 127, 127, -128]]


def test_relu_does_not_hide_nan(device):
    b = programs.Builder("float16")
    [plan] = plans_for(
        device, [b.program(b.add(Pointwise, (1, 3), epilogue=apply("Max", Load(b.port(3)), 0)))]
    )
    [result] = run(plan, [np.array([[np.nan, -1, 1e6]], np.float32)], device)
    np.testing.assert_equal(result, [[np.nan, 0, np.inf]])
