"""Allocating mbarriers and TMA buffers in shared memory, and stepping through a ring. For Gluon."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tensorgraft.backends.cuda.arguments import Tactic


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr = 1) -> gl.shared_memory_descriptor:
    """Allocate only mbarriers that a partition uses.

    Triton gives an unused one's memory to a later buffer. The SM still holds its state, and writes that over
    the buffer when the kernel is preempted, as it is whenever processes share the GPU.
    """
    made = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(made.index(index), count=arrivals)
    return made


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.jit
def buffers(tiles: tma.tensor_descriptor, count: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(tiles.dtype, _stacked(count, tiles.block_shape), tiles.layout)


@gluon.jit
def as_matrix(stack: gl.shared_memory_descriptor, slot: gl.tensor) -> gl.shared_memory_descriptor:
    """One of the `buffers`, without its leading axes of length 1."""
    tile = stack.index(slot)
    if len(stack.shape) > 3:
        tile = tile.reshape([stack.shape[len(stack.shape) - 2], stack.shape[len(stack.shape) - 1]])
    return tile


@gluon.jit
def next_stage(slot: gl.tensor, phase: gl.tensor, tactic: Tactic) -> tuple[gl.tensor, ...]:
    """The next stage of a ring buffer, and the phase of its mbarriers."""
    wraps = slot == tactic.stages - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def await_tma_stores(latest: gl.constexpr = 0) -> None:
    """Wait until every TMA store but the `latest` few has finished reading shared memory."""
    tma.store_wait(latest)
