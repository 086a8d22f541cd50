"""Independent launches run side by side. The interpreter takes them in the least usual order."""

from dataclasses import replace

import numpy as np
import pytest

from tensorgraft.backends.cuda import branches
from tensorgraft.backends.cuda.build import build
from tensorgraft.ir import reference
from tensorgraft.ir.expression import RESULT, Load, apply
from tensorgraft.runtime.device import resolve
from tests.backends.cuda import programs
from tests.backends.cuda.running import run
from tests.backends.cuda.whole_models import DEVICES


def towers(b):
    """In a chain, the second tower would overwrite the first's input and reuse its buffers."""
    x, y = b.input(3, 3, 24), b.input(3, 3, 24)
    first = b.conv(b.conv(x, 24), 24)
    second = b.conv(y, 24, epilogue=apply("Add", RESULT, Load(x)))
    return b.conv(b.conv(b.conv(second, 24), 24), 24, epilogue=apply("Add", RESULT, Load(first)))


def built(device):
    program = programs.make(towers, "float32")
    [plan] = build([program], target=resolve(device).target, gpu=None, points=[{"batch": 1}])
    return program, plan


@pytest.mark.parametrize("device", DEVICES)
def test_towers_wait_only_for_their_own_inputs(device):
    program, plan = built(device)
    assert plan.schedules[0].dependencies == [(), (0,), (0,), (2,), (1,), (4,), (5,), (3, 6), (7,)]
    for batch in 1, 5:
        inputs = programs.inputs(program, batch)
        programs.assert_matches(program, run(plan, inputs, device), reference.run(program, inputs))


@pytest.mark.parametrize("seed", range(20))
def test_of_two_launches_that_may_overlap_one_keeps_its_buffers_through_the_other(seed, monkeypatch):
    random = np.random.default_rng(seed)
    needs = [{*map(int, np.flatnonzero(random.random(step) < 0.15))} for step in range(24)]
    monkeypatch.setattr(branches, "_hazards", lambda jobs: needs)
    order, reached = branches.order(needs, random.uniform(2, 15, len(needs))), []
    for step, after in enumerate(order.after):
        reached.append({*after}.union(*(reached[earlier] for earlier in after)))
        assert needs[step] <= reached[step]
        for other in set(range(step)) - reached[step]:
            assert order.spans[step][0] <= other or order.spans[other][1] >= step


def test_a_lone_shortcut_stays_in_order(monkeypatch):
    needs = [set(), {0}, {0}, {2}, {1, 3}]
    monkeypatch.setattr(branches, "_hazards", lambda jobs: needs)
    assert branches.order(needs, [3] * 5).after == [(), (0,), (1,), (2,), (3,)]


def test_long_launches_stay_in_order(monkeypatch):
    monkeypatch.setattr(branches, "LONGEST_ON_A_BRANCH", 0)
    assert built("interpreter")[1].schedules[0].dependencies == [(), *((step,) for step in range(8))]


def test_a_schedule_that_waits_for_a_later_launch_is_refused():
    [schedule] = built("interpreter")[1].schedules
    with pytest.raises(ValueError, match="does not come before"):
        replace(schedule, launches=(replace(schedule.launches[0], after=(1,)), *schedule.launches[1:]))
