"""Small programs for the kernels of a transformer's layers."""

import numpy as np

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import RESULT, Load, apply, constant
from tensorgraft.ir.layer import Attention, Normalise, Pointwise, Resample


def floats(b):
    """The type of what stays out of 8 bits."""
    return np.dtype(np.float16) if b.dtype.itemsize == 1 else b.dtype


def float_input(b, *shape):
    return b.add(Pointwise, (1, *shape), floats(b), epilogue=Load(b.port(*shape)))


def attend(b, queries, keys, heads, depth, value_depth=None, group=1, **fields):
    sizes = (queries, depth * group), (keys, depth), (keys, value_depth or depth)
    query, key, value = (float_input(b, tokens, heads // group * size) for tokens, size in sizes)
    shape = 1, queries, b.tensors[value].channels * group
    fields.setdefault("scale", depth**-0.5)
    return b.add(Attention, shape, query=query, key=key, value=value, heads=heads, group=group, **fields)


def thirds(b, x):
    _, tokens, channels = b.tensors[x].shape
    starts = np.arange(channels, dtype=np.int32).reshape(3, -1, 1)
    shape = 1, tokens, channels // 3
    return [b.add(Resample, shape, floats(b), input=x, axes=(None, None, Taps(index))) for index in starts]


def normalise(b, operand, shape, centred=True, **output):
    gain, bias = (constant(b.random.normal(mean, 0.2, shape[-1])) for mean in (1, 0))
    affine = apply("Add", apply("Mul", RESULT, gain), bias)
    return b.add(Normalise, shape, operand=operand, centred=centred, epsilon=1e-5, epilogue=affine, **output)


def attention_over_slices_of_one_tensor(b):
    query, key, value = thirds(b, float_input(b, 69, 192))  # a whole step of keys, and five more
    return b.add(Attention, (1, 69, 64), query=query, key=key, value=value, heads=2, scale=0.3)


def attention_with_nothing_aligned(b):
    return attend(b, 5, 11, heads=3, depth=13, value_depth=15, scale=-0.4)


def causal_attention(b):
    return attend(b, 70, 70, heads=2, depth=16, group=2, causal=True)


def attention_with_a_huge_padding_mask(b):
    padded = apply("Less", Load(b.port(1, 1, 66)), 0.3)
    return attend(b, 4, 66, heads=2, depth=16, mask=apply("Mul", padded, np.finfo(np.float32).min))


def attention_with_a_bias_and_rows_wholly_masked(b):
    bias = b.random.normal(size=(1, 2, 6, 66))
    bias[0, 0, 1], bias[0, 1, 2], bias[0, 1, 3, :64] = -np.inf, np.finfo(np.float32).min, -np.inf
    return attend(b, 6, 66, heads=2, depth=16, mask=constant(bias), guarded=True)


def attention_in_a_sliding_window(b):
    place = np.arange(256)
    window = np.where(abs(place - place[:, None]) < 9, 0, -np.inf)
    return attend(b, 256, 256, heads=1, depth=16, mask=constant(window[None, None]))


def normalised_sum_far_from_zero(b):
    x, y = float_input(b, 7, 768), b.input(7, 768)
    return normalise(b, apply("Add", apply("Add", Load(x), Load(y)), 30), (1, 7, 768))


def rms_normalisation_of_ragged_rows(b):
    return normalise(b, Load(b.input(5, 75)), (1, 5, 75), centred=False)


def normalisation_of_long_rows(b):
    return normalise(b, Load(b.port(2, 2100)), (1, 2, 2100))


def normalisation_stored_twice(b):
    wide = normalise(b, Load(b.port(9, 200)), (1, 9, 200), dtype=floats(b))
    return [b.add(Pointwise, (1, 9, 200), epilogue=Load(wide)), wide]


def both_kinds_of_gelu(b):
    x = apply("Mul", Load(b.port(40, 16)), apply("Exp", Load(b.port(40, 1))))
    return [b.add(Pointwise, (1, 40, 16), epilogue=apply(kind, x)) for kind in ("Gelu", "GeluTanh")]


CASES = [
    attention_over_slices_of_one_tensor, attention_with_nothing_aligned, causal_attention,
    attention_with_a_huge_padding_mask, attention_with_a_bias_and_rows_wholly_masked,
    normalised_sum_far_from_zero, rms_normalisation_of_ragged_rows, normalisation_of_long_rows,
    normalisation_stored_twice, both_kinds_of_gelu,
]  # fmt: skip
