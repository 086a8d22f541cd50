"""Which kernels autotuning compiles."""

import pytest

from tensorgraft.backends.cuda import short_list, targets
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.ranking import Ranking
from tensorgraft.backends.cuda.storage import Storage
from tests.backends.cuda import blocks, programs

HOPPER = targets.find("sm_90")
POINTS = [{"batch": 1 << n} for n in range(8)]


@pytest.fixture(autouse=True)
def usual_lists(monkeypatch):
    monkeypatch.setattr(short_list, "MOST_EACH", 8)


def listed(starts, points):
    return short_list.short_list([(starts, points)], Ranking(HOPPER))


def kernels(trials):
    return {job.description(tactic) for job, _, tactics in trials.values() for tactic in tactics}


def convolutions(*widths, side=28):
    b = programs.Builder("float16")
    x = b.input(side, side, 64)
    return options(Storage(b.program(*(b.conv(x, n, programs.window(3, before=1)) for n in widths))), HOPPER)


@pytest.mark.parametrize("case", [programs.bottleneck, blocks.bottleneck_with_a_shortcut])
@pytest.mark.parametrize("most", [0, 8])
def test_listed_jobs_cover_every_layer_at_every_point(case, most, monkeypatch):
    monkeypatch.setattr(short_list, "MOST_EACH", most)
    starts = options(Storage(programs.make(case, "int8")), HOPPER)
    trials = listed(starts, POINTS)
    for at in POINTS:
        reached = {0}
        for start, jobs in enumerate(starts):
            usable = (job for job in jobs if job.timing_key(at) in trials or not job.timed)
            reached |= {start + len(job.layers) for job in usable if start in reached}
        assert len(starts) in reached


def test_many_layers_share_one_budget(monkeypatch):
    monkeypatch.setattr(short_list, "_BUDGET", 100)
    assert len(kernels(listed(convolutions(128), POINTS))) > 8
    assert 70 < len(kernels(listed(convolutions(*range(64, 256, 16)), POINTS))) <= 100


def test_a_layer_that_takes_most_of_the_time_gets_most_trials():
    starts = convolutions(16, 1024, side=56)
    trials = listed(starts, POINTS[-1:])
    narrow, wide = (
        sum(len(tactics) for job, _, tactics in trials.values() if f"56x56x{n} " in job.workload({}))
        for n in (16, 1024)
    )
    assert wide > narrow >= 1


@pytest.mark.parametrize(("batch", "expected"), [(1, False), (64, True)])
def test_the_tma_gemm_is_not_timed_on_a_short_layer_of_few_rows(batch, expected):
    b = programs.Builder("float16")
    starts = options(Storage(b.program(b.conv(b.input(14, 14, 768), 3072, programs.window(1)))), HOPPER)
    timed = {job.kernel for job, _, _ in listed(starts, [{"batch": batch}]).values()}
    assert ("tma_gemm.tma_gemm" in timed) == expected
