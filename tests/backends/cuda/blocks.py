"""Small programs whose neighbouring layers can share a kernel, and some that only look as if they could."""

from dataclasses import replace

import numpy as np

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import RESULT, Load, apply, constant
from tensorgraft.ir.layer import Copy, Pointwise, Resample
from tensorgraft.ir.tensor import FLOAT16, FLOAT32
from tests.backends.cuda import encoders
from tests.backends.cuda.programs import RELU, window

SILU = apply("Mul", RESULT, apply("Sigmoid", RESULT))
SHIFTS = constant([6 + n / 72 for n in range(72)])


def plus(name):
    return apply("Max", apply("Add", RESULT, Load(name)), 0)


def bottleneck_with_a_shortcut(b, stride=1, kept=False):
    x, y = b.input(5, 7, 32), b.input(5 * stride, 7 * stride - stride // 2, 64)
    shortcut = b.conv(y, 128, window(1, stride))
    wide = b.conv(
        b.conv(x, 64, window(2, before=(1, 0), after=(0, 1)), epilogue=RELU), 128, epilogue=plus(shortcut)
    )
    return [b.conv(wide, 64, epilogue=RELU), shortcut if kept else wide]


def bottleneck_with_a_strided_shortcut(b):
    return bottleneck_with_a_shortcut(b, stride=2)


def shortcut_that_is_also_an_output(b):
    return bottleneck_with_a_shortcut(b, kept=True)


def bottleneck_before_a_strided_reader(b):
    side, x = b.input(5, 7, 128), b.input(5, 7, 32)
    wide = b.conv(b.conv(x, 32, window(3, before=1), epilogue=RELU), 128, epilogue=plus(side))
    return [b.conv(wide, 64, epilogue=RELU), b.conv(wide, 16, window(1, (2, 3)))]


def image(b, height, width):
    return b.add(Copy, (1, height, width, 3), input=b.port(3, height, width), order=(0, 2, 3, 1))


def stored_like(b, name, other):
    b.tensors[name] = replace(b.tensors[name], encoding=b.tensors[other].encoding)
    return name


def stem_with_a_pool(b):
    """The pool overhangs every edge."""
    x = b.conv(image(b, 10, 9), 64, window(7, stride=2, before=3), epilogue=RELU)
    return stored_like(b, b.pool(x, "max", window(3, stride=2, before=1)), x)


def pool_with_an_epilogue(b):
    """It stores a wider type, whose channels are permuted in another order."""
    x = b.conv(b.input(5, 7, 24), 32, epilogue=apply("Mul", apply("Sub", RESULT, 1), 0.5))
    return b.pool(x, "max", window((2, 3), stride=(2, 1)), epilogue=apply("Neg", RESULT), dtype=FLOAT32)


def pool_after_an_epilogue_that_falls(b):
    return b.pool(b.conv(b.input(4, 4, 16), 32, epilogue=SILU), "max", window(2, stride=2))


def expansion_with_a_stride(b):
    x = b.conv(b.input(5, 6, 24), 40, epilogue=SILU)
    return b.conv(x, 40, window(3, stride=2, before=1), groups=40, epilogue=RELU)


def stem_with_a_depthwise_convolution(b):
    x = b.conv(image(b, 6, 7), 16, window(3, stride=2, before=1), epilogue=RELU)
    return b.conv(x, 16, window(3, before=(0, 2), after=(2, 0)), groups=16)


def excited(b, channels, size):
    x, inner = b.input(*size, channels), b.dtype
    b.dtype = FLOAT16
    squeezed = b.conv(b.pool(x, "average", window(size)), 6, epilogue=SILU)
    gate = b.conv(squeezed, channels, epilogue=apply("Sigmoid", RESULT))
    b.dtype = inner
    return b.add(Pointwise, b.tensors[x].shape, epilogue=apply("Mul", Load(x), Load(gate)))


def squeeze_and_excitation(b):
    return excited(b, 40, (9, 8))


def activation_before_a_product(b):
    x, side = b.input(3, 5, 72), b.input(3, 5, 21)
    # Its value beyond the last channel is not finite.
    active = b.add(
        Pointwise, (1, 3, 5, 72), epilogue=apply("Log", apply("Abs", apply("Add", Load(x), SHIFTS)))
    )
    return b.conv(active, 21, epilogue=plus(side))


def gate_before_a_narrow_product(b):
    gated = apply("Mul", Load(b.input(3, 5, 20)), Load(b.input(1, 1, 20)))
    return b.conv(b.add(Pointwise, (1, 3, 5, 20), epilogue=gated), 16)


def shallow_chain_with_a_shortcut(b):
    x, shortcut = b.input(2, 2, 32), b.conv(b.input(4, 4, 32), 64, window(1, 2))
    return b.conv(b.conv(x, 32), 64, epilogue=plus(shortcut))


def rows_picked_before_a_normalisation(b, kept=False):
    x, rows = encoders.float_input(b, 7, 40), Taps(np.array([[6], [0], [-1], [3], [3], [1]], np.int32))
    x = b.add(Resample, (1, 6, 40), encoders.floats(b), input=x, axes=(None, rows, None))
    x = b.add(Copy, (1, 2, 3, 40), encoders.floats(b), input=x, order=(0, 1, 2))
    return [encoders.normalise(b, Load(x), (1, 2, 3, 40)), *[x] * kept]


def picked_rows_that_are_read_again(b):
    return rows_picked_before_a_normalisation(b, kept=True)


def patches_merged_before_a_normalisation(b):
    x = encoders.float_input(b, 2, 3, 2, 24)
    x = b.add(Copy, (1, 3, 96), encoders.floats(b), input=x, order=(0, 1, 2, 3, 4))
    return encoders.normalise(b, Load(x), (1, 3, 96))


# Each program, and how many layers its longest job covers.
CASES = {
    bottleneck_with_a_shortcut: 4,
    bottleneck_with_a_strided_shortcut: 4,
    bottleneck_before_a_strided_reader: 3,
    stem_with_a_pool: 2,
    pool_with_an_epilogue: 2,
    expansion_with_a_stride: 2,
    stem_with_a_depthwise_convolution: 2,
    squeeze_and_excitation: 3,
    activation_before_a_product: 2,
    gate_before_a_narrow_product: 2,
    rows_picked_before_a_normalisation: 2,
    picked_rows_that_are_read_again: 2,
    patches_merged_before_a_normalisation: 2,
}
LOOKALIKES = {shortcut_that_is_also_an_output: 3, pool_after_an_epilogue_that_falls: 1}
# One program for each kernel, quick to compile.
KERNELS = [
    shallow_chain_with_a_shortcut, pool_with_an_epilogue, stem_with_a_depthwise_convolution,
    squeeze_and_excitation, gate_before_a_narrow_product, picked_rows_that_are_read_again,
]  # fmt: skip
