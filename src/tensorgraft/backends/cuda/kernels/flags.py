"""Setting and reading the flags of `codegen.non_finite`. Generated epilogues call these."""

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads

from tensorgraft.backends.cuda.kernels.numbers import INTERPRETING

PITCH = tl.constexpr(4)  # a flag is a row of one int32, padded to 16 bytes


@triton.constexpr_function
def assembly(count: int) -> str:
    """`flag_non_finite` for a thread's `count` values. If their sum is finite, one branch skips the rest.

    In Triton, that would take a reduction over the block, and more than twice the registers.
    """
    values, indices, flags, size = range(count, 2 * count), range(2 * count, 3 * count), 3 * count, 4 * count
    lines = ["{ .reg .pred finite; .reg .f32 sum; .reg .u32 word; .reg .u64 at;", f"mov.f32 sum, ${count};"]
    lines += [f"add.f32 sum, sum, ${value};" for value in values[1:]]
    lines += ["testp.finite.f32 finite, sum; @finite bra end;"]
    for value, index in zip(values, indices, strict=True):
        lines += [
            f"testp.finite.f32 finite, ${value}; @finite bra after{value};",
            f"div.u32 word, ${index}, ${size}; mad.wide.u32 at, word, 16, ${flags};",
            f"not.b32 word, ${index}; st.global.u32 [at], word; after{value}:",
        ]
    return "\n".join([*lines, "end:", *(f"mov.u32 ${output}, 0;" for output in range(count)), "}"])


@triton.constexpr_function
def constraints(count: int) -> str:
    return ",".join(kind for kind in ("=r", "f", "r", "l", "r") for _ in range(count))


@triton.jit
def is_non_finite(value: tl.tensor) -> tl.tensor:
    return value - value != 0


@triton.jit
def flag_non_finite(value: tl.tensor, flags: tl.tensor, index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Where `value` is not finite, set the flag of sample `index // size` to `~index`, which is never 0."""
    value, index = tl.broadcast(value, index)
    if INTERPRETING:
        tl.store(flags + index // size * PITCH, -1 - index, is_non_finite(value))
    else:
        count: tl.constexpr = min(max(value.numel // num_threads(), 1), 32)
        operands = value, index, flags.to(tl.int64), tl.cast(size, tl.int32)
        tl.inline_asm_elementwise(assembly(count), constraints(count), operands, tl.int32, False, count)
    return value


@triton.jit
def read_flag(flags: tl.tensor, sample: tl.tensor, exists: tl.tensor) -> tl.tensor:
    sample, exists = tl.broadcast(sample, exists)
    return tl.load(flags + sample * PITCH, exists, 0)


@triton.jit
def points_at_non_finite(
    flags: tl.tensor, sample: tl.tensor, exists: tl.tensor, source: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """Whether a flag holds the offset of a non-finite value among its sample's `size` in `source`."""
    offset = -1 - read_flag(flags, sample, exists)
    inside = (offset >= sample * size) & (offset < (sample + 1) * size)
    return is_non_finite(tl.load(source + offset, exists & inside, 0.0).to(tl.float32))
