import numpy as np
import pytest

from tensorgraft.compiler.holdout import HoldOut
from tensorgraft.runtime.variant import Spec


def sifted(count, batch, width=1, first="batch"):
    """The numbers of the samples that were calibrated on, and of those that were held out."""
    held = HoldOut([Spec("x", (first, width), "float32")])
    buffer = np.empty((batch, width), np.float32)

    def stream():
        for start in range(0, count, batch):
            buffer[:] = np.arange(start, start + batch)[:, None]
            yield {"x": buffer[: count - start]}

    used = [int(n) for piece in held.sift(stream()) for n in piece["x"][:, 0]]
    return used, [int(n) for piece in held.batches() for n in piece["x"][:, 0]]


@pytest.mark.parametrize(
    ("count", "width", "kept"), [(3, 1, 1), (125, 1, 31), (3000, 4096, 128), (9000, 1, 2048)]
)
def test_each_sample_either_calibrates_or_judges(count, width, kept):
    used, held = sifted(count, 7, width)
    assert sorted(used + held) == list(range(count))
    assert len(held) == kept


def test_the_choice_does_not_depend_on_the_batch_size():
    assert sifted(700, 1)[1] == sifted(700, 64)[1]


def test_sorted_or_periodic_data_is_sampled_evenly():
    held = np.array(sifted(4000, 50)[1])
    for groups in (held // 500, held % 2, held % 4, held % 10):
        counts = np.bincount(groups)
        assert counts.min() > 0.6 * counts.max()


def test_large_samples_are_kept_in_bounded_memory(monkeypatch):
    monkeypatch.setattr("tensorgraft.compiler.holdout._MOST_BYTES", 32 << 10)
    assert len(sifted(60, 2, width=1 << 10)[1]) == 8


def test_a_fixed_batch_is_held_out_whole():
    used, held = sifted(96, 8, first=8)
    assert len(held) == 24
    assert {n // 8 for n in held}.isdisjoint(n // 8 for n in used)
