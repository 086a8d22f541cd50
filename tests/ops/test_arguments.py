import re

import numpy as np
import pytest

import tensorgraft as tg
from tests.ops import cases


def floats(*shape):
    return np.zeros(shape, np.float32)


def int8(*shape):
    return np.zeros(shape, np.int8)


VECTORISED = cases.formatted(cases.call("int8"), "NCHW_VECT_C", "OIHW_VECT_I")
MISTAKES = {
    "conv_input has shape (7, 6, 16); in NHWC it must have 4 axes": {"conv_input": floats(7, 6, 16)},
    "filter has shape (16, 16); in OHWI": {"filter": floats(16, 16)},
    "conv_input has 16 channels, but a filter of depth 8": {"filter": floats(16, 3, 3, 8)},
    "bias has shape (15,)": {"bias": floats(15)},
    "bias has shape ()": {"bias": 1.0},
    "bias is a NoneType": {"bias": None},
    "side_input has shape (1, 7, 6, 16); it must have the output's": {"side_input": floats(1, 7, 6, 16)},
    "side_input has type int8": {"side_input": int8(2, 7, 6, 16)},
    "but side_input is not": {"side_input": None},
    "conv_input_scale has shape (2,)": {"conv_input_scale": [1, 2]},
    "side_input_scale is not": {"side_input_scale": None},
    "side_input_scale has shape (1, 16)": {"side_input_scale": floats(1, 16)},
    "conv_input_scale is a str": {"conv_input_scale": "1"},
    "strides is (1, 1)": {"strides": [1, 1]},
    "strides is (2, 1, 1, 1)": {"strides": [2, 1, 1, 1]},
    "strides is (1, 1, 1, 2)": {"strides": [1, 1, 1, 2]},
    "strides is (1, 0, 1, 1)": {"strides": [1, 0, 1, 1]},
    "dilations is 2": {"dilations": 2},
    "padding is None": {"padding": None},
    "padding is 'FULL'": {"padding": "FULL"},
    "padding is ((0, 0), (-1, 0)": {"padding": [[0, 0], [-1, 0], [0, 0], [0, 0]]},
    "padding is ((1, 0)": {"padding": [[1, 0], [0, 0], [0, 0], [0, 0]]},
    "spans 7 pixels across, and the padded input only 6": {
        "padding": "VALID",
        "filter": floats(16, 7, 7, 16),
    },
    "groups is 3": {"groups": 3},
    "groups is 0": {"groups": 0},
    "activation_mode is 'Softmax'": {"activation_mode": "Softmax"},
    "leakyrelu_alpha is None": {"leakyrelu_alpha": None},
    "data_format is 'CHWN'": {"data_format": "CHWN"},
    "filter_format is 'NHWC'": {"filter_format": "NHWC"},
    "conv_input has type float64": {"conv_input": np.zeros((2, 7, 6, 16))},
    "filter has type int8 and conv_input float32": {"filter": int8(16, 3, 3, 16)},
    "NCHW_VECT_C is for int8": {"data_format": "NCHW_VECT_C", "conv_input": floats(2, 4, 7, 6, 4)},
    "its last axis must be 4 long": VECTORISED | {"conv_input": int8(2, 2, 7, 6, 8)},
    "needs a multiple of 4": VECTORISED | {"filter": int8(6, 4, 3, 3, 4)},
    "can overflow int32": VECTORISED | {"filter": int8(4, 4, 128, 64, 4)},
    "empty only when the output is": {"conv_input": floats(2, 7, 6, 0), "filter": floats(16, 3, 3, 0)},
    "There is no device 'tpu'": {"device": "tpu"},
}


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message, device):
    with pytest.raises(tg.InputError, match=re.escape(message)):
        tg.ops.fused_conv2d_bias_activation(**cases.call("float32", device=device) | MISTAKES[message])


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_strided_views_and_numpy_numbers_are_taken(device):
    arguments = cases.call("int8", side_input_scale=np.float16(0.5))
    views = {name: np.asfortranarray(arguments[name]) for name in ("conv_input", "filter", "side_input")}
    given = arguments | views | {"strides": np.ones(4, int), "groups": np.int64(1), "name": "conv"}
    cases.assert_right(tg.ops.fused_conv2d_bias_activation(**given, device=device), arguments)
