"""The TMA GEMM and its convolutions. Gluon has no interpreter, so without a GPU they are only compiled."""

from dataclasses import replace

import numpy as np
import pytest

from tensorgraft.backends.cuda import compiler, targets
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.jobs.tma_gemm import PersistentGemm
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.ir import reference
from tensorgraft.ir.expression import RESULT, Load, apply
from tensorgraft.ir.layer import Conv, Window
from tensorgraft.runtime.device import resolve
from tests.backends.cuda import programs
from tests.backends.cuda.encoders import floats
from tests.backends.cuda.programs import window
from tests.backends.cuda.running import answer

HOPPER = targets.find("sm_90")


def ragged_product_with_a_residual_of_another_type(b):
    residual = apply("Add", RESULT, Load(b.input(197, 1, 330)))
    return b.conv(b.input(197, 1, 200), 330, epilogue=residual, dtype=floats(b))


def deep_product_with_a_residual_and_a_gate(b):
    x, residual, gate = b.input(130, 1, 896), b.input(130, 1, 256), b.port(130, 1, 1)
    return b.conv(x, 256, epilogue=apply("Add", apply("Mul", RESULT, Load(gate)), Load(residual)))


def gated_unit_of_ragged_width(b):
    x = b.input(150, 1, 256)
    gate = b.conv(x, 208, epilogue=apply("Mul", RESULT, apply("Sigmoid", RESULT)), dtype=floats(b))
    return b.conv(x, 208, epilogue=apply("Mul", RESULT, Load(gate)))


def product_of_one_step(b):
    return b.conv(b.input(300, 1, 128), 384, epilogue=apply("Max", RESULT, 0))


def convolution_whose_boxes_span_images(b):
    residual = apply("Add", RESULT, Load(b.input(7, 7, 144)))
    return b.conv(b.input(7, 7, 128), 144, window(3, before=1), epilogue=residual)


def convolution_with_nothing_square(b):
    shape = window((2, 3), stride=(1, 2), dilation=(3, 2), before=(2, 0), after=(1, 3))
    gated = apply("Mul", apply("Add", RESULT, Load(b.port(1, 1, 70))), Load(b.port(19, 15, 1)))
    return b.conv(b.input(19, 31, 160), 70, shape, epilogue=gated)


def convolution_with_half_a_step_to_spare(b):
    return b.conv(b.input(12, 13, 192 // b.dtype.itemsize), 128, window(3, before=1))


def unpadded_convolution(b):
    return b.conv(b.input(21, 18, 192), 64, window(3, stride=2))


def upsampling_convolution(b):
    residual = apply("Add", apply("Mul", RESULT, Load(b.port(18, 21, 1))), Load(b.input(18, 21, 80)))
    shape = replace(window(4, before=2, after=(2, 1)), spread=(2, 2))
    return b.conv(b.input(9, 11, 64, zero_points=False), 80, shape, epilogue=residual)


def groups_into_float32(b):
    return b.conv(b.input(8, 8, 384), 384, window(3, before=1), groups=3, dtype=np.dtype(np.float32))


def convolution_of_a_volume(b):
    flat = b.conv(b.input(5, 5, 64), 128, window((6, 3), before=(1, 0)))  # for its weights
    layer, _ = b.layers.pop(), b.tensors.pop(flat)
    shape = Window.of((2, 3, 3), stride=(2, 1, 1), before=(1, 1, 1), after=(0, 1, 1))
    fields = {"weight": layer.weight, "bias": layer.bias, "scale": layer.scale, "window": shape}
    return b.add(Conv, (1, 3, 6, 9, 128), input=b.input(5, 6, 9, 64), **fields)


CASES = [
    ragged_product_with_a_residual_of_another_type, deep_product_with_a_residual_and_a_gate,
    product_of_one_step, convolution_whose_boxes_span_images, convolution_with_nothing_square,
    unpadded_convolution, upsampling_convolution, groups_into_float32, convolution_of_a_volume,
    convolution_with_half_a_step_to_spare, gated_unit_of_ragged_width,
]  # fmt: skip


def routes(program):
    """The route of portable kernels, and then one for each TMA job."""
    starts = options(Storage(program), HOPPER)
    plain = [(jobs[0], jobs[0].tactics(HOPPER)[0]) for jobs in starts]
    return plain, [
        [*plain[:position], (job, job.tactic), *plain[position + len(job.layers) :]]
        for position, jobs in enumerate(starts)
        for job in jobs
        if isinstance(job, PersistentGemm)
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float16", "bfloat16"])
@pytest.mark.parametrize("case", CASES)
def test_it_gives_the_bits_of_the_portable_kernel(case, dtype):
    if resolve("cuda").target != "sm_90":
        pytest.skip("needs Hopper")
    program = programs.make(case, dtype)
    portable, others = routes(program)
    few, many = programs.inputs(program, 3), programs.inputs(program, 151)  # several tiles for each SM
    expected, bits = reference.run(program, few), answer(portable, many, "cuda")
    assert others
    for route in (
        others
        if dtype == "float16" or (dtype == "int8" and case in CASES[-2:])
        else [others[CASES.index(case) % len(others)]]
    ):
        programs.assert_matches(program, answer(route, few, "cuda"), expected)
        np.testing.assert_equal(answer(route, many, "cuda"), bits)


@pytest.mark.parametrize(
    ("case", "dtype", "which"),
    [(ragged_product_with_a_residual_of_another_type, "int8", 0), (convolution_of_a_volume, "int8", 1)],
)
def test_it_compiles_and_fits_hopper(case, dtype, which):
    route = routes(programs.make(case, dtype))[1][which]
    texts = [job.description(tactic) for job, tactic in route if job.optional]
    [kernel] = compiler.compile_all(texts, HOPPER).values()
    assert kernel.threads == 384


@pytest.mark.parametrize("case", [*CASES[3:5], *CASES[7:9]])
def test_padding_is_corrected_to_the_zero_point(case):
    """The table's row for one tap outside along the last axis, against the weights under that tap."""
    [job] = [job for job, _ in routes(programs.make(case, "int8"))[1][0] if job.optional]
    [conv], operands = job.layers, job.arguments.operands
    zero = job.storage.program.tensors[conv.input].encoding.zero.reshape(conv.groups, -1)
    last = conv.weight[..., -1, :].astype(int).sum(-2)
    expected = (last * zero.repeat(len(conv.weight) // conv.groups, 0)).sum(-1).ravel()
    assert not operands.border.array[0].any()
    np.testing.assert_equal(operands.border.array[1, : len(expected)], expected)
