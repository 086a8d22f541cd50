import math
import pickle

import pytest

from tensorgraft.runtime.conditions import Conditions
from tensorgraft.runtime.variant import SpecWithConditions

H, W = "shape['x'][0]", "shape['x'][1]"


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        (f"{H} > {W} or not {W} % 3", lambda h, w: h > w or w % 3 == 0),
        (f"((-1) + {H}) // 2 != 1 and {W} ** 2 <= 20", lambda h, w: h not in (3, 4) and w < 5),
        (f"trunc(1.5 * float({H})) >= max(2, {W})", lambda h, w: math.trunc(1.5 * h) >= max(2, w)),
        (f"({H} if {W} < 3 else 7) == 7", lambda h, w: h == 7 or w >= 3),
        (f"{H} / {W} >= 0", lambda h, w: w > 0),
    ],
)
def test_a_condition_means_what_it_does_in_python(text, holds):
    conditions = pickle.loads(pickle.dumps(Conditions([text])))
    for shape in ((h, w) for h in range(9) for w in range(9)):
        assert conditions.broken_by({"x": shape}) == (None if holds(*shape) else text)


@pytest.mark.parametrize(
    "text",
    ["print(1)", "shape.keys()", "'a' * 9", "1 << 9", "1 +", pytest.param("-" * 9999 + "1", id="deep")],
)
def test_nothing_but_arithmetic_is_read(text):
    with pytest.raises(ValueError, match="not a condition"):
        SpecWithConditions("x", ("n",), "float32", (text,))
