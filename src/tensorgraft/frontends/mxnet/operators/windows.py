"""Operators on images: convolutions, pools and resampling."""

import math

import numpy as np
import onnx_ir as ir

from tensorgraft.frontends.mxnet.operators.table import Call, converts

_LAYOUTS = ("NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC")
_LOWEST = float(np.finfo(np.float32).min)


@converts("Convolution", "Convolution_v1", weighted=True)
def convolution(call: Call) -> ir.Value:
    window = _window(call)
    (filters,), (groups,) = call.sizes("num_filter", 1), call.sizes("num_group", 1)
    x, weight, *bias = call.weighted(filters)
    kernel = window["kernel_shape"]
    call.require_shape(weight, filters, *((*kernel, None) if _channels_last(call) else (None, *kernel)))
    y = call.add("Conv", _enter(call, x), _enter(call, weight), *bias, group=groups, **window)
    return _leave(call, y)


@converts("Deconvolution", weighted=True)
def deconvolution(call: Call) -> ir.Value:
    window = _window(call)
    (filters,), (groups,) = call.sizes("num_filter", 1), call.sizes("num_group", 1)
    x, weight, *bias = call.weighted(filters, no_bias=True)
    call.choice("layout", _LAYOUTS[:3], "NCHW")
    call.require_shape(weight, None, filters // groups, *window["kernel_shape"])
    if any(call.integers("target_shape")):
        raise call.refusal("target_shape", "pad and adj in its place")
    extra = call.sizes("adj", len(window["strides"]), least=0)
    return call.add("ConvTranspose", x, weight, *bias, group=groups, output_padding=extra, **window)


@converts("Pooling", "Pooling_v1")
def pooling(call: Call) -> ir.Value:
    kind = call.choice("pool_type", ("max", "avg", "sum"), "max")
    counts_padding = call.flag("count_include_pad", True)
    call.ignore("p_value")
    x = _enter(call, call.x)
    if call.flag("global_pool"):
        call.ignore("kernel", "stride", "pad", "pooling_convention")
        y = call.add("GlobalMaxPool" if kind == "max" else "GlobalAveragePool", x)
        if kind == "sum":
            y = call.add(
                "Mul", y, call.add("Cast", call.add("ReduceProd", call.dims(x, 2)), to=ir.DataType.FLOAT)
            )
        return _leave(call, y)

    kernel, stride, pad = _geometry(call)
    full = call.choice("pooling_convention", ("valid", "full"), "valid") == "full"
    overhang = [(step - 1) * full for step in stride]
    # MXNet keeps a last window that starts beyond the image. ONNX drops it, or refuses the padding.
    if kind == "sum" or any(p + over >= k for k, p, over in zip(kernel, pad, overhang, strict=True)):
        return _leave(call, _pool_padded(call, x, kind, counts_padding, overhang))
    window = {"kernel_shape": kernel, "strides": stride, "pads": pad * 2, "ceil_mode": int(any(overhang))}
    if kind == "max":
        return _leave(call, call.add("MaxPool", x, **window))
    return _leave(call, call.add("AveragePool", x, count_include_pad=int(counts_padding), **window))


def _pool_padded(call: Call, x: ir.Value, kind: str, counts_padding: bool, overhang: list[int]) -> ir.Value:
    kernel, stride, pad = _geometry(call)

    def padded(value: ir.Value, fill: float, beyond: float) -> ir.Value:
        value = call.add("Pad", value, [0, 0, *pad] * 2, fill)
        return call.add("Pad", value, [0] * (len(pad) + 4) + overhang, beyond)

    if kind == "max":
        return call.add("MaxPool", padded(x, _LOWEST, _LOWEST), kernel_shape=kernel, strides=stride)
    mean = call.add("AveragePool", padded(x, 0.0, 0.0), kernel_shape=kernel, strides=stride)
    if kind == "sum":
        return call.add("Mul", mean, float(math.prod(kernel)))
    image = call.add("Expand", 1.0, call.add("Concat", [1, 1], call.dims(x, 2), axis=0))
    counted = padded(image, float(counts_padding), 0.0)
    share = call.add("AveragePool", counted, kernel_shape=kernel, strides=stride)
    return call.add("Div", mean, call.add("Max", share, 1 / math.prod(kernel)))  # an empty window gives 0


@converts("_contrib_AdaptiveAvgPooling2D")
def adaptive_pooling(call: Call) -> ir.Value:
    if set(call.integers("output_size")) - {1}:
        raise call.refusal("output_size", "only 1")
    return call.add("GlobalAveragePool", call.x)


@converts("UpSampling")
def upsampling(call: Call) -> ir.Value:
    call.choice("sample_type", ("nearest",))
    call.ignore("num_filter", "num_args", "multi_input_mode")
    if len(call.inputs) > 1:
        raise call.refusal("num_args", "one input")
    scales = [1.0, 1.0, *call.sizes("scale", 1) * 2]
    return call.add(
        "Resize", call.x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


@converts("_contrib_BilinearResize2D")
def bilinear_resize(call: Call) -> ir.Value:
    like = call.choice("mode", ("size", "like"), "size") == "like"
    x, *others = call.operands(1 + like)
    size: ir.Value | list[int] = [*call.sizes("height", 1), *call.sizes("width", 1)]
    if like:
        size = call.dims(others[0], 2)
    elif call.has("scale_height") or call.has("scale_width"):
        raise call.error("resizes by a scale; tensorgraft takes height and width, or mode='like'")
    call.ignore("scale_height", "scale_width")
    corners = "align_corners" if call.flag("align_corners", True) else "half_pixel"
    shape = call.add("Concat", call.dims(x, 0, 2), size, axis=0)
    return call.add("Resize", x, None, None, shape, mode="linear", coordinate_transformation_mode=corners)


def _geometry(call: Call) -> tuple[list[int], list[int], list[int]]:
    rank = len(call.integers("kernel"))
    if not 1 <= rank <= 3:
        raise call.refusal("kernel", "1 to 3 sizes")
    return call.sizes("kernel", rank), call.sizes("stride", rank), call.sizes("pad", rank, least=0)


def _window(call: Call) -> dict[str, list[int]]:
    kernel, stride, pad = _geometry(call)
    dilations = call.sizes("dilate", len(kernel))
    return {"kernel_shape": kernel, "strides": stride, "pads": pad * 2, "dilations": dilations}


def _channels_last(call: Call) -> int:
    """The axis of the channels if they are last, and otherwise 0."""
    layout = call.choice("layout", _LAYOUTS, "NCHW")
    return len(layout) - 1 if layout.endswith("C") else 0


def _enter(call: Call, x: ir.Value) -> ir.Value:
    last = _channels_last(call)
    return call.add("Transpose", x, perm=[0, last, *range(1, last)]) if last else x


def _leave(call: Call, y: ir.Value) -> ir.Value:
    last = _channels_last(call)
    return call.add("Transpose", y, perm=[0, *range(2, last + 1), 1]) if last else y
