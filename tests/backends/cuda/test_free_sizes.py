"""The fused and Gluon kernels with a free height and width, against the reference at each size."""

from dataclasses import replace

import pytest

from tensorgraft.backends.cuda import targets
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.ir import reference
from tensorgraft.ir.expression import Load
from tensorgraft.ir.layer import Pointwise
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, Tensor
from tensorgraft.runtime.device import resolve
from tensorgraft.shapes.dim import BATCH, Scope
from tests.backends.cuda import blocks, programs
from tests.backends.cuda.programs import RELU, window
from tests.backends.cuda.running import answer

HOPPER = targets.find("sm_90")


def stem_with_a_pool(b, height, width):
    x = b.conv(blocks.image(b, height, width), 32, window(7, stride=2, before=3), epilogue=RELU)
    return blocks.stored_like(b, b.pool(x, "max", window(3, stride=2, before=1)), x)


def expansion(b, height, width):
    x = b.conv(b.input(height, width, 16), 32, epilogue=RELU)
    return b.conv(x, 32, window(3, stride=2, before=1), groups=32)


def squeeze_and_excitation(b, height, width):
    return blocks.excited(b, 40, (height, width))


def bottleneck_before_a_strided_reader(b, height, width):
    side, x = b.input(height, width, 128), b.input(height, width, 32)
    wide = b.conv(b.conv(x, 32, window(3, before=1), epilogue=RELU), 128, epilogue=blocks.plus(side))
    return [b.conv(wide, 64, epilogue=RELU), b.conv(wide, 16, window(1, 2))]


def bottleneck_with_a_strided_shortcut(b, height, width):
    x = b.input(height, width, 64)
    shortcut = b.conv(x, 128, window(1, 2))
    hidden = b.conv(x, 64, window(3, stride=2, before=1), epilogue=RELU)
    return b.conv(hidden, 128, epilogue=blocks.plus(shortcut))


def strided_convolution(b, height, width):
    return b.conv(b.input(height, width, 48), 80, window(3, stride=2, before=1), epilogue=RELU)


# Each program, with the kernels that must be offered for it.
PORTABLE = {
    stem_with_a_pool: {"conv_max_pool"},
    expansion: {"conv_depthwise"},
    squeeze_and_excitation: {"gated", "sum_pixels"},
}
GLUON = bottleneck_before_a_strided_reader, bottleneck_with_a_strided_shortcut, strided_convolution


def made(case, batch, height, width):
    b = programs.Builder("int8")
    results = case(b, height, width)
    outputs = [
        b.add(Pointwise, b.tensors[name].shape, FLOAT32, epilogue=Load(name))
        for name in (results if isinstance(results, list) else [results])
    ]
    tensors = {n: Tensor((batch, *t.shape[1:]), t.dtype, t.origin, t.encoding) for n, t in b.tensors.items()}
    return Program(tensors, tuple(b.layers), tuple(b.inputs), tuple(outputs))


def free_options(case, target):
    scope = Scope()
    sizes = scope.symbol(BATCH, 1, 999), scope.symbol("h", 3, 99, 16), scope.symbol("w", 1, 99, 16)
    return options(Storage(made(case, *sizes)), target)


def longest_route(case, target):
    """The jobs of a build for all sizes: the last of those that cover the most layers."""
    starts, route = free_options(case, target), []
    while (position := sum(len(job.layers) for job in route)) < len(starts):
        route.append(max(reversed(starts[position]), key=lambda job: len(job.layers)))
    return route


def assert_right_at_each_size(case, route, device, sizes):
    for size in sizes:
        fixed = made(case, *size)
        inputs = programs.inputs(fixed, size[0])
        programs.assert_matches(fixed, answer(route, inputs, device), reference.run(fixed, inputs))


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", PORTABLE)
def test_a_fused_kernel_is_right_below_and_above_the_size_of_its_tile(case, device):
    target = targets.find(resolve(device).target)
    jobs = longest_route(case, target)
    assert PORTABLE[case] <= {job.kernel.split(".")[1] for job in jobs}
    sizes = [(2, 3, 1), (2, 37, 6)] + [(5, 64, 64), (3, 99, 31)] * (device == "cuda")
    assert_right_at_each_size(case, [(job, job.tactics(target)[0]) for job in jobs], device, sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("case", GLUON)
def test_the_warp_specialised_convolution_is_right_at_any_size(case):
    if resolve("cuda").target != HOPPER.name:
        pytest.skip("needs Hopper")
    jobs = longest_route(case, HOPPER)
    for end in 0, -1:  # the fewest warpgroups, and the most
        route = [(job, job.tactics(HOPPER)[end if job.optional else 0]) for job in jobs]
        assert_right_at_each_size(case, route, "cuda", [(2, 3, 1), (3, 17, 30), (24, 56, 56)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [window(3, stride=2, before=1), replace(window(4, before=2), spread=(2, 2))], ids=["down", "up"]
)
def test_the_tma_convolution_is_right_at_any_size(shape):
    if resolve("cuda").target != HOPPER.name:
        pytest.skip("needs Hopper")

    def case(b, height, width):
        return b.conv(b.input(height, width, 128, zero_points=not shape.transposed), 80, shape)

    route = [(jobs[:2][-1], jobs[:2][-1].tactics(HOPPER)[0]) for jobs in free_options(case, HOPPER)]
    assert route[1][0].kernel == "tma_gemm.tma_gemm"
    assert_right_at_each_size(case, route, "cuda", [(2, 3, 1), (3, 17, 30), (5, 41, 56)])


def test_a_fixed_axis_has_a_reciprocal_that_divides_rightly_too():
    """Compiled kernels may use it where the interpreter does not."""
    storage = Storage(programs.make(programs.transposed_convolution_of_whole_cells, "int8"))
    arguments = options(storage, HOPPER)[1][0].arguments
    for axis in *arguments.cells, arguments.x.down, arguments.x.across:
        for number in 0, axis.steps, 1000, 2**31 - 1:
            assert number // axis.steps - (number * axis.reciprocal >> 32) in (0, 1)


def test_the_warp_specialised_convolution_compiles_for_free_sizes():
    jobs = [job for case in GLUON[:2] for job in longest_route(case, HOPPER) if job.optional]
    texts = [job.description(job.tactics(HOPPER)[-1]) for job in jobs if len(job.layers) == 3]
    assert len(compile_all(texts, HOPPER)) == 2
