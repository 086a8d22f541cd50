"""TopK, NonZero and non-maximum suppression. Their tensors are contiguous.

TopK and NMS give each row to one block. A value and its place make one int64 key, so that no two are equal.
The block bisects for a bound that about `tactic.depth` of the largest keys exceed, compacts those into its
workspace, sorts them by counting, and goes on to the next such chunk only if it needs more.
"""

import triton
import triton.language as tl

from tensorgraft.backends.cuda.arguments import Run, Tactic
from tensorgraft.backends.cuda.kernels.numbers import narrow
from tensorgraft.backends.cuda.kernels.tiles import await_inputs

NO_KEY = tl.constexpr(-(2**62) - 1)  # below every key
PAST_KEYS = tl.constexpr(2**62)  # above every key
LAST_PLACE = tl.constexpr(2**31 - 1)
TILE = tl.constexpr(64)


@triton.jit
def load_keys(source: tl.tuple, first: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    """Keys that sort as the values do, and then by falling place. `flip` is -1 to reverse the values' order.

    Floats at or below `threshold`, unless that is NaN, have no key. Nor has the class `background`.
    """
    pointer, stride, length, flip, threshold, classes, background = source
    place = first + tl.arange(0, lanes)
    wanted = place < length
    stored = tl.load(pointer + place * stride, wanted, 0)
    if pointer.dtype.element_ty == tl.int32:
        order = stored
    else:
        value = stored.to(tl.float32)
        bar = tl.broadcast_to(threshold, value.shape)
        wanted = wanted & ((value > bar) | (bar != bar))
        bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
        order = tl.where(value != value, LAST_PLACE, bits ^ ((bits >> 31) & LAST_PLACE))
    if background >= 0:
        wanted = wanted & (place % classes != background)
    return tl.where(wanted, ((order ^ flip).to(tl.int64) << 31) + (LAST_PLACE - place), NO_KEY)


@triton.jit
def place_of(key: tl.tensor) -> tl.tensor:
    return LAST_PLACE - (key & LAST_PLACE).to(tl.int32)


@triton.jit
def count_keys(source: tl.tuple, low: tl.tensor, below: tl.tensor, lanes: tl.constexpr) -> tl.tensor:
    counts = tl.zeros((lanes,), tl.int32)
    for first in range(0, source[2], lanes):
        keys = load_keys(source, first, lanes)
        counts += ((keys >= low) & (keys < below)).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def next_chunk(
    source: tl.tuple, below: tl.tensor, wanted: tl.tensor, work: tl.tensor, tactic: Tactic
) -> tuple[tl.tensor, tl.tensor]:
    """Sort some of the largest keys under `below` into `work[:tactic.depth]`. Returns how many, and a bound.

    All keys that remain are under that bound, and none do if it is `NO_KEY + 1`.
    """
    least = tl.minimum(wanted, tactic.depth * 3 // 4)
    low, high = tl.cast(NO_KEY + 1, tl.int64), below
    count = count_keys(source, low, below, tactic.columns)
    while count > tactic.depth:
        pivot = (low + high) >> 1
        above = count_keys(source, pivot, below, tactic.columns)
        enough = above >= least
        low, high, count = (
            tl.where(enough, pivot, low),
            tl.where(enough, high, pivot),
            tl.where(enough, above, count),
        )

    unsorted, filled = work + tactic.depth, tl.cast(0, tl.int32)
    tl.debug_barrier()  # other warps may still be reading the last chunk
    for first in range(0, source[2], tactic.columns):
        keys = load_keys(source, first, tactic.columns)
        chosen = ((keys >= low) & (keys < below)).to(tl.int32)
        tl.store(unsorted + (filled + tl.cumsum(chosen, 0) - 1), keys, chosen != 0)
        filled += tl.sum(chosen)
    tl.debug_barrier()

    slot = tl.arange(0, tactic.depth)
    own, larger = tl.load(unsorted + slot, slot < count, NO_KEY), tl.zeros((16, tactic.depth), tl.int32)
    for start in range(0, count, 16):
        other = start + tl.arange(0, 16)[:, None]
        larger += (tl.load(unsorted + other, other < count, NO_KEY) > own[None, :]).to(tl.int32)
    tl.store(work + tl.sum(larger, 0), own, slot < count)
    tl.debug_barrier()
    return count, low


@triton.jit
def top_k(
    x: tl.tensor, values: tl.tensor, indices: tl.tensor, work: tl.tensor, length: tl.tensor, inner: tl.tensor,
    k: tl.tensor, flip: tl.tensor, rows: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """A row has `length` values, `inner` elements apart."""
    row = tl.program_id(0)
    x += row // inner * length * inner + row % inner
    out = row // inner * k * inner + row % inner
    work += row * (2 * tactic.depth)
    no_threshold = tl.cast(-1, tl.int32).to(tl.float32, bitcast=True)
    source = x, inner, length, flip, no_threshold, tl.cast(1, tl.int32), tl.cast(-1, tl.int32)
    done, below = tl.cast(0, tl.int32), tl.cast(PAST_KEYS, tl.int64)
    await_inputs(run)
    while (done < k) & (below > NO_KEY + 1):
        count, below = next_chunk(source, below, k - done, work, tactic)
        slot = tl.arange(0, tactic.depth)
        used = (slot < count) & (done + slot < k)
        place = place_of(tl.load(work + slot, used, 0))
        tl.store(indices + (out + (done + slot) * inner), place.to(tl.int64), used)
        tl.store(values + (out + (done + slot) * inner), tl.load(x + place * inner, used), used)
        done += count


@triton.jit
def load_corners(boxes: tl.tuple, place: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, ...]:
    """The low and high corners of the candidates' boxes. `sharing` consecutive candidates have one box."""
    pointer, sharing, centred = boxes
    at = pointer + tl.where(mask, place, 0) // sharing * 4
    a, b = tl.load(at).to(tl.float32), tl.load(at + 1).to(tl.float32)
    c, d = tl.load(at + 2).to(tl.float32), tl.load(at + 3).to(tl.float32)
    return (
        tl.where(centred != 0, a - c * 0.5, tl.minimum(a, c)),
        tl.where(centred != 0, b - d * 0.5, tl.minimum(b, d)),
        tl.where(centred != 0, a + c * 0.5, tl.maximum(a, c)),
        tl.where(centred != 0, b + d * 0.5, tl.maximum(b, d)),
    )


@triton.jit
def suppresses(
    boxes: tl.tuple, first: tl.tensor, first_exists: tl.tensor, second: tl.tensor, second_exists: tl.tensor,
    groups: tl.tensor, iou: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Whether each of the `first` candidates, down the rows, overlaps each of the `second` in its group."""
    ax, ay, bx, by = load_corners(boxes, first[:, None], first_exists[:, None])
    cx, cy, dx, dy = load_corners(boxes, second[None, :], second_exists[None, :])
    width, height = tl.minimum(bx, dx) - tl.maximum(ax, cx), tl.minimum(by, dy) - tl.maximum(ay, cy)
    shared = width * height
    ratio = tl.math.div_rn(shared, (bx - ax) * (by - ay) + (dx - cx) * (dy - cy) - shared)
    same = (first % groups)[:, None] == (second % groups)[None, :]
    return first_exists[:, None] & same & (width > 0) & (height > 0) & (ratio > iou)


@triton.jit
def greedy(
    source: tl.tuple, boxes: tl.tuple, groups: tl.tensor, iou: tl.tensor, most: tl.tensor, work: tl.tensor,
    tactic: Tactic,
) -> tl.tensor:  # fmt: skip
    """Greedy NMS, a tile of candidates at a time. Returns how many it kept, whose places end `work`."""
    chosen, lane = work + 2 * tactic.depth, tl.arange(0, TILE)
    kept, below = tl.cast(0, tl.int32), tl.cast(PAST_KEYS, tl.int64)
    while (kept < most) & (below > NO_KEY + 1):
        count, below = next_chunk(source, below, tl.cast(tactic.depth, tl.int32), work, tactic)
        first = tl.cast(0, tl.int32)
        while (first < count) & (kept < most):
            exists = first + lane < count
            place = place_of(tl.load(work + first + lane, exists, LAST_PLACE))
            hits = tl.zeros((TILE, TILE), tl.int32)
            for start in range(0, kept, TILE):
                earlier = tl.load(chosen + start + lane, start + lane < kept, 0).to(tl.int32)
                hits |= suppresses(boxes, earlier, start + lane < kept, place, exists, groups, iou).to(
                    tl.int32
                )
            alive = exists & (tl.max(hits, 0) == 0)
            within = suppresses(boxes, place, alive, place, exists, groups, iou) & (
                lane[:, None] < lane[None, :]
            )
            # After n turns the first n candidates are settled, and the fixed point is the greedy result.
            keep, changed = alive, tl.cast(1, tl.int32)
            while changed != 0:
                survives = alive & (tl.max((within & keep[:, None]).to(tl.int32), 0) == 0)
                changed = tl.max((survives != keep).to(tl.int32))
                keep = survives
            position = kept + tl.cumsum(keep.to(tl.int32), 0) - 1
            tl.store(chosen + position, place.to(tl.int64), keep & (position < most))
            tl.debug_barrier()
            kept = tl.minimum(kept + tl.sum(keep.to(tl.int32)), most)
            first += TILE
    return kept


@triton.jit
def padded_nms(
    boxes: tl.tensor, scores: tl.tensor, most: tl.tensor, iou: tl.tensor, threshold: tl.tensor,
    count: tl.tensor, selected: tl.tensor, counts: tl.tensor, work: tl.tensor, length: tl.tensor,
    classes: tl.tensor, bound: tl.tensor, centred: tl.tensor, rows: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """A block for each image and class."""
    row, one = tl.program_id(0), tl.cast(1, tl.int32)
    work += row * (2 * tactic.depth + bound)
    await_inputs(run)
    valid = tl.minimum(tl.load(count), length).to(tl.int32)
    limit = tl.maximum(tl.minimum(tl.load(most), bound), 0).to(tl.int32)
    source = scores + row * length, one, valid, one - 1, tl.load(threshold).to(tl.float32), one, -one
    own = boxes + row // classes * length * 4, one, centred
    kept = greedy(source, own, one, tl.load(iou).to(tl.float32), limit, work, tactic)
    tl.store(counts + row, kept.to(tl.int64))
    for first in range(0, bound, tactic.depth):
        slot = first + tl.arange(0, tactic.depth)
        at = selected + (row * bound + slot) * 3
        tl.store(at, (row // classes).to(tl.int64), slot < bound)
        tl.store(at + 1, (row % classes).to(tl.int64), slot < bound)
        tl.store(at + 2, tl.load(work + 2 * tactic.depth + slot, slot < kept, 0), slot < bound)


@triton.jit
def store_real(at: tl.tensor, value: tl.tensor, used: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at, narrow(tl.where(used, value, 0.0), at.dtype.element_ty, False), mask)


@triton.jit
def efficient_nms(
    boxes: tl.tensor, scores: tl.tensor, counts: tl.tensor, out_boxes: tl.tensor, out_scores: tl.tensor,
    out_classes: tl.tensor, work: tl.tensor, length: tl.tensor, classes: tl.tensor, sharing: tl.tensor,
    groups: tl.tensor, background: tl.tensor, centred: tl.tensor, sigmoid: tl.tensor, most: tl.tensor,
    threshold: tl.tensor, iou: tl.tensor, rows: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """A block for each image, whose `length` candidates are every anchor with every class."""
    image, one = tl.program_id(0), tl.cast(1, tl.int32)
    work += image * (2 * tactic.depth + most)
    scores += image * length
    own = boxes + image * (length // sharing) * 4, sharing, centred
    await_inputs(run)
    kept = greedy(
        (scores, one, length, one - 1, threshold, classes, background), own, groups, iou, most, work, tactic
    )
    tl.store(counts + image, kept)
    for first in range(0, most, tactic.depth):
        slot = first + tl.arange(0, tactic.depth)
        used, out = slot < kept, image * most + slot
        place = tl.load(work + 2 * tactic.depth + slot, used, 0).to(tl.int32)
        corners = load_corners(own, place, used)
        for index in tl.static_range(4):
            store_real(out_boxes + out * 4 + index, corners[index], used, slot < most)
        score = tl.load(scores + place).to(tl.float32)
        store_real(out_scores + out, tl.where(sigmoid != 0, tl.sigmoid(score), score), used, slot < most)
        tl.store(out_classes + out, place % classes, slot < most)


@triton.jit
def padded_non_zero(
    x: tl.tensor, indices: tl.tensor, count: tl.tensor, shape: tl.tuple, size: tl.tensor, span: tl.tensor,
    rows: tl.tensor, tactic: Tactic, run: Run,
) -> None:  # fmt: skip
    """A block for each `span` elements. Each counts all of the mask `x` itself, which saves a launch."""
    start, lane = tl.program_id(0) * span, tl.arange(0, tactic.columns)
    everywhere, earlier = tl.zeros((tactic.columns,), tl.int32), tl.zeros((tactic.columns,), tl.int32)
    await_inputs(run)
    for first in range(0, size, tactic.columns):
        found = is_set(x, first + lane, size)
        everywhere += found
        earlier += tl.where(first + lane < start, found, 0)
    total, filled = tl.sum(everywhere), tl.sum(earlier)
    if start == 0:
        tl.store(count, total.to(tl.int64))
    end = tl.minimum(start + span, size)
    for first in range(start, end, tactic.columns):
        rest = first + lane
        found, padding = is_set(x, rest, end), (rest >= total) & (rest < end)
        position = filled + tl.cumsum(found, 0) - 1
        for step in tl.static_range(len(shape)):
            row = indices + (len(shape) - 1 - step) * size
            tl.store(row + position, (rest % shape[len(shape) - 1 - step]).to(tl.int64), found != 0)
            tl.store(row + first + lane, 0, padding)
            rest = rest // shape[len(shape) - 1 - step]
        filled += tl.sum(found)


@triton.jit
def is_set(x: tl.tensor, place: tl.tensor, end: tl.tensor) -> tl.tensor:
    return (tl.load(x + place, place < end, 0) != 0).to(tl.int32)
