"""Every kernel against the layer reference."""

import pytest

from tensorgraft.ir import reference
from tensorgraft.runtime.cpu import isa
from tests.backends.cpu.running import answers, needs_kernels
from tests.backends.cuda import programs

pytestmark = needs_kernels
BATCH = 3


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16", "float32"])
@pytest.mark.parametrize("case", programs.CASES)
def test_kernel_matches_the_reference(case, dtype):
    program = programs.make(case, dtype)
    inputs = programs.inputs(program, BATCH)
    programs.assert_matches(
        program, answers(program, isa.supported()[0], inputs, threads=2), reference.run(program, inputs)
    )
