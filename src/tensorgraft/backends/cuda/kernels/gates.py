"""Squeeze-and-excitation: the global average pool, and the two small GEMMs with the scaling."""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Filter, Image, Output, Rows, Run, Tactic
from tensorgraft.backends.cuda.kernels.gemm import implicit_gemm, load_weights, zeros
from tensorgraft.backends.cuda.kernels.numbers import multiply_add, multiply_each, narrow
from tensorgraft.backends.cuda.kernels.tiles import (
    await_inputs,
    block_number,
    finish,
    load_side,
    load_vectors,
    store,
    write,
)


@triton.jit
def sum_pixels(
    x: Rows,
    pixels: tl.tensor,
    divides: tl.constexpr,
    out: Output,
    images: tl.tensor,
    tactic: Tactic,
    run: Run,
) -> None:
    """A block sums some int8 channels of one image, `tactic.depth` pixels a turn in each of its rows."""
    across: tl.constexpr = (out.channels + tactic.columns - 1) // tactic.columns
    image = block_number(run) // across
    consecutive = block_number(run) % across * tactic.columns + tl.arange(0, tactic.columns)
    channel, lane = consecutive[None, :], tl.arange(0, tactic.rows)[:, None]
    at = x.pointer + ((image * pixels + lane) * x.pitch + channel)
    sums = tl.zeros(at.shape, tl.int32)
    await_inputs(run)
    for first in range(0, pixels, tactic.rows * tactic.depth):
        values = ()  # type: tuple[tl.tensor, ...]
        for part in tl.static_range(0, tactic.rows * tactic.depth, tactic.rows):
            inside = (lane < pixels - first - part) & (channel < x.width)
            values += (tl.load(at + first * x.pitch + part * x.pitch, inside, 0),)
        for part in tl.static_range(tactic.depth):
            sums = multiply_each(values[part], tl.full(at.shape, 1, tl.int8), sums)
    row = image + tl.zeros((1, 1), tl.int32)
    result = tl.sum(sums, 0)[None, :].to(tl.float32)
    if divides:
        result *= 1.0 / pixels
    write(out, result, load_vectors(out, consecutive, tactic), row, channel, row >= 0, tactic)


@triton.jit
def gated(
    x: Image, first: Filter, hidden: Output, second: Filter, gate: Output, product: Tactic, out: Output,
    pixels: tl.tensor, images: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """Two GEMMs of one row per image, and the pointwise layer that reads the second's output as its gate.

    A block takes a tile of one image, and first computes the gate for the tile's channels. `product` is the
    tile of the first GEMM.
    """
    across: tl.constexpr = (out.channels + tactic.columns - 1) // tactic.columns
    down = (pixels + tactic.rows - 1) // tactic.rows
    block = block_number(run)
    image, consecutive = (
        block // (across * down),
        block % across * tactic.columns + tl.arange(0, tactic.columns),
    )
    pixel = block // across % down * tactic.rows + tl.arange(0, tactic.rows)[:, None]
    row, channel, exists = image * pixels + pixel, consecutive[None, :], pixel < pixels
    line, inner = image + tl.arange(0, product.rows)[:, None], tl.arange(0, product.columns)
    real = inner[None, :] < first.channels
    filters = load_weights(second, consecutive, channel < second.channels, 0, product.columns)
    hidden_vectors, gate_vectors = (
        load_vectors(hidden, inner, tactic),
        load_vectors(gate, consecutive, tactic),
    )
    await_inputs(run)
    side = load_side(out, row, channel, exists, True)

    result = implicit_gemm(x, first, 0, image, image + 1, inner, real, product)
    result = finish(hidden, result, 0.0, hidden_vectors, line, inner[None, :], line == image, tactic)
    operand = narrow(tl.where(real, result, 0.0), filters.dtype, False)
    result = multiply_add(operand, filters, zeros(second, product.rows, tactic.columns), False)
    vectors = load_vectors(out, consecutive, tactic)
    # Blocks that share a part of the gate all store the same values.
    write(gate, result.to(tl.float32), gate_vectors, line, channel, line == image, tactic)
    tl.debug_barrier()
    tile = finish(
        out, tl.zeros((tactic.rows, tactic.columns), tl.float32), side, vectors, row, channel, exists, tactic
    )
    store(out, tile, row, channel, exists & (channel < out.width), tactic)
