"""Models on which compilers have given wrong answers."""

import numpy as np
import pytest

import tensorgraft as tg
from tests import models

STORED = [
    *("avgpool-ceil-overhang", "avgpool1d-end-padding", "batchnorm-shared-conv-weights"),
    *("conv-dilated-same-padding", "empty-batch", "fp16-attention-mask-overflow"),
    *("grouped-conv-full-size-addend", "output-inside-fusable-chain", "resize-bilinear-half-pixel"),
    "slice-negative-step",
]
SETTINGS = [
    ("cpu", "auto", 1),
    ("interpreter", "auto", 3),
    ("interpreter", "fp32", 1),
    ("interpreter", "fp16", 1),
]
ON_GPU = [pytest.param("cuda", precision, 1, marks=pytest.mark.gpu) for precision in ("fp32", "fp16")]
everywhere = pytest.mark.parametrize(("device", "precision", "min_segment_size"), SETTINGS + ON_GPU)


def assert_matches(model, inputs, expected, device, precision, min_segment_size):
    engine = tg.compile(
        model, device=device, precision=precision, min_segment_size=min_segment_size, fallback=False
    )
    for actual, wanted in zip(engine.run(inputs).values(), expected, strict=True):
        tolerance = (1e-2 if precision == "fp16" else 1e-5) * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance, strict=True)


@everywhere
@pytest.mark.parametrize("case", STORED)
def test_a_stored_case_gives_its_stored_values(shared, case, device, precision, min_segment_size):
    folder = shared / "cases" / "onnx-traps" / case
    with np.load(folder / "io.npz") as stored:
        inputs = {key.removeprefix("in:"): stored[key] for key in stored if key.startswith("in:")}
        expected = [stored[f"out:{index}"] for index in range(len(stored) - len(inputs))]
    assert_matches(folder / "model.onnx", inputs, expected, device, precision, min_segment_size)


def pool_past_its_padding(b, x):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [0, 1, 1, 1], "ceil_mode": 1}
    return [b.op("AveragePool", b.conv(x, 4, 4), count_include_pad=1, **window)]


def batchnorm_after_shared_weights(b, x):
    weight = b.weight(4, 4, 1, 1)
    return [b.batchnorm(b.op("Conv", x, weight), 4), b.op("Conv", b.op("Neg", x), weight)]


def addend_that_is_no_bias(b, x):
    return [b.op("Relu", b.op("Add", b.conv(x, 4, 6, 3, group=2), b.weight(1, 6, 7, 6)))]


def outputs_inside_a_chain(b, x):
    convolved = b.conv(x, 4, 4, 3)
    normalised = b.batchnorm(convolved, 4)
    return [b.op("Relu", b.op("Add", normalised, x)), convolved, normalised]


def inputs_and_constants_as_outputs(b, x):
    return [x, b.weight(3), b.op("Relu", b.conv(x, 4, 4))]


def empty_slice(b, x):
    return [b.op("Relu", b.op("Slice", b.conv(x, 4, 4), [0], [3], [3], [-1]))]


def squares_beyond_fp16(b, x):
    large = b.op("Mul", x, 1000.0)
    return [b.op("Div", large, b.op("Sqrt", b.op("ReduceMean", b.op("Mul", large, large), [2, 3])))]


@everywhere
@pytest.mark.parametrize(
    "trap",
    [
        pool_past_its_padding,
        batchnorm_after_shared_weights,
        addend_that_is_no_bias,
        outputs_inside_a_chain,
        inputs_and_constants_as_outputs,
        empty_slice,
        squares_beyond_fp16,
    ],
)
def test_a_trap_gives_what_onnx_runtime_gives(trap, device, precision, min_segment_size):
    b = models.Builder()
    model = b.model(*trap(b, b.input("x", ("batch", 4, 7, 6))))
    inputs = models.feeds(model)
    assert_matches(model, inputs, models.run(model, inputs).values(), device, precision, min_segment_size)


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_an_empty_batch_gives_an_empty_output(device):
    empty = np.zeros((0, 3, 32, 32), np.float32)
    assert tg.compile(models.resnet(), empty, device=device)(empty).shape == (0, 10)
