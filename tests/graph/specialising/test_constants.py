"""Large results of nodes that read no input."""

import numpy as np

from tensorgraft.ir.layer import Pointwise
from tests import models
from tests.ir.checks import whole


def test_they_are_computed_once():
    b, places = models.Builder(), np.arange(600)
    near = b.op("Less", b.op("Abs", b.op("Sub", places[:, None], places)), 3)
    model = b.model(b.op("Where", near, b.input("x", (600, 600)), 0.0))
    (layer,) = whole(model, models.feeds(model)).layers
    assert isinstance(layer, Pointwise)
