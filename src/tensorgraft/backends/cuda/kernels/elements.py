"""Kernels that are an epilogue alone: arithmetic, conversion and data movement."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Axis, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.division import pixel_of
from tensorgraft.backends.cuda.kernels.numbers import narrow
from tensorgraft.backends.cuda.kernels.tiles import (
    await_inputs,
    await_rows,
    block_places,
    evaluate,
    first_row,
    load_vectors,
    write,
)


@triton.jit
def pointwise(out: Output, rows: tl.tensor, tactic: Tactic, run: Run) -> None:
    row, channel, _ = block_places(out, rows, tactic, run)
    vectors = load_vectors(out, channel, tactic)
    rows = await_rows(out, rows * run.batch, run)
    if out.packing is not None and first_row(out, tactic, run) >= rows:
        return
    write(
        out,
        tl.zeros((tactic.rows, tactic.columns), tl.float32),
        vectors,
        row,
        channel[None, :],
        row < rows,
        tactic,
    )


@triton.jit
def indexed(out: Output, rows: tl.tensor, tactic: Tactic, run: Run) -> None:
    """The generated function gives the value in the output's own type, or in float32 for a narrower float."""
    row, channel, exists = block_places(out, rows, tactic, run)
    channel = channel[None, :]
    mask = exists & (channel < out.channels)
    await_inputs(run)
    value = out.epilogue.function(
        0.0, 0.0, out.epilogue.vectors, out.epilogue.operands, row, channel, mask, exists
    )
    value = tl.where(mask, value, tl.zeros_like(value))
    if value.dtype == tl.float32:
        value = narrow(value, out.pointer.dtype.element_ty, out.tf32)
    tile = value.to(out.pointer.dtype.element_ty)
    tl.store(out.pointer + (row * out.pitch + channel), tile, exists & (channel < out.width))


@triton.jit
def space_to_depth(
    down: Axis, across: Axis, padding: tl.tensor, out: Output, rows: tl.tensor, tactic: Tactic, run: Run
) -> None:
    """Compute an image, pad it, and store each cell of `stride` by `stride` pixels as one row."""
    cell, lane, exists = block_places(out, rows, tactic, run)
    # Cells run along the last axis, so that neighbouring threads read neighbouring pixels.
    cell, lane, exists = tl.trans(cell), lane[:, None], tl.trans(exists)
    channel, pixel = lane % out.channels, lane // out.channels
    image, line, column = pixel_of(cell, down, across)
    y = line * down.stride - down.before + pixel // across.stride
    x = column * across.stride - across.before + pixel % across.stride
    row = (image * down.extent + y) * across.extent + x
    inside = exists & (pixel < down.stride * across.stride)
    inside = inside & (y.to(tl.uint32) < down.extent) & (x.to(tl.uint32) < across.extent)
    vectors = [tl.load(vector + channel) for vector in out.epilogue.vectors]
    outside = tl.load(padding + channel)
    await_inputs(run)
    value = tl.where(inside, evaluate(out.epilogue, 0.0, 0.0, vectors, row, channel, inside), outside)
    tile = narrow(value, out.pointer.dtype.element_ty, out.tf32)
    tl.store(out.pointer + (cell * out.pitch + lane), tile, exists & (lane < out.width))
