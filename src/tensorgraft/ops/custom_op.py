"""The fused convolution as a PyTorch custom operator, for `torch.compile`. Importing this registers it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensorgraft.ops import dispatch
from tensorgraft.ops.problem import Options, check, signature


def traced(operands: dict[str, Any], options: Options, device: str | None) -> Tensor:
    """Call the custom operator. Its schema has no union types, so an argument of two types becomes two."""
    x, named = operands["conv_input"], isinstance(options.padding, str)
    return torch.ops.tensorgraft.fused_conv2d_bias_activation(
        x,
        torch.as_tensor(operands["filter"]),
        torch.as_tensor(operands["bias"]),
        None if operands["side_input"] is None else torch.as_tensor(operands["side_input"]),
        *_number_or_tensor(operands["conv_input_scale"]),
        *_number_or_tensor(operands["side_input_scale"]),
        options.strides,
        options.padding if named else None,
        [] if named else [size for pair in options.padding for size in pair],
        *options[2:],
        None if device is None else str(device),
    )


def _number_or_tensor(scale: Any) -> tuple[float, Tensor | None]:
    return (float(scale), None) if isinstance(scale, (int, float)) else (0.0, torch.as_tensor(scale))


def _from_schema(
    conv_input: Tensor, filter: Tensor, bias: Tensor, side_input: Tensor | None, conv_number: float,
    conv_tensor: Tensor | None, side_number: float, side_tensor: Tensor | None, strides: Sequence[int],
    padding: str | None, pads: Sequence[int], dilations: Sequence[int], groups: int, activation_mode: str,
    leakyrelu_alpha: float, data_format: str, filter_format: str, tf32: bool, device: str | None,
) -> tuple[dict[str, Any], Options, str | None]:  # fmt: skip
    """The arguments of `traced`, from those of the schema."""
    operands = {
        "conv_input": conv_input,
        "filter": filter,
        "bias": bias,
        "conv_input_scale": conv_number if conv_tensor is None else conv_tensor,
        "side_input": side_input,
        "side_input_scale": side_number if side_tensor is None else side_tensor,
    }
    pairs = tuple(zip(pads[::2], pads[1::2], strict=False))
    rest = groups, activation_mode, leakyrelu_alpha, data_format, filter_format, tf32
    return operands, Options(tuple(strides), padding or pairs, tuple(dilations), *rest), device


def _run(*arguments: Any) -> Any:
    return dispatch.run(*_from_schema(*arguments))


def _fake(*arguments: Any) -> Any:
    operands, options, _ = _from_schema(*arguments)
    # The other operands do not affect the shape, and which are used can depend on a tensor's value.
    shaping = signature({name: operands[name] for name in ("conv_input", "filter")})
    problem, batch = check(shaping, options)
    return operands["conv_input"].new_empty(problem.output_shape(batch))


_SCHEMA = """(Tensor conv_input, Tensor filter, Tensor bias, Tensor? side_input, float conv_number,
    Tensor? conv_tensor, float side_number, Tensor? side_tensor, int[] strides, str? padding, int[] pads,
    int[] dilations, int groups, str activation_mode, float leakyrelu_alpha, str data_format,
    str filter_format, bool tf32, str? device) -> Tensor"""

_operator = torch.library.custom_op(
    "tensorgraft::fused_conv2d_bias_activation", _run, mutates_args=(), schema=_SCHEMA
)
_operator.register_fake(_fake)
