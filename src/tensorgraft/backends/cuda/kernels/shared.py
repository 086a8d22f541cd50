"""Shared memory, its barriers and the copy engine that fills it. For Gluon kernels."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tensorgraft.backends.cuda.arguments import Tactic

# Triton 3.6 has the second names.
fetch = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
send = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
Shared = gl.shared_memory_descriptor
reinterpret = getattr(Shared, "reinterpret", None) or Shared._reinterpret


@gluon.jit
def barriers(count: gl.constexpr, arrivals: gl.constexpr = 1) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(count):
        mbarrier.init(made.index(index), count=arrivals)
    return made


@gluon.jit
def buffers(tiles: tma.tensor_descriptor, count: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        tiles.dtype, [count, tiles.block_shape[0], tiles.block_shape[1]], tiles.layout
    )


@gluon.jit
def following(slot: gl.tensor, phase: gl.tensor, tactic: Tactic) -> tuple[gl.tensor, ...]:
    """The next slot of a ring, and the phase of its barriers."""
    wraps = slot == tactic.stages - 1
    return gl.where(wraps, 0, slot + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def drain() -> None:
    """Wait until every result has left shared memory."""
    tma.store_wait(0)
