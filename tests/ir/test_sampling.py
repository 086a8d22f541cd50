"""Sampling, Fourier transforms and convolutions with given weights, against unoptimised ONNX Runtime."""

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.ir import reference
from tensorgraft.ir.layer import Indexed
from tensorgraft.quantize.convert import quantize
from tensorgraft.quantize.precision import Precisions
from tensorgraft.quantize.scheme import GPU
from tensorgraft.runtime.device import resolve
from tests import models
from tests.ir import checks

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def node_model(op, *inputs, opset=22, **attributes):
    """A tuple is the shape of an input, and a dictionary holds an input's values. The rest are constants."""
    b, feeds, operands = models.Builder(opset=opset), {}, []
    for number, each in enumerate(inputs):
        if isinstance(each, tuple):
            each = {f"x{number}": b.random.normal(size=each).astype(np.float32)}
        if isinstance(each, dict):
            feeds |= each
            [each] = (b.input(name, array.shape, array.dtype) for name, array in each.items())
        operands.append(each)
    return b.model(b.op(op, *operands, **attributes)), feeds


def assert_lowers(model, feeds):
    return checks.whole(model, feeds, min_segment_size=1)


def regions(opset=16, **attributes):
    """One is tiny, one is upside down, and two reach far past the image."""
    boxes = [[1, 2, 9, 7.3], [3.2, 3.1, 3.3, 3.4], [-90, -7, 60.5, 80], [2, 1.5, 40, 33], [5, 5, 4.1, 4.5]]
    given = {"boxes": np.array(boxes, np.float32)}, {"images": np.array([0, 1, 1, 0, 1])}
    attributes |= {"output_height": 2, "output_width": 3, "spatial_scale": 0.7}
    return node_model("RoiAlign", (2, 3, 6, 7), *given, opset=opset, **attributes)


def deformed():
    window = {"strides": [2, 1], "pads": [1, 0, 1, 2], "dilations": [1, 2], "group": 2, "offset_group": 3}
    weights = np.random.default_rng(0).normal(size=(4, 3, 3, 2)).astype(np.float32)
    return node_model(
        "DeformConv", (2, 6, 5, 4), weights, (2, 36, 3, 4), [1.0, 2, 3, 4], (2, 18, 3, 4), **window
    )


def spectrogram(**attributes):
    return node_model("STFT", (2, 100, 1), 7, np.hanning(40).astype(np.float32), 40, **attributes)


@pytest.mark.parametrize("corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [("linear", 2), ("nearest", 2), ("cubic", 2), ("linear", 3)])
def test_grid_sample(mode, rank, padding, corners):
    image, grid = (2, 3, *(4, 5, 2)[:rank]), (2, *(6, 3, 2)[:rank], rank)
    assert_lowers(
        *node_model("GridSample", image, grid, mode=mode, padding_mode=padding, align_corners=corners)
    )


@pytest.mark.parametrize("opset", [13, 16])  # their coordinates differ by half a pixel
@pytest.mark.parametrize("ratio", [0, 1, 2])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align(mode, ratio, opset):
    assert_lowers(*regions(mode=mode, sampling_ratio=ratio, opset=opset))


def test_a_deformable_convolution_ends_in_a_plain_one():
    assert "Conv" in checks.kinds(assert_lowers(*deformed()))


@pytest.mark.parametrize("length", [1, 8, 37, 60, 17 * 19, 1024])
@pytest.mark.parametrize(("parts", "inverse", "onesided"), [(1, 0, 1), (2, 0, 0), (2, 1, 0), (2, 1, 1)])
def test_dft_matches_numpy(length, parts, inverse, onesided):
    given = length // 2 + 1 if inverse and onesided else 50
    model, feeds = node_model("DFT", (2, given, 3, parts), length, 1, inverse=inverse, onesided=onesided)
    signal = feeds["x0"].astype(np.float64) @ np.array([1, 1j][:parts])
    expected = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")(signal, length, axis=1)
    expected = np.stack([expected.real, expected.imag][: 2 - inverse * onesided], -1).astype(np.float32)
    [(_, program)] = checks.outlined(model, feeds, min_segment_size=1).segments
    checks.assert_close(*reference.run(program, [*feeds.values()]), expected, 2e-6)


def test_dft_before_opset_20_transforms_axis_1():
    assert_lowers(*node_model("DFT", (2, 6, 3, 2), opset=17))


@pytest.mark.parametrize("onesided", [0, 1])
def test_stft(onesided):
    assert_lowers(*spectrogram(onesided=onesided))


@pytest.mark.parametrize(("width", "kind"), [(8, "MatMul"), (1, "Indexed")])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_convolution_takes_weights_that_are_inputs(rank, op, width, kind):
    weights = (2 * width, 3) if op == "Conv" else (6, width)
    window = {
        "strides": [2, 1, 3][:rank],
        "dilations": [1, 2, 1][:rank],
        "pads": [1, 0, 0, 2, 1, 0][: 2 * rank],
    }
    shapes = (2, 6, *(5, 6, 4)[:rank]), (*weights, *(3, 2, 1)[:rank]), (2 * width,)
    assert kind in checks.kinds(assert_lowers(*node_model(op, *shapes, group=2, **window)))


def test_a_convolution_with_constant_weights_takes_a_bias_that_is_an_input():
    weights = np.arange(24, dtype=np.float32).reshape(4, 3, 2, 1)
    assert "Conv" in checks.kinds(assert_lowers(*node_model("Conv", (2, 3, 4, 5), weights, (4,))))


KERNELS = {
    "grid": lambda: node_model("GridSample", (2, 3, 4, 5), (2, 6, 3, 2), padding_mode="reflection"),
    "regions": regions,
    "deformed": deformed,
    "spectrogram": spectrogram,
    "weights": lambda: node_model("Conv", (2, 3, 5, 4), (8, 3, 3, 2), (8,), pads=[1] * 4),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", KERNELS)
def test_the_kernels_match_onnx_runtime(case, device):
    model, feeds = KERNELS[case]()
    options = {"device": device, "target": resolve(device).target, "min_segment_size": 1}
    with tg.compile(model, precision="fp32", check=False, **options) as engine:
        assert engine.summary().fallbacks == ()
        checks.assert_close(*engine.run(feeds).values(), *models.run(model, feeds).values(), 2e-5)


def test_coordinates_keep_float32_in_a_float16_engine():
    b, x = checks.started((1, 4, 5, 5))
    grid = b.op("Transpose", b.conv(x, 4, 2), perm=[0, 2, 3, 1])
    model = b.model(b.conv(b.op("GridSample", b.conv(x, 4, 4), grid), 4, 4))
    program = quantize(checks.whole(model, models.feeds(model)), Precisions("fp16"), None, GPU)
    [layer] = (layer for layer in program.layers if isinstance(layer, Indexed))
    assert [program.tensors[held.tensor].dtype for held in layer.operands] == [np.float16, np.float32]
