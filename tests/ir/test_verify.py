from dataclasses import replace

import pytest

from tensorgraft.ir.expression import RESULT, Load
from tensorgraft.ir.layer import Copy, Pointwise
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, Tensor
from tensorgraft.ir.verify import InvalidProgram, verified
from tests.sizes import free_batch

BATCH = free_batch()
TENSORS = {
    name: Tensor(shape, FLOAT32, None)
    for name, shape in {"x": (BATCH, 6), "y": (BATCH, 2, 3), "z": (BATCH, 2, 3)}.items()
}
COPY = Copy(nodes=(), input="x", output="y", order=(0, 1))
LAST = Pointwise(nodes=(), output="z", epilogue=Load("y"))
PROGRAM = Program(TENSORS, (COPY, LAST), ("x",), ("z",))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"layers": (LAST, COPY)}, "reads 'y' before it is written"),
        ({"layers": (COPY, COPY, LAST)}, "is not its only writer"),
        ({"layers": (COPY,)}, "no layer writes the output 'z'"),
        ({"layers": (COPY, replace(LAST, epilogue=Load("x")))}, "does not broadcast"),
        ({"layers": (COPY, replace(LAST, epilogue=RESULT))}, "uses a result that it does not have"),
        ({"tensors": TENSORS | {"x": Tensor((BATCH + 1, 6), FLOAT32, None)}}, "cannot give shape"),
    ],
)
def test_a_broken_program_names_the_pass_and_the_problem(change, problem):
    assert verified(PROGRAM, "lowering") is PROGRAM
    with pytest.raises(InvalidProgram, match=f"After fusion: .*{problem}"):
        verified(replace(PROGRAM, **change), "fusion")
