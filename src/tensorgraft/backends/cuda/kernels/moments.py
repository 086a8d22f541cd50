"""The mean and the variance over each image's pixels and each group of channels, in one read.

`partial_moments` takes them for each channel in each chunk of pixels, and `merged_moments` combines those by
the parallel formula of Chan et al. Neither subtracts sums of raw squares, so a large mean cancels nothing.
Where a block can hold a whole group in registers, `normalised_group` does both and normalises it too.
"""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Chunks, Formula, Output, Run, Tactic
from tensorgraft.backends.cuda.kernels.numbers import fma
from tensorgraft.backends.cuda.kernels.tiles import await_inputs, block_number, evaluate, load_vectors, write


@triton.jit
def pixels_in(chunks: Chunks, chunk: tl.tensor) -> tl.tensor:
    """With a free number of pixels, the last chunks may be empty."""
    return tl.maximum(tl.minimum(chunks.pixels - chunk * chunks.length, chunks.length), 0)


@triton.jit
def partial_moments(x: Formula, chunks: Chunks, images: tl.tensor, tactic: Tactic, run: Run) -> None:
    """It sums the differences from the chunk's first pixel, `tactic.depth` tiles in each turn."""
    across: tl.constexpr = (chunks.channels + tactic.columns - 1) // tactic.columns
    block = block_number(run)
    image, chunk = block // across // chunks.parts, block // across % chunks.parts
    channel = block % across * tactic.columns + tl.arange(0, tactic.columns)[None, :]
    lane = tl.arange(0, tactic.rows)[:, None]
    start, count = image * chunks.pixels + chunk * chunks.length, pixels_in(chunks, chunk)
    real = channel < chunks.channels
    vectors = [tl.load(vector + channel) for vector in x.vectors]
    sums = tl.zeros((tactic.rows, tactic.columns), tl.float32)
    squares = tl.zeros((tactic.rows, tactic.columns), tl.float32)
    await_inputs(run)
    pivot = evaluate(x, 0.0, 0.0, vectors, start + tl.zeros_like(lane), channel, real & (count > 0))
    origin = evaluate(x, 0.0, 0.0, vectors, start, channel, real & (count > 0))  # the same, in one row
    for first in range(0, count, tactic.rows * tactic.depth):
        for part in tl.static_range(tactic.depth):
            place = first + part * tactic.rows + lane
            mask = (place < count) & real
            difference = tl.where(
                mask, evaluate(x, 0.0, 0.0, vectors, start + place, channel, mask) - pivot, 0.0
            )
            sums += difference
            squares = fma(difference, difference, squares)
    total, total_square = tl.split(tl.sum(tl.join(sums, squares), 0, keep_dims=True))
    shift = total / tl.maximum(count, 1)
    at = (image * chunks.channels + channel) * chunks.parts + chunk
    tl.store(chunks.means + at, origin + shift, real)
    tl.store(chunks.squares + at, total_square - total * shift, real)


@triton.jit
def merged_moments(
    chunks: Chunks, size: tl.constexpr, divisor: tl.tensor, mean: Output, spread: Output, groups: tl.tensor,
    tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """Each row of the tile is a group of `size` channels. `tactic.depth` holds all its partial results."""
    across: tl.constexpr = (max(mean.width, spread.width) + size - 1) // size
    number = block_number(run) * tactic.rows + tl.arange(0, tactic.rows)[:, None]
    image, first, exists = number // across, number % across * size, number < groups * run.batch
    lane = tl.arange(0, tactic.depth)[None, :]
    at = (image * chunks.channels + first) * chunks.parts + lane
    mask = exists & (first < chunks.channels) & (lane < size * chunks.parts)
    counts = tl.where(mask, pixels_in(chunks, lane % chunks.parts), 0).to(tl.float32)
    await_inputs(run)
    means, squares = tl.load(chunks.means + at, mask, 0.0), tl.load(chunks.squares + at, mask, 0.0)
    centre = tl.sum(means * counts, 1)[:, None] / (chunks.pixels * 1.0 * size)
    deviation = tl.where(counts > 0, means - centre, 0.0)
    total = tl.sum(fma(deviation * deviation, counts, squares), 1)[:, None] / divisor
    within = tl.arange(0, tactic.columns)[None, :]
    write_moments(mean, spread, centre, total, image, first + within, exists & (within < size), tactic)


@triton.jit
def write_moments(
    mean: Output, spread: Output, centre: tl.tensor, total: tl.tensor, image: tl.tensor, channel: tl.tensor,
    exists: tl.tensor, tactic: Tactic,
) -> None:  # fmt: skip
    """Give each channel its group's values."""
    write(mean, tl.broadcast_to(centre, channel.shape), mean.epilogue.vectors, image, channel, exists, tactic)
    write(
        spread, tl.broadcast_to(total, channel.shape), spread.epilogue.vectors, image, channel, exists, tactic
    )


@triton.jit
def normalised_group(
    x: Formula, pixels: tl.constexpr, size: tl.constexpr, divisor: tl.constexpr, mean: Output, spread: Output,
    out: Output, images: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """A block for each image and group of `size` channels. The epilogue of `out` loads the moments back."""
    groups: tl.constexpr = out.channels // size
    block = block_number(run)
    image, consecutive = block // groups, block % groups * size + tl.arange(0, tactic.columns)
    pixel, channel = tl.arange(0, tactic.rows)[:, None], consecutive[None, :]
    row, real = image * pixels + pixel, tl.arange(0, tactic.columns)[None, :] < size
    inside = (pixel < pixels) & real
    decoding = [tl.load(vector + channel) for vector in x.vectors]
    vectors = load_vectors(out, consecutive, tactic)
    await_inputs(run)
    values = tl.where(inside, evaluate(x, 0.0, 0.0, decoding, row, channel, inside), 0.0)
    centre = tl.sum(values) / (pixels * size)
    deviation = tl.where(inside, values - centre, 0.0)
    total = tl.sum(deviation * deviation) / divisor
    write_moments(mean, spread, centre, total, image, channel, real, tactic)
    tl.debug_barrier()
    write(out, tl.zeros_like(values), vectors, row, channel, inside, tactic)
