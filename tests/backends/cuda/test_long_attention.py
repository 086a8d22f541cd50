"""Attention over many keys: bit masks, and the Hopper kernel, which without a GPU is only compiled."""

import numpy as np
import pytest

from tensorgraft.backends.cuda import targets
from tensorgraft.backends.cuda.bit_masks import BitMask
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.jobs.tma_attention import TmaAttention
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.ir import reference
from tensorgraft.ir.expression import RESULT, Load, apply, constant
from tensorgraft.runtime.device import resolve
from tests.backends.cuda import programs
from tests.backends.cuda.encoders import attend
from tests.backends.cuda.running import answer

HOPPER = targets.find("sm_90")
LOWEST = np.finfo(np.float32).min


def hiding(visible, fill):
    return apply("Where", visible, 0, fill)


def band(tokens, reach):
    place = np.arange(tokens)
    return constant((abs(place - place[:, None]) <= reach)[None, None])


def real_tokens(b, tokens, first=0):
    """From `first` up to an end that differs between sequences, which some have before it."""
    place = np.arange(tokens, dtype=np.float32)
    before = apply("Less", constant(place / tokens), apply("Abs", Load(b.port(1, 1, 1))))
    return apply("Min", before, constant(place >= first))


def ragged_keys_and_narrow_heads(b):
    return attend(b, 200, 300, heads=3, depth=40)


def causal_grouped_queries(b):
    return attend(b, 384, 384, heads=4, depth=128, group=2, causal=True)


def epilogue_with_a_side_input(b):
    gain, side = constant(b.random.normal(size=144)), Load(b.input(70, 144))
    return attend(b, 70, 256, 2, 64, 72, epilogue=apply("Add", apply("Mul", RESULT, gain), side))


def last_tile_of_few_queries(b):
    return attend(b, 400, 256, heads=3, depth=64)


def bias_for_each_head(b):
    return attend(b, 130, 270, heads=2, depth=64, mask=Load(b.port(2, 130, 270)))


def padded_sliding_window(b):
    visible = apply("Min", band(400, 50), real_tokens(b, 400))
    return attend(b, 400, 400, heads=1, depth=64, mask=hiding(visible, LOWEST))


def rows_that_see_nothing(b):
    visible = apply("Min", band(260, 20), real_tokens(b, 260, first=140))
    return attend(b, 260, 260, heads=1, depth=64, mask=hiding(visible, -np.inf), guarded=True)


def causal_with_padding_on_the_left(b):
    mask = hiding(real_tokens(b, 300, first=150), LOWEST)
    return attend(b, 300, 300, heads=1, depth=64, mask=mask, causal=True)


def padding_by_a_moderate_number(b):
    padded = apply("Sub", 1, real_tokens(b, 290, first=130))
    return attend(b, 9, 290, heads=2, depth=64, mask=apply("Mul", padded, -1e4))


BIT_MASKED = [
    padded_sliding_window,
    rows_that_see_nothing,
    causal_with_padding_on_the_left,
    padding_by_a_moderate_number,
]
CASES = [
    ragged_keys_and_narrow_heads, causal_grouped_queries, epilogue_with_a_side_input, bias_for_each_head,
    last_tile_of_few_queries, *BIT_MASKED,
]  # fmt: skip


def routes(case, dtype, target):
    """The program, its portable route, and one for each tactic of the Hopper kernel."""
    program = programs.make(case, dtype)
    starts = options(Storage(program), target)
    plain = [(jobs[0], jobs[0].tactics(target)[0]) for jobs in starts]
    others = [
        [*plain[:position], (job, tactic), *plain[position + 1 :]]
        for position, jobs in enumerate(starts)
        for job in jobs
        if isinstance(job, TmaAttention)
        for tactic in job.tactics(target)
    ]
    return program, plain, others


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", BIT_MASKED)
def test_a_bit_mask_gives_the_reference_s_answer(case, device):
    program, plain, _ = routes(case, "float16", targets.find(resolve(device).target))
    assert any(isinstance(job.layers[0], BitMask) for job, _ in plain)
    inputs = programs.inputs(program, 3)
    next(array for array in inputs if array.size == 3).flat = 0.3, 0.8, 1
    programs.assert_matches(program, answer(plain, inputs, device), reference.run(program, inputs))


@pytest.mark.parametrize(
    "mask",
    [
        lambda b: hiding(band(256, 9), -5.0),
        lambda b: apply("Add", hiding(band(256, 9), LOWEST), hiding(real_tokens(b, 256), LOWEST)),
        lambda b: apply("Mul", Load(b.port(1, 1, 256)), LOWEST),
    ],
)
def test_a_mask_with_other_values_is_not_made_bits(mask):
    storage = Storage(programs.make(lambda b: attend(b, 256, 256, 1, 16, mask=mask(b)), "float16"))
    assert not any(isinstance(layer, BitMask) for layer in storage.program.layers)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        *((case, "float16") for case in CASES),
        (causal_grouped_queries, "bfloat16"),
        (epilogue_with_a_side_input, "int8"),
    ],
)
def test_the_hopper_kernel_gives_the_bits_of_the_portable_one(case, dtype):
    if resolve("cuda").target != HOPPER.name:
        pytest.skip("needs Hopper")
    program, plain, others = routes(case, dtype, HOPPER)
    assert others
    for batch in 2, 151:  # at the second, every block has several tiles
        inputs = programs.inputs(program, batch)
        if batch > 2:  # one sample's NaN must stay in it
            for array in inputs:
                array[1] = np.nan
        expected = answer(plain, inputs, "cuda")
        if batch == 2:
            programs.assert_matches(program, expected, reference.run(program, inputs))
        for route in others:
            np.testing.assert_equal(answer(route, inputs, "cuda"), expected)


def test_the_hopper_kernel_compiles_and_fits():
    firsts = (routes(case, "float16", HOPPER)[2][0] for case in (bias_for_each_head, padded_sliding_window))
    texts = [job.description(tactic) for route in firsts for job, tactic in route if job.optional]
    assert list(compile_all(texts, HOPPER)) == texts
