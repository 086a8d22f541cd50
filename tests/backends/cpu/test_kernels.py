"""Kernels that compute in float, against the layer reference."""

import numpy as np
import pytest

from tensorgraft.backends.cpu.jobs import choice
from tensorgraft.ir import reference
from tensorgraft.ir.expression import Load, apply
from tensorgraft.runtime.cpu import isa
from tests.backends.cpu.running import needs_kernels, plan_for, run, tactics
from tests.backends.cuda import programs

pytestmark = needs_kernels
BATCH = 3
WIDTHS = {each.lanes: each for each in reversed(isa.ALL)}  # in float, sets of one width differ no further
SAMPLE = programs.stem, programs.depthwise_padding_with_zero_points, programs.slices_pads_and_resizes


def check(case, dtype, wanted):
    program = programs.make(case, dtype)
    inputs = programs.inputs(program, BATCH)
    sizes = reference.measured(program, inputs)
    plan, expected = plan_for(program, wanted, sizes), reference.run(program, inputs)
    for threads, at_start in ((1, False), (2, True)):
        programs.assert_matches(
            program, run(plan, inputs, sizes, threads=threads, at_start=at_start), expected
        )
    return plan


@pytest.mark.parametrize("case", programs.CASES)
def test_float32_kernel_matches_the_reference(case):
    check(case, "float32", isa.supported()[0])


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize(
    "case", [*SAMPLE, programs.reductions, programs.products_of_activations, *programs.encoders.CASES[1::4]]
)
def test_float32_kernel_matches_at_each_vector_width(case, lanes):
    check(case, "float32", WIDTHS[lanes])


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("size", [2, 4])
def test_float32_winograd_matches_on_ragged_tiles_and_channels(size, lanes, monkeypatch):
    tactic = f"Winograd F({size}, 3)"
    monkeypatch.setattr(choice, "cycles", lambda job, _: tactic not in job.tactic)

    def case(b):
        return b.conv(
            b.input(7, 10, 35), 70, programs.window(3, before=(1, 0), after=1), epilogue=programs.RELU
        )

    assert tactic in tactics(check(case, "float32", WIDTHS[lanes]))


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_attention_that_skips_padding_matches_and_still_shows_a_nan_there(hidden):
    def case(b):
        mask = apply("Where", apply("Less", Load(b.port(1, 1, 150)), 0.5), hidden, 0)
        return programs.encoders.attend(b, 7, 150, heads=2, depth=20, mask=mask)

    program = programs.make(case, "float32")
    lengths = np.array([0, 1, 64, 65, 150, 9, 9])
    mask, _, key, value = inputs = programs.inputs(program, len(lengths))
    mask[:] = np.arange(150) < lengths[:, None, None, None]
    mask[3, ..., :30] = 0
    key[5, 100, 0], value[6, 149, -1] = np.nan, np.inf
    sizes = reference.measured(program, inputs)
    with np.errstate(invalid="ignore"):
        (expected,) = reference.run(program, inputs)
    assert np.isnan(expected[5:]).any((1, 2)).all()
    (actual,) = run(plan_for(program, isa.supported()[0], sizes), inputs, sizes, threads=2)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16"])
@pytest.mark.parametrize("case", [*SAMPLE, programs.channels_shared_in_place, *programs.encoders.CASES[::4]])
def test_narrow_types_match_the_reference(case, dtype):
    check(case, dtype, isa.supported()[0])
