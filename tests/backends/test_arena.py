import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgraft.backends.arena import Lifetime, place

lifetimes = st.builds(
    lambda first, length, nbytes: Lifetime(first, first + length, nbytes),
    st.integers(0, 12),
    st.integers(0, 5),
    st.integers(1, 50),
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(lifetimes, max_size=20))
def test_tensors_alive_together_share_no_byte(lives):
    offsets, size = place({str(index): life for index, life in enumerate(lives)}, {})
    spans = [set(range(offsets[str(i)], offsets[str(i)] + life.nbytes)) for i, life in enumerate(lives)]
    assert all(max(span) < size for span in spans)
    for (a, bytes_a), (b, bytes_b) in itertools.combinations(zip(lives, spans, strict=True), 2):
        assert a.last < b.first or b.last < a.first or not bytes_a & bytes_b


def test_small_tensors_fill_the_gap_that_a_dead_one_leaves():
    lives = {
        "a": Lifetime(0, 1, 100),
        "b": Lifetime(1, 3, 80),
        "c": Lifetime(2, 3, 50),
        "d": Lifetime(2, 3, 50),
    }
    assert place(lives, {})[1] == 180
