"""The producer of the warp-specialised convolution: it loads a `WeightStream` by TMA into a ring buffer.

One warp feeds all the consumer warpgroups of a block, one K step to each stage. A `preload` tactic has a
stage for every step, and loads the stream only once. A pipeline `state` is a stage and its mbarrier phase.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tensorgraft.backends.cuda.arguments import Tactic, WeightStream
from tensorgraft.backends.cuda.kernels.shared_memory import barriers, buffers, next_stage
from tensorgraft.backends.cuda.kernels.triton_internals import reinterpret, tma_load


class Ring(NamedTuple):
    blocks: Any
    full: Any  # a barrier for each slot, and a last one for the vectors
    empty: Any
    vectors: Any  # as blocks
    table: Any  # the same memory, as rows of 64 floats


class Tiles(NamedTuple):
    """All the output tiles. Block b takes tiles b, b + gridDim, b + 2 * gridDim and so on."""

    total: Any
    across: Any
    backwards: Any
    rows: Any


@gluon.jit
def tile_corner(tiles: Tiles, number: gl.tensor, tactic: Tactic) -> tuple[gl.tensor, ...]:
    """A tile's first row and channel. One that does not exist lies after the last row."""
    tile = gl.where(tiles.backwards != 0, tiles.total - 1 - number, number)
    row = gl.where(number < tiles.total, tile // tiles.across * tactic.rows, tiles.rows)
    return row, tile % tiles.across * tactic.columns


@gluon.jit
def make_ring(stream: WeightStream, tactic: Tactic) -> Ring:
    slot_blocks: gl.constexpr = max(tactic.depth * tactic.columns // 4096, stream.each)
    blocks, vectors = (
        buffers(stream.blocks, tactic.stages * slot_blocks),
        buffers(stream.blocks, stream.vectors),
    )
    table = reinterpret(vectors, gl.float32, (16 * stream.vectors, 64), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full, empty = barriers(tactic.stages + 1), barriers(tactic.stages, tactic.rows // 64)
    return Ring(blocks, full, empty, vectors, table)


@gluon.jit
def await_vectors(ring: Ring, tactic: Tactic) -> None:
    mbarrier.wait(ring.full.index(tactic.stages), 0)


@gluon.jit
def acquire(ring: Ring, state: gl.tuple, tactic: Tactic) -> gl.tensor:
    """Wait until a stage is full, and return the index of its first block."""
    slot, phase = state
    mbarrier.wait(ring.full.index(slot), 0 if tactic.preload else phase)
    return slot * (ring.blocks.shape[0] // tactic.stages)


@gluon.jit
def release(ring: Ring, state: gl.tuple, tactic: Tactic) -> gl.tuple:
    """Mark a stage as empty, and return the next pipeline state."""
    slot, phase = state
    if not tactic.preload:
        mbarrier.arrive(ring.empty.index(slot))
    return next_stage(slot, phase, tactic)


@gluon.jit
def fill(
    stream: WeightStream, first: gl.tensor, length: gl.constexpr, runs: gl.constexpr, pitch: gl.constexpr,
    ring: Ring, state: gl.tuple, tactic: Tactic,
) -> gl.tuple:  # fmt: skip
    """Load `runs` runs of `length` blocks into a stage, interleaved. They lie `pitch` apart in the stream."""
    slot, phase = state
    mbarrier.wait(ring.empty.index(slot), phase)
    mbarrier.expect(ring.full.index(slot), runs * length * stream.blocks.block_type.nbytes)
    for block in gl.static_range(runs * length):
        source = first + (stream.vectors + block % runs * pitch + block // runs)
        buffer = ring.blocks.index(slot * (ring.blocks.shape[0] // tactic.stages) + block)
        tma_load(stream.blocks, [source * stream.blocks.block_shape[0], 0], ring.full.index(slot), buffer)
    return next_stage(slot, phase, tactic)


@gluon.jit
def produce(stream: WeightStream, fragments: gl.constexpr, ring: Ring, tiles: Tiles, tactic: Tactic) -> None:
    """`fragments` is the first convolution's K. Weights are constant, so no earlier kernel is awaited."""
    arrival = ring.full.index(tactic.stages)
    mbarrier.expect(arrival, stream.vectors * stream.blocks.block_type.nbytes)
    for block in range(stream.vectors):
        tma_load(stream.blocks, [block * stream.blocks.block_shape[0], 0], arrival, ring.vectors.index(block))
    length: gl.constexpr = tactic.depth // 64
    runs: gl.constexpr = tactic.columns // 64
    state = gl.to_tensor(0), gl.to_tensor(1)  # a new barrier counts as having ended phase 1
    end = gl.program_id(0) + 1 if tactic.preload else tiles.total
    for number in range(gl.program_id(0), end, gl.num_programs(0)):
        start = tile_corner(tiles, number, tactic)[1] // 64 * fragments
        for fragment in range(0, fragments, length):
            state = fill(stream, start + fragment, length, runs, fragments, ring, state, tactic)
        if stream.steps > 0:
            for step in range(stream.steps):
                state = fill(
                    stream, runs * fragments + step * stream.each, stream.each, 1, 0, ring, state, tactic
                )
