import pytest

from tensorgraft.backends.cuda import targets
from tensorgraft.backends.cuda.build import build
from tensorgraft.backends.cuda.split_k import with_split_k
from tensorgraft.ir import reference
from tensorgraft.ir.expression import RESULT, Load, apply
from tensorgraft.ir.layer import Conv
from tensorgraft.runtime.device import resolve
from tests.backends.cuda import programs
from tests.backends.cuda.running import run
from tests.backends.cuda.whole_models import DEVICES

HOPPER = targets.find("sm_90")


def deep_convolution(b):
    residual = apply("Max", apply("Add", RESULT, Load(b.input(3, 3, 64))), 0)
    return b.conv(b.input(3, 3, 1024), 64, programs.window(3, before=1), epilogue=residual)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_partial_sums_add_up_to_the_whole(dtype, device):
    program = programs.make(deep_convolution, dtype)
    split, inputs = with_split_k(program, [{"batch": 1}], HOPPER), programs.inputs(program, 3)
    assert [layer.groups for layer in split.layers if isinstance(layer, Conv)] == [8]
    [plan] = build([split], target=resolve(device).target, gpu=None)
    assert len(plan.schedules[0].launches) == len(program.layers) + 1
    programs.assert_matches(program, run(plan, inputs, device), reference.run(program, inputs))


@pytest.mark.parametrize(("dtype", "largest"), [("float16", 20000), ("float32", 2)])
def test_what_can_fill_the_gpu_or_is_in_float32_is_not_split(dtype, largest):
    program = programs.make(deep_convolution, dtype)
    assert with_split_k(program, [{"batch": 1}, {"batch": largest}], HOPPER) is program
