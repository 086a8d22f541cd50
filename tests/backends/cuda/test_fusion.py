"""Jobs that cover several layers, against the same layers run one by one."""

import numpy as np
import pytest

from tensorgraft.backends.cuda import targets
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.ir import reference
from tensorgraft.runtime.device import resolve
from tests.backends.cuda import blocks, programs
from tests.backends.cuda.running import answer

BATCH = 2


def longest(starts):
    """The first of the jobs that cover the most layers, and its position."""
    placed = ((position, job) for position, jobs in enumerate(starts) for job in jobs)
    return max(placed, key=lambda pair: len(pair[1].layers))


def fewest_blocks(job, target):
    return min(job.tactics(target), key=lambda tactic: (job.blocks(tactic, {"batch": BATCH}), -tactic.depth))


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["int8", "float16"])
@pytest.mark.parametrize("case", blocks.CASES)
def test_fused_layers_give_the_answer_of_separate_ones(case, dtype, device):
    storage, target = (
        Storage(programs.make(case, dtype)),
        targets.find(resolve(device).target),
    )
    starts = options(storage, target)
    position, job = longest(starts)
    assert len(job.layers) == blocks.CASES[case]

    plain = [(jobs[0], fewest_blocks(jobs[0], target)) for jobs in starts]
    inputs = programs.inputs(storage.program, BATCH)
    expected = answer(plain, inputs, device)
    for tactic in [fewest_blocks(job, target)] if device == "interpreter" else job.tactics(target)[:4]:
        actual = answer(
            [*plain[:position], (job, tactic), *plain[position + len(job.layers) :]], inputs, device
        )
        if dtype == "float16" and device == "interpreter":  # its sums are ordered by the tile
            programs.assert_matches(storage.program, actual, expected)
        else:
            np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("case", blocks.LOOKALIKES)
def test_layers_are_not_fused_where_that_would_lose_or_change_a_value(case):
    _, job = longest(options(Storage(programs.make(case, "int8")), targets.find("sm_90")))
    assert len(job.layers) == blocks.LOOKALIKES[case]


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("size", "channels"), [((7, 5), 70), ((17, 16), 40)])
def test_every_way_to_sum_int8_pixels_gives_their_average(size, channels, device):
    program = programs.make(
        lambda b: b.pool(b.input(*size, channels), "average", programs.window(size)), "int8"
    )
    storage, target = Storage(program), targets.find(resolve(device).target)
    [before], [job], [after] = options(storage, target)
    before, after = ((each, fewest_blocks(each, target)) for each in (before, after))
    inputs = programs.inputs(program, BATCH)
    first, *others = (
        answer([before, (job, tactic), after], inputs, device) for tactic in job.tactics(target)
    )
    programs.assert_matches(program, first, reference.run(program, inputs))
    np.testing.assert_equal(others, [first] * len(others))
