"""The warp-specialised convolution. The interpreter cannot run it, so without a GPU it is only compiled."""

import numpy as np
import pytest

from tensorgraft.backends.cuda import targets
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.jobs.warp_specialised import WarpSpecialisedConv
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.ir import reference
from tensorgraft.ir.expression import RESULT, Load, apply, constant
from tensorgraft.ir.layer import Concat, Pointwise
from tensorgraft.ir.tensor import BFLOAT16, FLOAT8, FLOAT16
from tensorgraft.runtime.device import resolve
from tests.backends.cuda import blocks, programs
from tests.backends.cuda.blocks import plus
from tests.backends.cuda.programs import RELU, window
from tests.backends.cuda.running import answer

HOPPER = targets.find("sm_90")


def weights_that_outgrow_the_ring(b):
    return b.conv(b.input(5, 7, 256), 384, window(3, before=1), epilogue=plus(b.input(5, 7, 384)))


def taps_of_a_quarter_fragment(b):
    return b.conv(b.input(6, 7, 3), 21, window(3, before=1), epilogue=RELU)


def taps_that_straddle_fragments(b):
    return b.conv(b.input(6, 9, 96, zero_points=False), 200, window(3, stride=2, before=1))


def gated_product_into_float16(b):
    gated = apply("Add", apply("Mul", RESULT, Load(b.input(1, 1, 80))), Load(b.input(5, 6, 80)))
    return b.conv(b.input(5, 6, 48), 80, epilogue=gated, dtype=FLOAT16)


def float8_side_and_result(b):
    side = b.add(Pointwise, (1, 4, 5, 48), FLOAT8, epilogue=Load(b.port(4, 5, 48)))
    return b.conv(
        b.input(4, 5, 64), 48, epilogue=apply("Gelu", apply("Add", RESULT, Load(side))), dtype=FLOAT8
    )


def constant_for_each_pixel(b):
    shifted = apply("Add", RESULT, constant(b.random.normal(size=(1, 4, 5, 1))))
    return b.conv(b.input(4, 5, 64), 80, epilogue=apply("Tanh", shifted), dtype=BFLOAT16)


def strided_product(b):
    return b.conv(b.input(9, 8, 128), 128, window(1, 2))


def rows_shared_with_another_tensor(b):
    b.uniform = True
    x = b.input(5, 5, 32)
    y = b.conv(x, 48, window(3, before=1), epilogue=RELU)
    return b.add(Concat, (1, 5, 5, 80), inputs=(x, y), axis=3)


def deep_bottleneck(b):
    side, x = b.input(5, 7, 512), b.input(5, 7, 128)
    wide = b.conv(b.conv(x, 128, window(3, before=1), epilogue=RELU), 512, epilogue=plus(side))
    return [b.conv(wide, 128, epilogue=RELU), wide]


def pair_with_no_side_input(b):
    return b.conv(b.conv(b.input(9, 8, 32), 64, window(3, stride=2, before=1), epilogue=RELU), 128)


# Each program, and how many layers its longest job covers.
CASES = {
    programs.padded_convolution: 1,
    programs.convolution_with_nothing_square: 1,
    programs.unpadded_convolution_with_zero_points: 1,
    programs.padding_above_and_below_alone: 1,
    programs.residual_with_ragged_channels: 1,
    weights_that_outgrow_the_ring: 1,
    taps_of_a_quarter_fragment: 1,
    taps_that_straddle_fragments: 1,
    gated_product_into_float16: 1,
    float8_side_and_result: 1,
    constant_for_each_pixel: 1,
    strided_product: 1,
    rows_shared_with_another_tensor: 1,
    pair_with_no_side_input: 2,
    deep_bottleneck: 3,
    blocks.bottleneck_before_a_strided_reader: 3,
    blocks.bottleneck_with_a_strided_shortcut: 4,
}


def longest(case):
    storage = Storage(programs.make(case, "int8"))
    starts = options(storage, HOPPER)
    placed = (
        (position, job)
        for position, jobs in enumerate(starts)
        for job in jobs
        if type(job) is WarpSpecialisedConv
    )
    return starts, *max(placed, key=lambda pair: len(pair[1].layers))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_every_tactic_gives_the_bits_of_the_portable_kernels(case):
    if resolve("cuda").target != HOPPER.name:
        pytest.skip("needs Hopper")
    starts, position, job = longest(case)
    plain, program = [(jobs[0], jobs[0].tactics(HOPPER)[0]) for jobs in starts], job.storage.program
    # At the first, some warpgroups have no rows. At the second, every block has several tiles.
    for batch in 1, 4001:
        inputs = programs.inputs(program, batch)
        expected = answer(plain, inputs, "cuda")
        if batch == 1:
            programs.assert_matches(program, expected, reference.run(program, inputs))
        for tactic in job.tactics(HOPPER):
            route = [*plain[:position], (job, tactic), *plain[position + len(job.layers) :]]
            np.testing.assert_equal(answer(route, inputs, "cuda"), expected)


@pytest.mark.parametrize("case", CASES)
def test_it_is_offered_for_these_layers(case):
    _, _, job = longest(case)
    assert (len(job.layers), bool(job.tactics(HOPPER))) == (CASES[case], True)


def test_it_compiles_and_fits_hopper():
    cases = weights_that_outgrow_the_ring, deep_bottleneck, blocks.bottleneck_with_a_strided_shortcut
    texts = [job.description(job.tactics(HOPPER)[0]) for _, _, job in map(longest, cases)]
    assert list(compile_all(texts, HOPPER)) == texts


@pytest.mark.parametrize(("name", "dtype"), [("sm_89", "int8"), ("sm_120", "int8"), ("sm_90", "float16")])
def test_other_gpus_and_types_are_not_offered_it(name, dtype):
    starts = options(Storage(programs.make(deep_bottleneck, dtype)), targets.find(name))
    assert not any(type(job) is WarpSpecialisedConv for jobs in starts for job in jobs)
