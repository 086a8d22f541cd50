"""The fused convolution's public function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorgraft.errors import InputError
from tensorgraft.ops import dispatch
from tensorgraft.ops.problem import Options
from tensorgraft.runtime import foreign


def fused_conv2d_bias_activation(
    conv_input: Any,
    filter: Any,
    bias: Any,
    strides: Sequence[int] | None = (1, 1, 1, 1),
    padding: str | Sequence[Sequence[int]] | None = None,
    conv_input_scale: Any = 1.0,
    side_input_scale: Any = None,
    side_input: Any = None,
    activation_mode: str = "Relu",
    data_format: str = "NHWC",
    filter_format: str = "HWIO",
    name: str | None = None,
    *,
    dilations: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    leakyrelu_alpha: float = 0.2,
    tf32: bool = False,
    device: str | None = None,
) -> Any:
    """`activation(conv_input_scale * conv(conv_input, filter) + side_input_scale * side_input + bias)`.

    The result has the type, layout, library and device of `conv_input`. In int8 it is rounded half to even,
    and saturates.

    Args:
        conv_input: A NumPy or DLPack array of float32, float16, bfloat16 or int8.
        filter: Of the same type.
        bias: A float for each output channel, in the output's units.
        strides: Four, in the order of `data_format`, with 1 for the batch and the channels.
        padding: Required: "SAME", "VALID", or four pairs (before, after) in the order of `data_format`.
        conv_input_scale: A number, or one for each output channel.
        side_input_scale: Likewise; a side input needs one. At 0 the side input is ignored.
        side_input: Of the output's shape and type.
        activation_mode: "None", "Relu", "Relu6", "LeakyRelu", "HardSwish", "Elu", "Gelu", "Sigmoid", "Swish"
            or "Tanh".
        data_format: "NHWC", "NCHW", or for int8 "NCHW_VECT_C".
        filter_format: "HWIO", "OHWI", "OIHW", or for int8 "OIHW_VECT_I". NHWC with OHWI is the fastest.
        name: Ignored; calls written for TensorFlow pass it.
        dilations: As `strides`.
        groups: How many equal runs of channels are convolved apart.
        leakyrelu_alpha: The slope of "LeakyRelu" below zero.
        tf32: Whether a GPU may multiply float32 in TF32.
        device: Where to compute on host arrays. By default, where `conv_input` is.
    """
    if side_input_scale is None and side_input is not None:  # TensorFlow would silently leave it out
        raise InputError("side_input is given, but side_input_scale is not. Pass 1 to add it as it is.")
    operands = {
        "conv_input": conv_input,
        "filter": filter,
        "bias": bias,
        "conv_input_scale": conv_input_scale,
        "side_input": side_input,
        "side_input_scale": 0.0 if side_input_scale is None else side_input_scale,
    }
    sizes = _frozen((1, 1, 1, 1) if strides is None else strides), _frozen(padding), _frozen(dilations)
    options = Options(*sizes, groups, activation_mode, leakyrelu_alpha, data_format, filter_format, tf32)
    torch = foreign.torch_of(conv_input)
    if torch is not None and torch.compiler.is_compiling():
        from tensorgraft.ops.custom_op import traced

        return traced(operands, options, device)
    return dispatch.run(operands, options, device)


def _frozen(value: Any) -> Any:
    """Nested sequences as tuples, which can be part of a cache's key."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return tuple([item if isinstance(item, int) else _frozen(item) for item in value])
    return value
