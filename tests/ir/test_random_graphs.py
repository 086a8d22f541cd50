import pytest

from tests.ir.checks import checked
from tests.random_graphs import random_model


@pytest.mark.parametrize("seed", range(100))
def test_a_random_graph_computes_what_onnx_runtime_does(seed):
    checked(random_model(seed), side_inputs=seed % 5 > 0, tolerance=2e-4)
