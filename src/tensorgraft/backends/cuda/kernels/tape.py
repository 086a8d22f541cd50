"""Playing a `Tape` of weights into a ring of shared memory, a step to a slot. For Gluon kernels.

One warp plays it for all the groups of a block. An `early` tactic has a slot for every step, and plays the
tape once. A *turn* is a slot's number and the phase of its barriers.
"""

from typing import Any, NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tensorgraft.backends.cuda.arguments import Tactic, Tape
from tensorgraft.backends.cuda.kernels.shared import barriers, buffers, fetch, following, reinterpret


class Ring(NamedTuple):
    blocks: Any
    filled: Any  # a barrier for each slot, and a last one for the vectors
    emptied: Any
    vectors: Any  # as blocks
    table: Any  # the same memory, as rows of 64 floats


class Tiles(NamedTuple):
    """All the work. A block takes the tile of its own number, and every so-manyth after it."""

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
def make_ring(tape: Tape, tactic: Tactic) -> Ring:
    slot_blocks: gl.constexpr = max(tactic.depth * tactic.columns // 4096, tape.each)
    blocks, vectors = buffers(tape.blocks, tactic.stages * slot_blocks), buffers(tape.blocks, tape.vectors)
    table = reinterpret(vectors, gl.float32, (16 * tape.vectors, 64), gl.SwizzledSharedLayout(1, 1, 1, [0]))
    filled, emptied = barriers(tactic.stages + 1), barriers(tactic.stages, tactic.rows // 64)
    return Ring(blocks, filled, emptied, vectors, table)


@gluon.jit
def await_vectors(ring: Ring, tactic: Tactic) -> None:
    mbarrier.wait(ring.filled.index(tactic.stages), 0)


@gluon.jit
def take(ring: Ring, turn: gl.tuple, tactic: Tactic) -> gl.tensor:
    """Wait for a step's weights, and give the number of their first block."""
    slot, phase = turn
    mbarrier.wait(ring.filled.index(slot), 0 if tactic.early else phase)
    return slot * (ring.blocks.shape[0] // tactic.stages)


@gluon.jit
def release(ring: Ring, turn: gl.tuple, tactic: Tactic) -> gl.tuple:
    """Give up a slot, and return the next turn."""
    slot, phase = turn
    if not tactic.early:
        mbarrier.arrive(ring.emptied.index(slot))
    return following(slot, phase, tactic)


@gluon.jit
def fill(
    tape: Tape, first: gl.tensor, length: gl.constexpr, runs: gl.constexpr, pitch: gl.constexpr, ring: Ring,
    turn: gl.tuple, tactic: Tactic,
) -> gl.tuple:  # fmt: skip
    """Fill a slot with so many runs of blocks, interleaved. On the tape they are `pitch` apart."""
    slot, phase = turn
    mbarrier.wait(ring.emptied.index(slot), phase)
    mbarrier.expect(ring.filled.index(slot), runs * length * tape.blocks.block_type.nbytes)
    for block in gl.static_range(runs * length):
        source = first + (tape.vectors + block % runs * pitch + block // runs)
        room = ring.blocks.index(slot * (ring.blocks.shape[0] // tactic.stages) + block)
        fetch(tape.blocks, [source * tape.blocks.block_shape[0], 0], ring.filled.index(slot), room)
    return following(slot, phase, tactic)


@gluon.jit
def play(tape: Tape, pieces: gl.constexpr, ring: Ring, tiles: Tiles, tactic: Tactic) -> None:
    """`pieces` is the depth of the first convolution. No kernel writes weights, so this waits for none."""
    arrival = ring.filled.index(tactic.stages)
    mbarrier.expect(arrival, tape.vectors * tape.blocks.block_type.nbytes)
    for block in range(tape.vectors):
        fetch(tape.blocks, [block * tape.blocks.block_shape[0], 0], arrival, ring.vectors.index(block))
    length: gl.constexpr = tactic.depth // 64
    runs: gl.constexpr = tactic.columns // 64
    turn = gl.to_tensor(0), gl.to_tensor(1)  # a new barrier counts as having ended phase 1
    end = gl.program_id(0) + 1 if tactic.early else tiles.total
    for number in range(gl.program_id(0), end, gl.num_programs(0)):
        start = tile_corner(tiles, number, tactic)[1] // 64 * pieces
        for piece in range(0, pieces, length):
            turn = fill(tape, start + piece, length, runs, pieces, ring, turn, tactic)
        if tape.steps > 0:
            for step in range(tape.steps):
                turn = fill(tape, runs * pieces + step * tape.each, tape.each, 1, 0, ring, turn, tactic)
