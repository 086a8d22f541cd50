"""FlashAttention-3 for Hopper (sm_90), in Gluon: persistent and warp-specialised, with one block on each SM.

A producer warp loads queries, keys and values with TMA. Two or three consumer warpgroups each take 64 of a
tile's queries, and share the rings of keys and values. A consumer computes one step's softmax while the wgmma
of the previous step's values is in flight, and the consumers take turns to issue their wgmma (ping-pong).

A head's last tile is *partial* if it leaves a consumer with no queries, and then takes less time. Partial
tiles come after all full ones, and even out the last wave.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tensorgraft.backends.cuda.arguments import Heads, Output, Run, Scores, Tactic
from tensorgraft.backends.cuda.kernels.numbers import fma
from tensorgraft.backends.cuda.kernels.shared_memory import as_matrix, barriers, buffers
from tensorgraft.backends.cuda.kernels.softmax import (
    NEVER,
    averaged,
    hide,
    key_range,
    load_mask,
    softmax_step,
    within_head,
)
from tensorgraft.backends.cuda.kernels.staging import accumulator_layout, narrow_pairs
from tensorgraft.backends.cuda.kernels.tiles import await_inputs, finish, load_side, load_vector
from tensorgraft.backends.cuda.kernels.triton_internals import tma_load

ROWS = gl.constexpr(64)  # of one consumer


@gluon.jit
def ring_of(tiles: tma.tensor_descriptor, stages: gl.constexpr, readers: gl.constexpr) -> gl.tuple:
    """Buffers for these tiles, with their `full` and `empty` mbarriers."""
    return buffers(tiles, stages), barriers(stages), barriers(stages, readers)


@gluon.jit
def fill(ring: gl.tuple, slot: gl.tensor, lap: gl.tensor, tiles: tma.tensor_descriptor, at: gl.tuple) -> None:
    """Issue the TMA load of a tile into a slot of a ring, once that is empty."""
    stored, full, empty = ring
    mbarrier.wait(empty.index(slot), (lap & 1) ^ 1)  # a new barrier counts as having ended phase 1
    mbarrier.expect(full.index(slot), tiles.block_type.nbytes)
    tma_load(tiles, [at[0], at[1], at[2], 0], full.index(slot), stored.index(slot))


@gluon.jit
def acquire(ring: gl.tuple, slot: gl.tensor, lap: gl.tensor) -> gl.shared_memory_descriptor:
    """The matrix in a slot, once it has arrived."""
    stored, full, _ = ring
    mbarrier.wait(full.index(slot), lap & 1)
    return as_matrix(stored, slot)


@gluon.jit
def release(ring: gl.tuple, slot: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(slot))


@gluon.jit
def tiles_in_head(x: Heads, scores: Scores, tactic: Tactic) -> gl.tuple:
    """How many are full, and whether one is partial. Under a causal mask the last tile is the slowest."""
    every = (x.queries + tactic.rows - 1) // tactic.rows
    full = every if scores.causal else (x.queries + ROWS - 1) // tactic.rows
    return full, every - full


@gluon.jit
def next_tile(tile: gl.tensor, tiles: gl.tuple) -> gl.tensor:
    """Round robin, except that the blocks with one full tile more miss a turn at the partial ones."""
    full, blocks = tiles[0], gl.num_programs(0)
    ahead = full % blocks
    shift = gl.where(gl.program_id(0) < ahead, blocks - ahead, -ahead)
    return tile + blocks + gl.where((tile >= full - ahead) & (tile < full - ahead + blocks), shift, 0)


@gluon.jit
def locate(x: Heads, scores: Scores, tile: gl.tensor, tiles: gl.tuple, tactic: Tactic) -> gl.tuple:
    """A tile's sequence, head and first query, and its `key_range`."""
    full, _ = tiles_in_head(x, scores, tactic)
    down = full + (full == 0)
    pair, number = tile // down, tile % down
    # Under a causal mask later queries have more keys, so every other wave takes a head's tiles in reverse.
    number = gl.where(pair * down // gl.num_programs(0) % 2 == 0, down - 1 - number, number)
    # Partial tiles start with the last head, whose keys are still in L2.
    pair, number = (
        gl.where(tile < tiles[0], pair, tiles[1] - 1 - tile),
        gl.where(tile < tiles[0], number, full),
    )
    sequence, query = pair // x.heads, number * tactic.rows
    first, dense, end = key_range(scores, sequence, query, x.keys, tactic)
    return sequence, pair % x.heads, query, first, dense, end


@gluon.jit
def produce(x: Heads, scores: Scores, rings: gl.tuple, tiles: gl.tuple, tactic: Tactic) -> None:
    """The producer warp. Each step's keys go before the previous step's values, as they are needed first."""
    queries, keys, values = rings
    tile, lap, step = gl.program_id(0), 0, 0  # `step` counts those of all tiles so far
    while tile < tiles[1]:
        sequence, head, query, first, _, end = locate(x, scores, tile, tiles, tactic)
        shared = head // x.group
        fill(keys, step % tactic.stages, step // tactic.stages, x.key.pointer, (sequence, shared, first))
        for group in gl.static_range(tactic.rows // ROWS):
            fill(queries, group, lap, x.query.pointer, (sequence, head, query + group * ROWS))
        for key in range(first, end, tactic.depth):
            if key + tactic.depth < end:
                at = sequence, shared, key + tactic.depth
                fill(keys, (step + 1) % tactic.stages, (step + 1) // tactic.stages, x.key.pointer, at)
            fill(
                values, step % tactic.stages, step // tactic.stages, x.value.pointer, (sequence, shared, key)
            )
            step += 1
        tile, lap = next_tile(tile, tiles), lap + 1


@gluon.jit
def await_turn(group: gl.constexpr, turns: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    mbarrier.wait(turns.index(group), (step & 1) ^ (1 if group == 0 else 0))


@gluon.jit
def start_scores(
    group: gl.constexpr, queries: gl.shared_memory_descriptor, ring: gl.tuple,
    turns: gl.shared_memory_descriptor, step: gl.tensor, tactic: Tactic,
) -> hopper.warpgroup_mma_accumulator:  # fmt: skip
    """Wait for this warpgroup's turn, and issue the wgmma of its queries and one step's keys."""
    keys = acquire(ring, step % tactic.stages, step // tactic.stages)
    await_turn(group, turns, step)
    score = gl.zeros((ROWS, tactic.depth), gl.float32, accumulator_layout(tactic.depth, 16))
    return hopper.warpgroup_mma(queries, keys.permute((1, 0)), score, use_acc=False, is_async=True)


@gluon.jit
def pass_turn(group: gl.constexpr, turns: gl.shared_memory_descriptor, tactic: Tactic) -> None:
    mbarrier.arrive(turns.index((group + 1) % (tactic.rows // ROWS)))


@gluon.jit
def start_values(
    weights: gl.tensor, total: gl.tensor, ring: gl.tuple, step: gl.tensor, tactic: Tactic
) -> hopper.warpgroup_mma_accumulator:
    """Issue the wgmma that adds one step's values, with its weights in registers."""
    values = acquire(ring, step % tactic.stages, step // tactic.stages)
    return hopper.warpgroup_mma(weights, values, total, is_async=True)


@gluon.jit
def weigh(
    x: Heads, scores: Scores, score: gl.tensor, mask: gl.tensor, place: gl.tuple, key: gl.tensor,
    offset: gl.tensor, dense: gl.tensor, highest: gl.tensor, weight: gl.tensor, tactic: Tactic,
) -> gl.tuple:  # fmt: skip
    """`softmax_step` on masked scores. Only steps that reach `dense` can have hidden keys."""
    if scores.mask is not None:
        score = fma(score, scores.scale, mask)
    if (x.ragged or scores.causal or scores.bits is not None) and key + tactic.depth > dense:
        score = hide(scores, score, place, key, offset, offset < x.keys - key)
    return softmax_step(scores, score, highest, weight)


@gluon.jit
def pack_pairs(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round adjacent columns into one word. As 16-bit values, a loop would repack them at every turn."""
    low, high = gl.split(weights.reshape((weights.shape[0], weights.shape[1] // 2, 2)))
    code: gl.constexpr = (
        "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    )
    return gl.inline_asm_elementwise(code, "=r,f,f", [low, high], gl.int32, is_pure=True, pack=1)


@gluon.jit
def as_operand(words: gl.tensor, dtype: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    low, high = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (gl.int16, gl.int16), is_pure=True, pack=1
    )
    weights = gl.join(low, high).reshape((words.shape[0], 2 * words.shape[1])).to(dtype, bitcast=True)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, layout, 2), assert_trivial=True)


@gluon.jit
def by_row(values: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, layout), assert_trivial=True)


@gluon.jit
def channels_of(x: Heads, head: gl.tensor, tactic: Tactic) -> gl.tensor:
    layout: gl.constexpr = accumulator_layout(tactic.columns, 16)
    return head * x.value_depth + gl.arange(0, tactic.columns, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def store_tile(
    x: Heads, out: Output, result: gl.tensor, vectors: gl.tuple, sequence: gl.tensor, head: gl.tensor,
    first_query: gl.tensor, tactic: Tactic,
) -> None:  # fmt: skip
    """Apply the epilogue in the accumulator's layout, and store rows of 16 bytes to a thread."""
    query = first_query + gl.arange(0, ROWS, gl.SliceLayout(1, result.type.layout))[:, None]
    row, exists, channel = sequence * x.queries + query, query < x.queries, channels_of(x, head, tactic)
    value = finish(
        out, result, load_side(out, row, channel, exists, True), vectors, row, channel, exists, tactic
    )
    dtype: gl.constexpr = out.pointer.dtype.element_ty
    each: gl.constexpr = 128 // dtype.primitive_bitwidth
    across: gl.constexpr = tactic.columns // each
    layout: gl.constexpr = gl.BlockedLayout([1, each], [32 // across, across], [4, 1], [1, 0])
    query = first_query + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    lane = gl.arange(0, tactic.columns, gl.SliceLayout(0, layout))[None, :]
    channel = head * x.value_depth + lane
    inside = within_head(x, head, lane, query < x.queries, tactic) & (channel < out.width)
    at = out.pointer + ((sequence * x.queries + query) * out.pitch + channel)
    gl.store(at, gl.convert_layout(narrow_pairs(value, dtype), layout), inside)


@gluon.jit
def attend(
    group: gl.constexpr, x: Heads, scores: Scores, out: Output, rings: gl.tuple,
    turns: gl.shared_memory_descriptor, queries: gl.shared_memory_descriptor, located: gl.tuple,
    step: gl.tensor, tactic: Tactic,
) -> gl.tensor:  # fmt: skip
    """A consumer's part of one tile. Returns the next tile's first step."""
    query_ring, keys, values = rings
    wide: gl.constexpr = accumulator_layout(tactic.depth, 16)  # of the scores
    narrow: gl.constexpr = accumulator_layout(tactic.columns, 16)
    dtype: gl.constexpr = x.value.pointer.dtype
    offset = gl.arange(0, tactic.depth, gl.SliceLayout(0, wide))[None, :]
    sequence, head, first_query, first, dense, end = located
    first_query += group * ROWS
    place = sequence, head, first_query + gl.arange(0, ROWS, gl.SliceLayout(1, wide))[:, None]
    highest = gl.full((ROWS,), NEVER, gl.float32, gl.SliceLayout(1, wide))
    weight, total = gl.zeros_like(highest), gl.zeros((ROWS, tactic.columns), gl.float32, narrow)

    pending = start_scores(group, queries, keys, turns, step, tactic)
    pass_turn(group, turns, tactic)
    mask = load_mask(x, scores, place, first + offset, offset < x.keys - first if x.ragged else offset >= 0)
    score = hopper.warpgroup_mma_wait(0, deps=(pending,))
    release(keys, step % tactic.stages)
    highest, weight, exact, _ = weigh(
        x, scores, score, mask, place, first, offset, dense, highest, weight, tactic
    )
    words = pack_pairs(exact, dtype)

    for key in range(first + tactic.depth, end, tactic.depth):
        weights = as_operand(words, dtype, narrow)
        pending = start_scores(group, queries, keys, turns, step + 1, tactic)
        adding = start_values(weights, total, values, step, tactic)
        pass_turn(group, turns, tactic)
        mask = load_mask(x, scores, place, key + offset, offset < x.keys - key if x.ragged else offset >= 0)
        score = hopper.warpgroup_mma_wait(1, deps=(pending,))
        release(keys, (step + 1) % tactic.stages)
        highest, weight, exact, fade = weigh(
            x, scores, score, mask, place, key, offset, dense, highest, weight, tactic
        )
        # This returns at once. Its branch stops ptxas from moving the next wait above the softmax.
        acquire(values, step % tactic.stages, step // tactic.stages)
        total, weights = hopper.warpgroup_mma_wait(0, deps=(adding, weights))
        release(values, step % tactic.stages)
        total *= by_row(fade, narrow)[:, None]
        words = pack_pairs(exact, dtype)
        step += 1

    release(query_ring, group)
    weights = as_operand(words, dtype, narrow)
    adding = start_values(weights, total, values, step, tactic)
    vectors = ()  # type: tuple[gl.tensor, ...]
    for index in gl.static_range(len(out.epilogue.vectors)):
        vectors += (load_vector(out, out.epilogue.vectors[index], channels_of(x, head, tactic)),)
    total, weights = hopper.warpgroup_mma_wait(0, deps=(adding, weights))
    release(values, step % tactic.stages)
    store_tile(
        x, out, averaged(scores, total, by_row(weight, narrow)), vectors, sequence, head, first_query, tactic
    )
    return step + 1


@gluon.jit
def sit_out(
    group: gl.constexpr, rings: gl.tuple, turns: gl.shared_memory_descriptor, located: gl.tuple,
    step: gl.tensor, tactic: Tactic,
) -> gl.tensor:  # fmt: skip
    """As `attend`, for a consumer with no queries: it only keeps the mbarriers in step."""
    query_ring, keys, values = rings
    release(query_ring, group)
    for _ in range(located[3], located[5], tactic.depth):
        slot, lap = step % tactic.stages, step // tactic.stages
        await_turn(group, turns, step)
        pass_turn(group, turns, tactic)
        acquire(keys, slot, lap)
        release(keys, slot)
        acquire(values, slot, lap)
        release(values, slot)
        step += 1
    return step


@gluon.jit
def consume(
    group: gl.constexpr, x: Heads, scores: Scores, out: Output, rings: gl.tuple,
    turns: gl.shared_memory_descriptor, tiles: gl.tuple, tactic: Tactic,
) -> None:  # fmt: skip
    """A consumer warpgroup."""
    tile, lap, step = gl.program_id(0), 0, 0
    while tile < tiles[1]:
        located = locate(x, scores, tile, tiles, tactic)
        queries = acquire(rings[0], group, lap)
        # Triton 3.6 crashes on a branch that it finds dead only later, so fixed sizes are tested first.
        if group == 0 or (group * ROWS < x.queries and located[2] + group * ROWS < x.queries):
            step = attend(group, x, scores, out, rings, turns, queries, located, step, tactic)
        else:
            step = sit_out(group, rings, turns, located, step, tactic)
        tile, lap = next_tile(tile, tiles), lap + 1


@gluon.jit
def tma_attention(
    x: Heads, scores: Scores, out: Output, sequences: gl.tensor, tactic: Tactic, run: Run
) -> None:
    groups: gl.constexpr = tactic.rows // ROWS
    heads = sequences * run.batch * x.heads
    full, partial = tiles_in_head(x, scores, tactic)
    tiles = heads * full, heads * (full + partial)  # the full ones, and all
    keys, values = (
        ring_of(x.key.pointer, tactic.stages, groups),
        ring_of(x.value.pointer, tactic.stages, groups),
    )
    rings, turns = (ring_of(x.query.pointer, groups, 1), keys, values), barriers(groups)
    hopper.fence_async_shared()
    await_inputs(run)
    if groups == 2:
        gl.warp_specialize(
            [
                (consume, (0, x, scores, out, rings, turns, tiles, tactic)),
                (consume, (1, x, scores, out, rings, turns, tiles, tactic)),
                (produce, (x, scores, rings, tiles, tactic)),
            ],
            [4, 1],  # warps and registers of all but the first
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (0, x, scores, out, rings, turns, tiles, tactic)),
                (consume, (1, x, scores, out, rings, turns, tiles, tactic)),
                (consume, (2, x, scores, out, rings, turns, tiles, tactic)),
                (produce, (x, scores, rings, tiles, tactic)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
