"""Integer layers equal the layer reference bit for bit, on every instruction set."""

from dataclasses import replace

import numpy as np
import pytest

from tensorgraft.backends.cpu.jobs import choice
from tensorgraft.ir.expression import RESULT, Load, apply
from tensorgraft.ir.layer import Pointwise, Pool, Window
from tensorgraft.ir.tensor import Encoding
from tensorgraft.runtime.cpu import isa
from tensorgraft.shapes.dim import BATCH, Scope
from tests.backends.cpu import programs
from tests.backends.cpu.programs import Builder
from tests.backends.cpu.running import INSTRUCTION_SETS, NAMED, assert_exact, needs_kernels, plan_for, tactics
from tests.backends.cuda import programs as common
from tests.backends.cuda.programs import RELU, window

pytestmark = needs_kernels
everywhere = pytest.mark.parametrize("wanted", INSTRUCTION_SETS)
without_vnni = pytest.mark.parametrize(
    "wanted", [each for each in isa.ALL if each.depth == 2], ids=lambda each: each.name
)
with_winograd = pytest.mark.parametrize(
    "wanted", [each for each in isa.ALL if each.dot16], ids=lambda each: each.name
)
SAME = window(3, before=1)


def check(program, wanted, batch=2):
    plan = plan_for(program, wanted, {BATCH: 1})
    for output in assert_exact(program, plan, programs.inputs(program, {BATCH: batch})):
        assert output.size < 20 or len(np.unique(output)) > 5, "the case should not saturate"
    return plan


def prefer(monkeypatch, tactic):
    monkeypatch.setattr(choice, "cycles", lambda job, _: tactic not in job.tactic)


def stem(b):
    return b.conv(b.input(13, 18, 3), 24, window(7, stride=2, before=3), epilogue=RELU)


def volume(b):
    shape = Window.of((2, 3, 2), stride=(1, 2, 1), dilation=(2, 1, 1), before=(1, 1, 0), after=(0, 1, 1))
    return b.conv(b.input(4, 5, 3, 6), 10, shape)


def weights_that_outgrow_the_cache(b):
    return b.conv(b.input(3, 5, 1030), 128)


def strided_depthwise_with_ragged_channels(b):
    return b.conv(b.input(7, 6, 70), 70, window(3, stride=2, before=1), groups=70, epilogue=RELU)


def dilated_depthwise_wider_than_a_strip(b):
    return b.conv(b.input(5, 170, 8), 8, window((2, 3), dilation=2, before=2), groups=8)


def depthwise_with_a_multiplier(b):
    return b.conv(b.input(4, 5, 6), 12, SAME, groups=6)


def sum_of_two_encodings(b):
    total = apply("Add", Load(b.input(3, 5, 75)), Load(b.input(3, 5, 75)))
    return b.add(Pointwise, (1, 3, 5, 75), epilogue=apply("Max", total, 0))


def global_average(b):
    return b.add(Pool, (1, 1, 1, 70), input=b.input(3, 2, 70), kind="average", whole=True)


CASES = [
    common.product_with_ragged_channels, common.residual_with_ragged_channels, common.product_into_float32,
    common.convolution_with_nothing_square, common.strided_product, common.narrow_groups,
    common.groups_that_never_align, depthwise_with_a_multiplier, stem, volume, weights_that_outgrow_the_cache,
    common.transposed_convolution_with_a_residual, common.transposed_convolution_that_crops_and_leaves_gaps,
    strided_depthwise_with_ragged_channels, dilated_depthwise_wider_than_a_strip,
    common.large_depthwise_window, common.max_pool_of_negative_values, global_average, sum_of_two_encodings,
    common.average_that_counts_padding_but_not_overhang, common.copies_that_move_the_channels,
    common.concatenations_that_have_to_copy,
]  # fmt: skip


@everywhere
@pytest.mark.parametrize("case", CASES)
def test_layer_is_exact(case, wanted):
    check(programs.make(case), wanted)


@pytest.mark.parametrize("taps", [2, 3, 4, 5, 7])
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("wanted", [NAMED["avx512_vnni"], NAMED["avx2"]], ids=lambda each: each.name)
def test_depthwise_outputs_that_share_words_are_exact_in_every_phase(taps, stride, wanted):
    shape = window((2, taps), stride=(1, stride), before=(0, taps // 2))
    check(programs.make(lambda b: b.conv(b.input(2, 31, 19), 19, shape, groups=19)), wanted)


@without_vnni
@pytest.mark.parametrize(("bell", "factors"), [(True, "int8"), (False, "int16")])
def test_bytes_are_multiplied_only_where_few_pairs_could_saturate(wanted, bell, factors):
    plan = check(programs.make(lambda b: b.conv(b.input(3, 5, 301), 21), bell=bell), wanted)
    assert tactics(plan)[0].endswith(factors)


@without_vnni
@pytest.mark.parametrize("inputs", [6, 30, 32, 47])
def test_large_weights_that_are_neighbours_are_paired_with_small_ones(wanted, inputs):
    def case(b):
        weight = b.random.choice(np.int8([-120, 120]), (40, 1, 1, inputs))
        weight[..., np.arange(inputs) % 6 >= 2] //= 15
        return b.sums(b.input(3, 5, 2 * inputs), weight, groups=2)

    assert tactics(check(programs.make(case), wanted))[0].endswith("int8")


@with_winograd
@pytest.mark.parametrize("size", [2, 4])
def test_winograd_is_exact_on_ragged_tiles_and_channels(wanted, size, monkeypatch):
    prefer(monkeypatch, tactic := f"Winograd F({size}, 3)")

    def case(b):
        residual = apply("Add", RESULT, Load(b.input(7, 9, 70)))
        return b.conv(b.input(7, 10, 35), 70, window(3, before=(1, 0), after=1), epilogue=residual)

    assert tactics(check(programs.make(case, bell=False), wanted)) == [tactic]


def extreme_sums(wanted, weight, shape, groups=1):
    """Each sample is at an end of the range, or in a pattern of both. The zero point is at the other end."""
    b, channels = Builder(), weight.shape[-1] * groups
    x = b.input(6, 6, channels)
    b.tensors[x] = replace(
        b.tensors[x], encoding=Encoding(np.ones(channels, np.float32), np.full(channels, -128, np.int32))
    )
    program = b.program(b.sums(x, weight.astype(np.int8), shape, groups))
    down, across, channel = np.indices((6, 6, channels))
    high = [
        down < 0,
        down >= 0,
        channel % 2,
        1 - channel % 2,
        (down + across) % 2,
        (down // 2 + across // 2) % 2,
    ]
    plan = plan_for(program, wanted, {BATCH: 1})
    assert_exact(program, plan, [np.where(high, 127, -128).astype(np.int8)])
    return tactics(plan)[0]


def extreme_weights(*shape):
    """Eight filters: all at either end, and alternating along the channels and along the taps."""
    down, across, channel = np.indices(shape)
    signs = np.array([down >= 0, channel % 2, (down + across) % 2, across % 2], bool)
    return np.concatenate([np.where(signs, 127, -127), np.where(signs, -128, 127)])


@everywhere
def test_extreme_products_do_not_saturate(wanted):
    extreme_sums(wanted, extreme_weights(1, 1, 4099), Window())
    extreme_sums(wanted, extreme_weights(5, 5, 1), window(5, before=2), groups=8)


@without_vnni
def test_pairs_of_weights_on_either_side_of_saturating_are_exact(wanted):
    pairs = [(64, 64), (65, 64), (-64, -64), (-65, -64), (127, 1), (127, 2), (-128, 0), (-128, -1), (0, -128)]
    pairs += [(-128, -128), (127, 127), (127, -128), (127, -127), (1, -128)]
    weight = np.zeros((2, 8 * len(pairs), 2), np.int64)
    weight[0, ::8] = pairs
    weight[1, ::8] = np.roll(pairs, 3, 0)
    assert extreme_sums(wanted, weight.reshape(2, 1, 1, -1), Window()).endswith("int8")


@with_winograd
@pytest.mark.parametrize(("channels", "tactic"), [(227, "F(4, 3)"), (228, "im2col"), (3640, "F(2, 3)")])
def test_winograd_is_used_up_to_the_depth_where_it_would_overflow(wanted, channels, tactic, monkeypatch):
    """128 * 128 * 9 * channels must stay below 2**25 for F(4, 3), and below 2**29 for F(2, 3)."""
    prefer(monkeypatch, "F(4, 3)" if channels < 1000 else "F(2, 3)")
    assert tactic in extreme_sums(wanted, extreme_weights(3, 3, channels), SAME)


@everywhere
def test_results_beyond_int32_saturate_to_their_own_end(wanted):
    b = Builder()
    program = b.program(b.conv(b.input(2, 3, 8), 67, epilogue=apply("Mul", RESULT, 1e12)))
    (output,) = assert_exact(program, plan_for(program, wanted, {}), programs.inputs(program, {BATCH: 1}))
    assert set(output.flat) == {-128, 127}


@everywhere
@pytest.mark.parametrize("usual", [8, 400], ids=["layers", "bands"])
def test_one_plan_serves_every_batch_height_and_width(wanted, usual):
    """It is built for `usual` sizes. Large ones make it chain its layers."""
    scope = Scope()
    height, width = (scope.symbol(name, usual=usual, source=("t0", 1 + n)) for n, name in enumerate("hw"))
    b = Builder()
    x = b.conv(b.input(height, width, 3), 16, window(3, stride=2, before=1), epilogue=RELU)
    x = b.conv(b.pool(x, "max", SAME), 16, window(3, stride=(2, 1), before=1), groups=16)
    program = b.program(b.conv(b.conv(x, 16), 8, SAME))
    plan = plan_for(program, wanted, {BATCH: 1, "h": usual, "w": usual})
    assert any("bands" in tactic for tactic in tactics(plan)) == (usual == 400)
    for batch, h, w in ((1, 1, 1), (3, 2, 37), (1, 150, 5), (8, 9, 10)):
        sizes = {BATCH: batch, "h": h, "w": w}
        assert_exact(program, plan, programs.inputs(program, sizes), sizes)


def random_convolution(b):
    def pick(*choices, count=None):
        chosen = [choices[index] for index in b.random.integers(len(choices), size=count or 1)]
        return tuple(chosen) if count else chosen[0]

    rank, kind = pick(2, 2, 2, 3), pick("dense", "dense", "grouped", "depthwise")
    groups = {"dense": 1, "grouped": pick(2, 3, 8), "depthwise": pick(2, 17, 40, 67)}[kind]
    inputs, outputs = (1, 1) if kind == "depthwise" else pick(1, 2, 3, 7, 16, 33, 65, count=2)
    shape = Window.of(
        pick(1, 2, 3, 3, 5, count=rank) if pick(0, 1) else (3,) * rank,
        dilation=pick(1, 1, 1, 2, count=rank),
        before=pick(0, 1, 2, count=rank),
        after=pick(0, 1, 3, count=rank),
        **{pick("stride", "stride", "spread"): pick(1, 1, 2, 3, count=rank)},
    )
    sizes = [(size - 1) * gap + pick(1, 2, 6) for size, gap in zip(shape.size, shape.dilation, strict=True)]
    x = b.input(*sizes, groups * inputs, zero_points=not shape.transposed)
    return b.conv(x, groups * outputs, shape, groups, pick(RESULT, RELU))


@pytest.mark.parametrize("seed", range(20))
def test_random_convolution_is_exact(seed):
    program = programs.make(random_convolution, bell=seed % 3 > 0, seed=seed)
    plan = plan_for(program, isa.ALL[seed % len(isa.ALL)], {BATCH: 1})
    assert_exact(program, plan, programs.inputs(program, {BATCH: 1 + seed % 4}))
