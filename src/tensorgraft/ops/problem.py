"""Validating a fused convolution's arguments, and reducing them to a hashable problem descriptor."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tensorgraft.errors import InputError
from tensorgraft.ir.layer import Window
from tensorgraft.ops import layouts
from tensorgraft.ops.epilogue import ACTIVATIONS
from tensorgraft.ops.layouts import VECTOR, Layout
from tensorgraft.runtime.inputs import Shape
from tensorgraft.validation import require_choice

T = TypeVar("T")
Pair = tuple[int, int]
# Each operand's name, shape and type, in any library's terms. A scale that is a number has no type.
Signature = tuple[tuple[str, Shape, Any], ...]

_FLOATS = "float32", "float16", "bfloat16"
_LONGEST_INT8_SUM = 2**31 // 128**2 - 1


class Options(NamedTuple):
    """The arguments that are not operands, unchecked."""

    strides: Any
    padding: Any
    dilations: Any
    groups: Any
    activation_mode: Any
    leakyrelu_alpha: Any
    data_format: Any
    filter_format: Any
    tf32: Any


@dataclass(frozen=True)
class Problem:
    """A convolution of one image, which is the key of its cached plans. Shapes are NHWC and OHWI."""

    dtype: str
    input: Shape
    filter: Shape
    output: Shape
    window: Window
    groups: int
    data_layout: Layout
    filter_layout: Layout
    parameters: tuple[tuple[str, Shape, str], ...]  # the bias and the scales, as `Parameter` takes them
    side: bool
    activation: str
    slope: float
    tf32: bool

    def output_shape(self, batch: int) -> Shape:
        return self.data_layout.shape((batch, *self.output[1:]))


def signature(operands: Mapping[str, Any]) -> Signature:
    return tuple([
        (name, (), None) if isinstance(value, float) else (name, value.shape, value.dtype)
        for name, value in operands.items()
    ])  # fmt: skip


def check(operands: Signature, options: Options) -> tuple[Problem, int]:
    """Validate the arguments. Returns the problem and the batch size."""
    shapes = {name: tuple(shape) for name, shape, _ in operands}
    types = {name: str(dtype).removeprefix("torch.") for name, _, dtype in operands if dtype is not None}
    data = _choice("data_format", options.data_format, layouts.DATA)
    filters = _choice("filter_format", options.filter_format, layouts.FILTERS)
    require_choice("activation_mode", options.activation_mode, ACTIVATIONS)
    if not isinstance(options.leakyrelu_alpha, numbers.Real):
        raise InputError(f"leakyrelu_alpha is {options.leakyrelu_alpha!r}; it must be a number.")
    dtype = _common_type(types)
    batch, height, width, channels = _plain("conv_input", shapes["conv_input"], dtype, data)
    weight = _plain("filter", shapes["filter"], dtype, filters)
    _check_filter(weight, channels, options.groups, dtype, data)
    window, steps = _window((height, width), (weight[1], weight[2]), options, data)
    problem = Problem(
        dtype=dtype,
        input=(1, height, width, channels),
        filter=weight,
        output=(1, *steps, weight[0]),
        window=window,
        groups=int(options.groups),
        data_layout=data,
        filter_layout=filters,
        parameters=tuple(
            _parameter(name, shapes[name], types.get(name), weight[0])
            for name in ("bias", "conv_input_scale", "side_input_scale")
            if name in shapes
        ),
        side="side_input" in shapes,
        activation=options.activation_mode,
        slope=float(options.leakyrelu_alpha),
        tf32=bool(options.tf32) and dtype == "float32",
    )
    if problem.side and shapes["side_input"] != problem.output_shape(batch):
        raise InputError(
            f"side_input has shape {shapes['side_input']}; it must have the output's, "
            f"{problem.output_shape(batch)}."
        )
    if 0 in problem.input + problem.filter and 0 not in problem.output_shape(batch):
        raise InputError(
            f"conv_input has shape {shapes['conv_input']} and filter {shapes['filter']}. "
            "Either may be empty only when the output is."
        )
    return problem, batch


def _choice(argument: str, value: Any, choices: Mapping[str, T]) -> T:
    require_choice(argument, value, choices)
    return choices[value]


def _common_type(types: Mapping[str, str]) -> str:
    dtype = types["conv_input"]
    if dtype not in (*_FLOATS, "int8"):
        raise InputError(f"conv_input has type {dtype}. Convert it to {', '.join(_FLOATS)} or int8.")
    for name in ("filter", "side_input"):
        if types.get(name, dtype) != dtype:
            raise InputError(f"{name} has type {types[name]} and conv_input {dtype}. Convert one of them.")
    return dtype


def _plain(name: str, shape: Shape, dtype: str, layout: Layout) -> Shape:
    if layout.vectorised and dtype != "int8":
        raise InputError(f"{name} has type {dtype}, but {layout.name} is for int8. Use another format.")
    if len(shape) != len(layout.order):
        raise InputError(f"{name} has shape {shape}; in {layout.name} it must have {len(layout.order)} axes.")
    if layout.vectorised and shape[-1] != VECTOR:
        raise InputError(f"{name} has shape {shape}; in {layout.name} its last axis must be {VECTOR} long.")
    return layout.plain(shape)


def _check_filter(weight: Shape, channels: int, groups: Any, dtype: str, data: Layout) -> None:
    outputs, height, width, depth = weight
    if not _is_integer(groups, 1) or outputs % groups:
        raise InputError(f"groups is {groups!r}; it must divide the filter's {outputs} output channels.")
    if channels != depth * groups:
        raise InputError(
            f"conv_input has {channels} channels, but a filter of depth {depth} with groups={groups} takes "
            f"{depth * groups}. Check groups, data_format and filter_format."
        )
    if data.vectorised and outputs % VECTOR:
        raise InputError(f"filter has {outputs} output channels; {data.name} needs a multiple of {VECTOR}.")
    if dtype == "int8" and height * width * depth > _LONGEST_INT8_SUM:
        raise InputError(
            f"filter has {height * width * depth} weights for each output, and a sum of more than "
            f"{_LONGEST_INT8_SUM} can overflow int32. Use a float type."
        )


def _parameter(name: str, shape: Shape, dtype: str | None, channels: int) -> tuple[str, Shape, str]:
    if shape != (channels,) and (shape or name == "bias"):
        expected = f"({channels},)" if name == "bias" else f"() or ({channels},)"
        raise InputError(f"{name} has shape {shape}; for {channels} output channels it must be {expected}.")
    if dtype is None:
        return name, (), "float32"
    if dtype not in _FLOATS:
        raise InputError(f"{name} has type {dtype}. Convert it to float32.")
    return name, shape or (1,), dtype


def _window(extents: Pair, size: Pair, options: Options, data: Layout) -> tuple[Window, Pair]:
    """The window, and the output's height and width."""
    stride = _spatial("strides", options.strides, data)
    dilation = _spatial("dilations", options.dilations, data)
    pads, steps = [], []
    for i in (0, 1):
        extent, reach = extents[i], (size[i] - 1) * dilation[i] + 1
        if options.padding == "SAME":
            steps.append((extent + stride[i] - 1) // stride[i])
            total = max(0, (steps[i] - 1) * stride[i] + reach - extent)
            pads.append((total // 2, total - total // 2))
        else:
            pads.append(_explicit_padding(options.padding, data)[i])
            if reach > extent + sum(pads[i]):
                raise InputError(
                    f"The filter spans {reach} pixels {('down', 'across')[i]}, and the padded input only "
                    f"{extent + sum(pads[i])}. Use more padding, or check data_format and filter_format."
                )
            steps.append((extent + sum(pads[i]) - reach) // stride[i] + 1)
    before, after = zip(*pads, strict=True)
    return Window(size, stride, dilation, before, after), (steps[0], steps[1])


def _spatial(argument: str, values: Any, data: Layout) -> Pair:
    if isinstance(values, tuple) and len(values) == 4 and all(_is_integer(value, 1) for value in values):
        batch, down, across, channels = (int(values[axis]) for axis in data.order[:4])
        if batch == channels == 1:
            return down, across
    raise InputError(
        f"{argument} is {values!r}; it must be 4 positive integers in {data.name[:4]} order, "
        "with 1 for N and C."
    )


def _explicit_padding(padding: Any, data: Layout) -> list[Pair]:
    """The explicit padding: (top, bottom), then (left, right)."""
    if padding == "VALID":
        return [(0, 0), (0, 0)]
    if isinstance(padding, tuple) and len(padding) == 4 and all(map(_is_padding, padding)):
        batch, *space, channels = (padding[axis] for axis in data.order[:4])
        if batch == channels == (0, 0):
            return [(int(before), int(after)) for before, after in space]
    raise InputError(
        f"padding is {padding!r}; it must be 'SAME', 'VALID', or 4 pairs of sizes (before, after) in "
        f"{data.name[:4]} order, with (0, 0) for N and C."
    )


def _is_padding(pair: Any) -> bool:
    return isinstance(pair, tuple) and len(pair) == 2 and all(_is_integer(size, 0) for size in pair)


def _is_integer(value: Any, least: int) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= least
