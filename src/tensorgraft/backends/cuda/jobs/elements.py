"""Jobs that need no tensor core: pointwise layers, copies, pools and depthwise convolutions."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorgraft.backends.cuda import epilogue
from tensorgraft.backends.cuda.arguments import Rows, Tactic
from tensorgraft.backends.cuda.jobs import cost, geometry, weights
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.layers.layer import Conv, Copy, Layer, Pointwise, Pool, Window
from tensorgraft.layers.tensor import INT8


@dataclass(frozen=True, eq=False, kw_only=True)
class Streaming(Job):
    """A job whose time goes on moving its tensors."""

    choices: tuple[Tactic, ...]
    pitch: int
    traffic: int  # bytes at batch 1
    taps: int

    def tactics(self, target: Target) -> list[Tactic]:
        return list(self.choices)

    def tiles_across(self, tactic: Tactic) -> int:
        return -(-self.pitch // tactic.columns)

    def estimate(self, tactic: Tactic, batch: int, target: Target) -> float:
        elements, threads = tactic.rows * tactic.columns, 32 * tactic.warps
        block = cost.Block(
            cost.BLOCK + elements * (3 + self.taps) / 50,
            20 * elements / threads,
            threads,
            32 + 2 * elements // threads,
            0,
        )
        return cost.microseconds(block, self.blocks(tactic, batch), self.traffic * batch, target)


def pointwise(storage: Storage, layer: Pointwise | Copy) -> Streaming:
    out, tensors = epilogue.output(storage, layer), storage.program.tensors
    tensor = tensors[layer.output]
    sources = ", ".join(f"{tensors[name].dtype} {tensors[name].shape[1:]}" for name in layer.reads)
    order = f" by {layer.order}" if isinstance(layer, Copy) else ""
    shape = f"{sources} > {tensor.dtype} {tensor.shape[1:]}{order}"
    if cells := storage.cells.get(layer.output):
        reader = cells.reader.window
        window = Window(reader.stride, reader.stride, before=reader.before)
        down, across = geometry.axes(storage, window, tensor.image[1:3], (cells.height, cells.width))
        choices = [Tactic(rows, 16) for rows in (128, 256)]
        return _job(storage, layer, "elements.space_to_depth", (down, across, out), f"cells {shape}", choices)
    choices = _tiles(storage, layer, fixed_width=isinstance(out.pitch, int))
    return _job(storage, layer, "elements.pointwise", (out,), f"pointwise {shape}", choices)


def depthwise(storage: Storage, conv: Conv) -> Streaming:
    packed = epilogue.per_channel(conv.weight.reshape(len(conv.weight), -1).T)
    return _window(
        storage, conv, "depthwise", Rows(packed, packed.array.shape[1]), weights.to_real(storage, conv)
    )


def pool(storage: Storage, layer: Pool) -> Streaming:
    tensors, window = storage.program.tensors, layer.window
    source, decode = tensors[layer.input], epilogue.decoding(tensors[layer.input])
    if window.padded or window.size != source.image[1:3] or tensors[layer.output].image[1:3] != (1, 1):
        # The kernel takes the zero point off a mean itself, as padding counts in some means and not others.
        return _window(
            storage, layer, layer.kind, None, decode if layer.kind == "max" else epilogue.Affine(decode.scale)
        )
    arguments = (
        storage.rows(layer.input),
        storage.size(window.taps),
        layer.kind,
        epilogue.output(storage, layer, decode),
    )
    # One tactic alone, since the order of a float sum depends on it.
    columns = min(_power_above(storage.pitch(layer.output)), 128 // source.dtype.itemsize)
    tactic = Tactic(1, columns, depth=8192 // source.dtype.itemsize // columns, warps=4)
    shape = f"global {layer.kind} {geometry.outline(storage, layer)}"
    return _job(storage, layer, "windows.global_pool", arguments, shape, [tactic], window.taps)


def _window(
    storage: Storage, layer: Conv | Pool, kind: str, packed: Rows | None, result: epilogue.Affine
) -> Streaming:
    source, taps = storage.program.tensors[layer.input], layer.window.taps
    padding = source.encoding.zero if source.encoding else np.zeros(source.channels)
    if kind == "max":
        padding = np.full(source.channels, -128 if source.dtype == INT8 else -np.inf)
    arguments = (
        geometry.image(storage, layer),
        epilogue.per_channel(padding.astype(source.dtype)),
        packed,
        kind,
        isinstance(layer, Pool) and layer.count_padding,
        epilogue.output(storage, layer, result),
    )
    unrolled = taps if taps <= 9 else min(layer.window.size[1], 9)
    choices = [tactic._replace(depth=unrolled) for tactic in _tiles(storage, layer, fixed_width=True)]
    return _job(
        storage,
        layer,
        "windows.window",
        arguments,
        f"{kind} {geometry.outline(storage, layer)}",
        choices,
        taps,
    )


def _power_above(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _tiles(storage: Storage, layer: Layer, fixed_width: bool) -> list[Tactic]:
    """Tiles as wide as a row, or as a divisor of it, that give each thread 8, 16 or 32 elements."""
    pitch = storage.pitch(layer.output)
    widths = {min(_power_above(pitch), 128), min(max(pitch & -pitch, 16), _power_above(pitch), 128)}
    return [
        Tactic(elements // width, width)
        for width in sorted(widths if fixed_width else {32})
        for elements in (1024, 2048, 4096)
    ]


def _job(
    storage: Storage,
    layer: Layer,
    kernel: str,
    arguments: tuple[Any, ...],
    shape: str,
    choices: list[Tactic],
    taps: int = 1,
) -> Streaming:
    return Streaming(
        kernel=kernel,
        layers=(layer,),
        arguments=arguments,
        rows=storage.size(storage.row_count(layer.output)),
        images=storage.program.tensors[layer.output].image[0],
        shape=shape,
        choices=tuple(choices),
        pitch=storage.pitch(layer.output),
        traffic=sum(storage.nbytes(name) for name in (*layer.reads, layer.output)),
        taps=taps,
    )
