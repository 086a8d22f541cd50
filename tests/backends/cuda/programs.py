"""Small programs with seeded weights and encodings, each aimed at one way a kernel can go wrong."""

import numpy as np

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import RESULT, Load, apply, constant
from tensorgraft.ir.layer import Concat, Conv, Copy, MatMul, Pointwise, Pool, Reduce, Resample, Window
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT8, FLOAT32, INT8, Encoding, Origin, Tensor
from tests.backends.cuda import encoders
from tests.sizes import batched

RELU = apply("Max", RESULT, 0)


def window(size, stride=1, dilation=1, before=0, after=None):
    after = before if after is None else after
    return Window(*(n if isinstance(n, tuple) else (n, n) for n in (size, stride, dilation, before, after)))


class Builder:
    """Builds a batched program with float32 ports, and inner tensors of one type."""

    def __init__(self, dtype):
        self.dtype, self.random = np.dtype(dtype), np.random.default_rng(0)
        self.tensors, self.layers, self.inputs = {}, [], []
        self.uniform = False  # whether all int8 tensors get one encoding

    def tensor(self, shape, dtype=None, zero_points=True):
        name, dtype, encoding = f"t{len(self.tensors)}", dtype or self.dtype, None
        if dtype in (INT8, FLOAT8):
            zero_points &= dtype == INT8
            scale = self.random.uniform(0.02, 0.04, shape[-1]).astype(np.float32)
            encoding = Encoding(scale, self.random.integers(-40, 40, shape[-1], np.int32) * zero_points)
            if self.uniform:
                encoding = Encoding(np.full_like(scale, 0.03), encoding.zero * 0)
        self.tensors[name] = Tensor(shape, dtype, Origin(name, len(shape) - 1), encoding)
        return name

    def add(self, kind, shape, /, dtype=None, zero_points=True, **fields):
        name = self.tensor(shape, dtype, zero_points)
        self.layers.append(kind(nodes=(name,), output=name, **fields))
        return name

    def port(self, *shape):
        self.inputs.append(self.tensor((1, *shape), FLOAT32))
        return self.inputs[-1]

    def input(self, *shape, zero_points=True):
        return self.add(Pointwise, (1, *shape), zero_points=zero_points, epilogue=Load(self.port(*shape)))

    def conv(self, x, channels, window=Window(), groups=1, epilogue=RESULT, **output):  # noqa: B008
        shape = (channels, *window.size, self.tensors[x].channels // groups)
        spread, scale = np.prod(shape[1:]) ** -0.5, None
        if self.dtype in (INT8, FLOAT8):
            weight = self.random.integers(-127, 128, shape, np.int8).astype(self.dtype)
            scale = (self.random.uniform(0.5, 1, channels) * spread / (73 * 40)).astype(np.float32)
        else:
            weight = self.random.normal(0, spread, shape).astype(self.dtype)
        bias = self.random.normal(0, 0.3, channels).astype(np.float32)
        fields = {"weight": weight, "bias": bias, "scale": scale, "groups": groups, "epilogue": epilogue}
        return self.add(Conv, self.slid(x, window, channels), input=x, window=window, **fields, **output)

    def pool(self, x, kind, window, overhang=0, **fields):
        shape = self.slid(x, window, self.tensors[x].channels, overhang)
        return self.add(Pool, shape, input=x, kind=kind, window=window, **fields)

    def slid(self, x, w, channels, overhang=0):
        extents = [
            (size - 1) * spread + 1 for size, spread in zip(self.tensors[x].image[1:3], w.spread, strict=True)
        ]
        reach = [(w.size[i] - 1) * w.dilation[i] + 1 - w.before[i] - w.after[i] - overhang for i in (0, 1)]
        return 1, *((extents[i] - reach[i]) // w.stride[i] + 1 for i in (0, 1)), channels

    def program(self, *results, tf32=False):
        outputs = [
            self.add(Pointwise, self.tensors[name].shape, FLOAT32, epilogue=Load(name)) for name in results
        ]
        return batched(Program(self.tensors, tuple(self.layers), tuple(self.inputs), tuple(outputs), tf32))


def product_with_ragged_channels(b):
    return b.conv(b.input(3, 5, 37), 21, epilogue=RELU)


def product_of_whole_tiles_with_a_residual(b):
    x = b.input(7, 7, 256)
    return b.conv(x, 256, epilogue=apply("Max", apply("Add", RESULT, Load(x)), 0))


def residual_with_ragged_channels(b):
    x = b.input(4, 3, 72)
    return b.conv(x, 72, epilogue=apply("Add", Load(x), RESULT))


def product_into_float32(b):
    return b.conv(b.input(1, 1, 96), 100, dtype=FLOAT32)


def padded_convolution(b):
    return b.conv(b.input(6, 9, 64), 64, window(3, before=1), epilogue=RELU)


def convolution_with_nothing_square(b):
    shape = window((2, 3), stride=(1, 2), dilation=(3, 2), before=(2, 0), after=(1, 3))
    return b.conv(b.input(7, 10, 20), 33, shape)


def unpadded_convolution_with_zero_points(b):
    clip = apply("Min", RELU, 1.5)
    return b.conv(b.input(8, 7, 24), 40, window(3, stride=2), epilogue=clip)


def padding_above_and_below_alone(b):
    return b.conv(b.input(5, 6, 20), 16, window(3, before=(1, 0)))


def padding_without_zero_points(b):
    return b.conv(b.input(4, 4, 16, zero_points=False), 16, window(3, before=1))


def strided_product(b):
    return b.conv(b.input(5, 6, 32), 48, window(1, stride=2))


def narrow_groups(b):
    return b.conv(b.input(4, 5, 64), 128, window(3, before=1), groups=16)


def groups_narrower_than_their_tile(b):
    x = b.input(3, 3, 144)
    return b.conv(x, 144, groups=3, epilogue=apply("Add", RESULT, Load(x)))


def groups_that_never_align(b):
    return b.conv(b.input(3, 4, 15), 21, groups=3)


def stem(b):
    x = b.port(3, 13, 18)
    normalise = apply("Mul", RESULT, constant([0.5, 1.0, 0.8]))
    image = b.add(Copy, (1, 13, 18, 3), input=x, order=(0, 2, 3, 1), epilogue=normalise)
    return b.conv(image, 64, window(7, stride=2, before=3), epilogue=RELU)


def patches_with_zero_points(b):
    return b.conv(b.input(9, 13, 3), 24, window(4, stride=4))


def depthwise_padding_with_zero_points(b):
    silu = apply("Mul", RESULT, apply("Sigmoid", RESULT))
    return b.conv(b.input(7, 6, 24), 24, window(3, stride=2, before=1), groups=24, epilogue=silu)


def large_depthwise_window(b):
    return b.conv(b.input(6, 6, 5), 5, window(5, before=2), groups=5)


def max_pool_of_negative_values(b):
    return b.pool(b.input(7, 8, 19), "max", window(3, stride=2, before=1), overhang=1)


def average_that_counts_padding_but_not_overhang(b):
    return b.pool(b.input(4, 6, 8), "average", window(3, stride=2, before=1), overhang=1, count_padding=True)


def dilated_average_without_padding(b):
    return b.pool(b.input(7, 7, 8), "average", window(3, dilation=2, before=(1, 2)))


def global_average_into_a_classifier(b):
    pooled = b.pool(b.input(17, 9, 70), "average", window((17, 9)))
    flat = b.add(Copy, (1, 70), input=pooled, order=(0, 1, 2, 3))
    b.tensors[flat] = Tensor((1, 70), b.dtype, Origin(flat, 1), b.tensors[pooled].encoding)
    return b.conv(flat, 10)


def global_maximum(b):
    return b.pool(b.input(3, 5, 150), "max", window((3, 5)))


def broadcast_operands(b):
    gated = apply("Mul", Load(b.input(4, 5, 12)), Load(b.input(1, 1, 12)))
    mapped = apply("Sub", gated, Load(b.input(4, 1, 1)))
    return b.add(
        Pointwise, (1, 4, 5, 12), epilogue=apply("Add", mapped, constant(b.random.random((1, 1, 5, 12))))
    )


def every_operator(b):
    x = Load(b.port(40, 7))
    positive = apply("Add", apply("Abs", x), 0.5)
    terms = [apply(operator, x) for operator in ("Neg", "Exp", "Sigmoid", "Tanh", "Erf", "Floor", "Ceil")]
    terms += [
        apply("Log", positive),
        apply("Sqrt", positive),
        apply("Div", x, positive),
        apply("Min", x, 0.3),
    ]
    unit = apply("Div", x, positive)
    terms += [
        apply(operator, unit)
        for operator in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh")
    ]
    terms += [apply("Acosh", apply("Add", positive, 1)), apply("Round", x), apply("Pow", positive, unit)]
    terms += [
        apply("Where", apply(test, apply("Floor", x), 0), x, 2) for test in ("Less", "LessOrEqual", "Equal")
    ]
    return [b.add(Pointwise, (1, 40, 7), epilogue=term) for term in terms]


def copies_that_move_the_channels(b):
    x = b.input(4, 6, 10)
    return [
        b.add(Copy, (1, 10, 4, 6), input=x, order=(0, 3, 1, 2)),
        b.add(Copy, (1, 240), input=x, order=(0, 3, 1, 2)),
        b.add(Copy, (2, 15, 8), input=x, order=(0, 2, 1, 3)),
    ]


def transposed_convolution_with_a_residual(b):
    shape = Window((4, 3), before=(2, 1), after=(2, 2), spread=(2, 2))
    return b.conv(
        b.input(3, 4, 20, zero_points=False),
        72,
        shape,
        epilogue=apply("Add", RESULT, Load(b.input(6, 8, 72))),
    )


def transposed_convolution_that_crops_and_leaves_gaps(b):
    shape = Window((2, 3), dilation=(1, 2), before=(-1, 4), after=(1, 0), spread=(3, 2))
    return b.conv(b.input(4, 5, 32, zero_points=False), 32, shape, groups=2)


def transposed_convolution_of_whole_cells(b):
    return b.conv(
        b.input(3, 5, 32, zero_points=False), 16, Window((2, 2), before=(1, 1), after=(1, 1), spread=(2, 2))
    )


def window_too_large_to_unroll(b):
    return b.pool(b.input(9, 9, 6), "average", window(8, before=1))


def taps(index, weight=None):
    index = np.array(index, np.int32).reshape(len(index), -1)
    return Taps(index, weight if weight is None else np.array(weight, np.float32))


def slices_pads_and_resizes(b):
    x = b.input(3, 4, 10)
    halves = taps([[0, 0], [0, 1], [1, 2], [2, 2]], [[1, 0], [0.5, 0.5], [0.25, 0.75], [0.5, 0.5]])
    return [
        b.add(
            Resample,
            (1, 2, 8, 7),
            input=x,
            axes=(None, taps([1, 2]), taps(np.arange(8) // 2), taps(range(3, 10))),
        ),
        b.add(
            Resample,
            (1, 5, 4, 4),
            input=x,
            axes=(None, taps([-1, 0, 1, 2, -1]), None, taps([9, 5, -1, 0])),
            fill=0.5,
        ),
        b.add(Resample, (1, 4, 2, 4), input=x, axes=(None, halves, taps([3, 0]), halves)),
    ]


def join(b, *names, axis=3):
    shape = list(b.tensors[names[0]].shape)
    shape[axis] = sum(b.tensors[name].shape[axis] for name in names)
    return b.add(Concat, tuple(shape), inputs=names, axis=axis)


def concatenations_that_have_to_copy(b):
    x, y = b.input(3, 4, 5), b.port(3, 4, 18)
    return [join(b, x, y, x), join(b, x, b.input(2, 4, 5), axis=1)]


def channels_shared_in_place(b):
    """Halves of one tensor and growing concatenations, which need no kernel."""
    b.uniform = True
    x = b.conv(b.input(4, 5, 16), 32)
    first, second = (
        b.add(Resample, (1, 4, 5, 16), input=x, axes=(None, None, None, taps(range(n, n + 16))))
        for n in (0, 16)
    )
    grown = b.conv(second, 16, window(3, before=1), epilogue=apply("Add", RESULT, Load(second)))
    last = b.conv(join(b, first, second, grown), 7, window((1, 2), after=(0, 1)))
    return [b.conv(join(b, x, grown, last), 9), b.pool(grown, "max", window(2))]


def reductions(b):
    x, results = b.port(5, 70, 6), []
    scaled = apply("Mul", Load(x), constant(np.linspace(0.1, 0.3, 6)))
    for kind, axes in [
        ("sum", range(1, 3)),
        ("min", range(2, 3)),
        ("max", range(3, 4)),
        ("prod", range(1, 2)),
        ("sum", range(3, 4)),
    ]:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate((1, 5, 70, 6)))
        operand = Load(x) if kind == "prod" else scaled
        results.append(b.add(Reduce, shape, operand=operand, shape=(1, 5, 70, 6), axes=axes, kind=kind))
    return results


def first_of_equal_extremes(b):
    steps, shape = apply("Floor", Load(b.port(40, 300))), {"shape": (1, 40, 300)}
    long = apply("Floor", Load(b.port(2, 9000)))
    return [
        b.add(Reduce, (1, 40, 1), FLOAT32, operand=steps, axes=range(2, 3), kind="argmax", **shape),
        b.add(Reduce, (1, 1, 300), FLOAT32, operand=steps, axes=range(1, 2), kind="argmin", **shape),
        b.add(Reduce, (1, 2, 1), FLOAT32, operand=long, axes=range(2, 3), kind="argmax", shape=(1, 2, 9000)),
    ]


def products_of_activations(b):
    b.dtype = FLOAT32 if b.dtype.itemsize == 1 else b.dtype
    left, scaled = b.input(2, 70, 37), apply("Mul", RESULT, 0.1)
    return [
        b.add(MatMul, (1, 2, 70, 9), left=left, right=b.input(2, 37, 9), epilogue=scaled),
        b.add(MatMul, (1, 2, 70, 70), left=left, right=left, transposed=True, epilogue=scaled),
    ]


def bottleneck(b, width=64, following=64):
    shortcut = b.input(5, 7, 128)
    hidden = b.conv(b.input(9, 13, 32), width, window(3, 2, before=1), epilogue=RELU)
    wide = b.conv(hidden, 128, epilogue=apply("Max", apply("Add", RESULT, Load(shortcut)), 0))
    return [wide, b.conv(wide, following, epilogue=RELU)]


CASES = [
    product_with_ragged_channels, product_of_whole_tiles_with_a_residual, residual_with_ragged_channels,
    product_into_float32, padded_convolution, convolution_with_nothing_square,
    unpadded_convolution_with_zero_points, strided_product, narrow_groups, groups_narrower_than_their_tile,
    groups_that_never_align, stem, patches_with_zero_points, depthwise_padding_with_zero_points,
    large_depthwise_window, max_pool_of_negative_values, average_that_counts_padding_but_not_overhang,
    dilated_average_without_padding, global_average_into_a_classifier, global_maximum, broadcast_operands,
    every_operator, copies_that_move_the_channels, bottleneck, transposed_convolution_with_a_residual,
    transposed_convolution_that_crops_and_leaves_gaps, transposed_convolution_of_whole_cells,
    padding_above_and_below_alone, padding_without_zero_points,
    window_too_large_to_unroll, slices_pads_and_resizes, concatenations_that_have_to_copy,
    channels_shared_in_place, reductions, first_of_equal_extremes, products_of_activations,
    *encoders.CASES,
]  # fmt: skip


def make(case, dtype, tf32=False):
    builder = Builder(dtype)
    results = case(builder)
    return builder.program(*(results if isinstance(results, list) else [results]), tf32=tf32)


def inputs(program, batch):
    random = np.random.default_rng(1)
    return [
        random.normal(size=(batch, *program.tensors[n].shape[1:])).astype(np.float32) for n in program.inputs
    ]


def assert_matches(program, actual, expected):
    """Equal but for the last step of the inner type, which a different order of rounding may flip."""
    for name, got, want in zip(program.outputs, actual, expected, strict=True):
        inner = program.tensors[program.writer[name].reads[0]]
        assert np.abs(want).max() > 0.1
        if inner.encoding is not None:
            steps = np.abs(got - want) / inner.encoding.scale
            if inner.dtype == FLOAT8:  # three bits of mantissa; its tensor cores also sum less exactly
                steps /= np.maximum(np.abs(want) / inner.encoding.scale / 8, 2)
            assert steps.max() < 1.01
            assert (steps > 0.01).mean() < 0.02
        else:
            coarsest = max(TOLERANCE.get(tensor.dtype.name, 0) for tensor in program.tensors.values())
            tolerance = 4e-3 if program.tf32 else coarsest
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2, "int8": 1e-5, "float8_e4m3fn": 4e-3}
