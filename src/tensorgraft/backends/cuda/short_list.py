"""Which kernels autotuning compiles and times. Compiling is most of a build, so their number is limited.

The jobs for one run of layers, with all their tactics, compete at each tuning point. If the logarithm of each
estimate has a Gumbel error of scale `_NOISE`, the expected best of several is a log-sum-exp. That gives the
share of the program's time that one more kernel is expected to save, and kernels are taken greedily by it.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tensorgraft.backends.cuda.arguments import Tactic
from tensorgraft.backends.cuda.jobs.job import Job
from tensorgraft.backends.cuda.ranking import Ranking
from tensorgraft.shapes.dim import Values

Starts = Sequence[Sequence[Job]]  # a program's `options`
Trials = dict[tuple[str, int], tuple[Job, Values, list[Tactic]]]  # by timing key
_Kernel = tuple[tuple[str, int], Tactic]  # a job, by its timing key at the first point, and its tactic

# Kernels for a build, within these limits for each distinct launch.
_BUDGET, _FEWEST_EACH, MOST_EACH = 220, 2.5, 8
_NOISE = 0.11
_HOPELESS = 1.5  # times the best estimate
_NEGLIGIBLE = 1e-4  # of the program's time


@dataclass(eq=False)
class _Contest:
    """One run of layers at one point, with all its repeats."""

    at: Values
    share: float = 0.0  # of the program's time, by mean over the points
    regret: float = math.inf  # what the fastest route loses by taking this run, as a share of the run's time
    odds: float = 0.0  # the sum over its listed kernels

    @property
    def needed(self) -> bool:
        return self.regret < 1e-6

    def gain(self, odds: float) -> float:
        """What a kernel with these odds saves. If the run is not needed, it has another route to beat."""
        rival = _odds(2 * _HOPELESS) if self.needed else 1 / _odds(1 + self.regret)
        return self.share * _NOISE * math.log1p(odds / (self.odds + rival))


@dataclass
class _Entrant:
    job: Job
    odds: dict[_Contest, float] = field(default_factory=dict)

    def worth(self) -> float:
        return sum(contest.gain(odds) for contest, odds in self.odds.items()) / self.job.compile_cost

    def is_needed(self) -> bool:
        return any(contest.needed and not contest.odds for contest in self.odds)


def short_list(programs: Iterable[tuple[Starts, Sequence[Values]]], ranking: Ranking) -> Trials:
    """The tactics to time for each job at each point. They cover every layer at every point."""
    fields = [_entrants(starts, points, ranking) for starts, points in programs]
    each = min(max(_BUDGET / max(sum(count for _, count in fields), 1), _FEWEST_EACH), MOST_EACH)
    trials: Trials = {}
    for entrants, launches in fields:
        for entrant, tactic in _greedily(entrants, math.ceil(each * launches)):
            for at in (contest.at for contest in entrant.odds):
                _, _, tactics = trials.setdefault(entrant.job.timing_key(at), (entrant.job, at, []))
                tactics += [tactic] * (tactic not in tactics)
    return trials


def _greedily(entrants: dict[_Kernel, _Entrant], budget: int) -> Iterator[tuple[_Entrant, Tactic]]:
    """An entrant's worth only falls as others are listed, so it is updated only at the top of the heap."""
    heap = [(-each.worth(), number, key) for number, (key, each) in enumerate(entrants.items())]
    heapq.heapify(heap)
    while heap:
        before, number, key = heapq.heappop(heap)
        entrant = entrants[key]
        if (worth := entrant.worth()) < -before:
            heapq.heappush(heap, (-worth, number, key))
        elif entrant.is_needed() or (budget > 0 and worth > _NEGLIGIBLE):
            budget -= 1
            for contest, odds in entrant.odds.items():
                contest.odds += odds
            yield entrant, key[1]


def _entrants(
    starts: Starts, points: Sequence[Values], ranking: Ranking
) -> tuple[dict[_Kernel, _Entrant], int]:
    """The kernels that could win somewhere, and the number of distinct launches in a route."""
    entrants: dict[_Kernel, _Entrant] = {}
    launches = 0
    for at in points:
        contests: dict[object, _Contest] = {}
        for jobs, least, share, regret in _runs(starts, at, ranking):
            if (key := jobs[0].timing_key(at)) not in contests:
                contests[key] = _Contest(at)
                for job, tactic, odds in _chances(jobs, at, least, ranking):
                    kernel = job.timing_key(points[0]), tactic
                    entrants.setdefault(kernel, _Entrant(job)).odds[contests[key]] = odds
            contests[key].share += share / len(points)
            contests[key].regret = min(contests[key].regret, regret)
        launches = max(launches, sum(contest.needed for contest in contests.values()))
    return entrants, launches


def _runs(starts: Starts, at: Values, ranking: Ranking) -> Iterator[tuple[list[Job], float, float, float]]:
    """The jobs for each run of layers, with their least time, its share of the whole, and their regret."""
    jobs, least = defaultdict[tuple[int, int], list[Job]](list), dict[tuple[int, int], float]()
    for start, offered in enumerate(starts):
        for job in offered:
            if not job.is_faster_alone(at, ranking.target) and (best := ranking.best(job, at)):
                run = start, start + len(job.layers)
                jobs[run] += [job] * job.timed
                least[run] = min(least.get(run, math.inf), best.microseconds)
    until, after = [0.0, *[math.inf] * len(starts)], [*[math.inf] * len(starts), 0.0]
    for (start, end), time in least.items():
        until[end] = min(until[end], until[start] + time)
    for (start, end), time in reversed(least.items()):
        after[start] = min(after[start], time + after[end])
    for (start, end), time in least.items():
        regret = (until[start] + time + after[end] - after[0]) / time if time else math.inf
        if jobs[start, end] and regret < _HOPELESS - 1:
            yield jobs[start, end], time, time / after[0], regret


def _chances(
    jobs: Sequence[Job], at: Values, least: float, ranking: Ranking
) -> Iterator[tuple[Job, Tactic, float]]:
    """Estimates of one kernel function, and more so of one tile size, err alike: later ones count less."""
    close = ((job, c) for job in jobs for c in ranking.of(job, at) if c.microseconds <= _HOPELESS * least)
    seen: Counter[object] = Counter()
    for job, choice in sorted(close, key=lambda pair: max(pair[1].microseconds, least)):
        tile = job, choice.tactic.rows, choice.tactic.columns, choice.tactic.warps
        seen.update((job.kernel, tile))
        if seen[job, choice.tactic] == 0:
            seen[job, choice.tactic] = 1
            novelty = 1 / (seen[tile] * math.sqrt(seen[job.kernel]))
            yield job, choice.tactic, novelty * _odds(max(choice.microseconds / least, 1))


def _odds(slowdown: float) -> float:
    return math.exp(-math.log(slowdown) / _NOISE)
