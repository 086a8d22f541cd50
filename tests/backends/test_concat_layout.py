import numpy as np
import pytest

from tensorgraft.backends.concat_layout import with_concats_in_place
from tensorgraft.backends.cuda.build import build
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.ir import reference
from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import RESULT, Load, apply, constant
from tensorgraft.ir.layer import Concat, Pointwise, Resample
from tests.backends.cuda import programs
from tests.backends.cuda.programs import RELU, window
from tests.backends.cuda.running import run


def joined(b, *parts):
    channels = sum(b.tensors[name].channels for name in parts)
    return b.add(Concat, (*b.tensors[parts[0]].shape[:-1], channels), inputs=parts, axis=3)


def sliced(b, x, start, stop):
    taps = Taps(np.arange(start, stop, dtype=np.int32)[:, None])
    return b.add(Resample, (*b.tensors[x].shape[:-1], stop - start), input=x, axes=(None, None, None, taps))


def added(b, x, y):
    return b.add(Pointwise, b.tensors[x].shape, epilogue=apply("Add", Load(x), Load(y)))


def doubled(b, x, channels=28):
    first = b.conv(x, channels, epilogue=RELU)
    return joined(b, first, b.conv(first, channels, window(3, before=1), groups=channels))


def unaligned_parts(b):
    x = b.conv(doubled(b, b.input(3, 5, 16)), 56, window(3, before=1), groups=56)
    gate = b.conv(b.pool(x, "average", window((3, 5))), 56)
    shifted = apply("Add", apply("Mul", Load(x), Load(gate)), constant(np.linspace(-1, 1, 56)))
    x = b.add(Pointwise, (1, 3, 5, 56), epilogue=shifted)
    return b.conv(b.conv(x, 56, epilogue=apply("Add", RESULT, Load(doubled(b, x)))), 8)


def half_that_goes_round(b, first=True):
    x = b.conv(b.input(3, 5, 16), 32)
    head, tail = sliced(b, x, 0, 16), sliced(b, x, 16, 32)
    return b.conv(joined(b, head, b.conv(tail, 16)) if first else joined(b, b.conv(head, 16), tail), 8)


def other_half_that_goes_round(b):
    return half_that_goes_round(b, first=False)


def made(case, dtype):
    def alike(b):
        b.uniform = True
        return case(b)

    return programs.make(alike, dtype)


def joining(program):
    free = Storage(program).aliases.free
    return [layer for layer in program.layers if isinstance(layer, Concat) and layer.output not in free]


@pytest.mark.parametrize("dtype", ["int8", "float16"])
@pytest.mark.parametrize("case", [unaligned_parts, half_that_goes_round, other_half_that_goes_round])
def test_arranged_channels_need_no_kernel_to_join_them(case, dtype):
    program = made(case, dtype)
    assert joining(program)
    assert not joining(with_concats_in_place(program))
    inputs = programs.inputs(program, 2)
    (plan,) = build([program], target="interpreter", gpu=None, points=[{"batch": 2}])
    programs.assert_matches(program, run(plan, inputs, "interpreter"), reference.run(program, inputs))


@pytest.mark.parametrize(
    "after",
    [
        lambda b, x: x,
        lambda b, x: b.conv(x, 8, groups=2),
        lambda b, x: b.conv(sliced(b, x, 20, 40), 8),
        lambda b, x: b.conv(
            b.add(Pointwise, (1, 3, 5, 56), epilogue=apply("Add", Load(x), Load(b.input(3, 5, 56)))), 8
        ),
        lambda b, x: b.conv(
            b.add(
                Pointwise,
                (1, 3, 5, 56),
                epilogue=apply("Add", Load(x), Load(joined(b, b.conv(x, 20), b.conv(x, 36)))),
            ),
            8,
        ),
    ],
)
def test_channels_stay_where_their_order_matters(after):
    program = made(lambda b: after(b, doubled(b, b.input(3, 5, 16))), "int8")
    assert with_concats_in_place(program) is program
