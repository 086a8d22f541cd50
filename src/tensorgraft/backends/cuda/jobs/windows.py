"""Pools and depthwise convolutions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorgraft.backends.cuda.arguments import (
    Image,
    Output,
    Packed,
    Rows,
    Tactic,
    value_of,
)
from tensorgraft.backends.cuda.codegen import epilogue
from tensorgraft.backends.cuda.codegen.function import per_channel
from tensorgraft.backends.cuda.jobs import cost, geometry, weights
from tensorgraft.backends.cuda.jobs.job import Grid, Job, next_power_of_2
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.cuda.targets import Target
from tensorgraft.backends.scales import Affine, accumulator_decoding, decoding, stored_zero
from tensorgraft.ir.layer import Conv, Pool
from tensorgraft.ir.tensor import FLOAT8, FLOAT8_MAX, INT8
from tensorgraft.shapes.dim import (
    Values,
    ceil_divide,
    fixed,
    product,
)


class WindowArguments(NamedTuple):
    x: Image
    padding: Packed  # what each channel stores outside the image
    weights: Rows | None  # of a depthwise convolution
    kind: str
    count_padding: bool
    out: Output


@dataclass(frozen=True, eq=False, kw_only=True)
class SlidingWindow(Job):
    arguments: WindowArguments
    width: int
    taps: int

    def tactics(self, target: Target) -> list[Tactic]:
        itemsize, taps = self.arguments.x.pointer.dtype.itemsize, self.taps
        run_sizes = (4, 8) if itemsize == 1 else (4, 8, 16)
        runs = {min(run_bytes // itemsize, next_power_of_2(self.width)) for run_bytes in run_sizes}
        lines = (1, 2, 4, 7) if taps <= 49 else (1,)
        most = 64 if itemsize == 1 and taps <= 25 else 32  # results for each thread
        return [Tactic(128, run, depth) for run in sorted(runs) for depth in lines if run * depth <= most]

    def grid(self, tactic: Tactic) -> Grid:
        x = self.arguments.x
        pixels = ceil_divide(value_of(x.down.steps), tactic.depth) * value_of(x.across.steps)
        return Grid(self.rows * pixels * -(-self.width // tactic.columns), tactic.rows, 1)

    def estimate(self, tactic: Tactic, at: Values, target: Target) -> float:
        x = self.arguments.x
        lines = min(tactic.depth * x.down.size, (tactic.depth - 1) * x.down.stride + x.down.size)
        taps = self.taps
        block = cost.window(tactic, x.pointer.dtype.itemsize, lines * taps // x.down.size + taps, taps)
        return self.microseconds(block, tactic, at, target)


def depthwise(storage: Storage, conv: Conv) -> SlidingWindow:
    packed = weights.pack_depthwise(conv, conv.weight)
    pitch = packed.array.shape[1]
    return _windows(
        storage,
        conv,
        "depthwise",
        Rows(packed, pitch, pitch),
        accumulator_decoding(conv, storage.program.tensors[conv.input]),
    )


def pool(storage: Storage, layer: Pool) -> SlidingWindow:
    decode = decoding(storage.program.tensors[layer.input])
    # The kernel takes the zero point off a mean itself, as padding counts in some means and not others.
    return _windows(storage, layer, layer.kind, None, decode if layer.kind == "max" else Affine(decode.scale))


def _windows(
    storage: Storage, layer: Conv | Pool, kind: str, packed: Rows | None, result: Affine
) -> SlidingWindow:
    source, output = (storage.program.tensors[name] for name in (layer.input, layer.output))
    padding = stored_zero(source)
    if kind == "max":
        padding = np.full(source.features, {INT8: -128, FLOAT8: -FLOAT8_MAX}.get(source.dtype, -np.inf))
    steps = layer.window.over(output)
    x = geometry.image(storage, layer.input, layer.window, steps[1:-1])
    # The last few lines of a tile may lie below the output, and their windows below the input.
    x = x._replace(down=x.down._replace(overhangs=True))
    count_padding = isinstance(layer, Pool) and layer.count_padding
    out = epilogue.output(storage, layer, result)
    return SlidingWindow(
        kernel="windows.window",
        storage=storage,
        layers=(layer,),
        arguments=WindowArguments(
            x, per_channel(padding.astype(source.dtype)), packed, kind, count_padding, out
        ),
        rows=product(steps[:-3]),
        workload=lambda at: f"{kind} {geometry.outline(storage, layer, at)}",
        width=fixed(storage.width(layer.output)),
        taps=layer.window.taps,
    )
