"""A layer's window, as kernels take it."""

from tensorgraft.backends.cuda.arguments import Axis, Image, reciprocal
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.ir.layer import Conv, Pool, Window
from tensorgraft.shapes.dim import (
    Dims,
    Values,
    at_most,
    shape_at,
)

_STILL = Axis(
    extent=1,
    steps=1,
    before=0,
    after=0,
    reciprocal=reciprocal(1),
    size=1,
    stride=1,
    dilation=1,
    overhangs=False,
)


def axes(storage: Storage, window: Window, extents: Dims, steps: Dims) -> list[Axis]:
    result = []
    for i, size in enumerate(window.size):
        stride, dilation, before, after = (
            window.stride[i],
            window.dilation[i],
            window.before[i],
            window.after[i],
        )
        last = (steps[i] - 1) * stride + (size - 1) * dilation - before
        overhangs = before > 0 or not at_most(last + 1, extents[i])
        extent, count, before_, after_ = map(storage.size, (extents[i], steps[i], before, after))
        result.append(
            Axis(extent, count, before_, after_, reciprocal(steps[i]), size, stride, dilation, overhangs)
        )
    return result


def image(storage: Storage, name: str, window: Window, steps: Dims) -> Image:
    *deep, down, across = axes(storage, window, window.over(storage.program.tensors[name])[1:-1], steps)
    if cells := storage.space_to_depth.get(name):
        plain = axes(storage, Window(cells.window), (cells.height, cells.width), steps[-2:])
        down, across = (axis._replace(overhangs=False) for axis in plain)
    return Image(*storage.rows(name), deep[0] if deep else None, down, across, direct=False)


def gemm_image(storage: Storage, name: str, window: Window, steps: Dims) -> Image:
    """As `image`. A plain GEMM gets no spatial sizes, so that one kernel serves them all."""
    if window == Window() and steps == storage.program.tensors[name].image[1:3]:
        return Image(*storage.rows(name), None, _STILL, _STILL, direct=True)
    return image(storage, name, window, steps)


def outline(storage: Storage, layer: Conv | Pool, at: Values) -> str:
    """The layer's part of `Job.workload`."""
    source, result = (storage.program.tensors[name] for name in (layer.input, layer.output))
    window = layer.window
    sizes = [
        *(shape_at(window.over(tensor)[1:], at) for tensor in (source, result)),
        window.size,
        window.stride,
    ]
    before, after, size, stride = ("x".join(map(str, numbers)) for numbers in sizes)
    reads = f" +{len(layer.reads) - 1}" if len(layer.reads) > 1 else ""
    dilated = f" dilated {'x'.join(map(str, window.dilation))}" if window.dilated else ""
    return f"{source.dtype} {before} > {result.dtype} {after} window {size}/{stride}{dilated}{reads}"
