"""Attention and normalisation in every flavour of ONNX, against the layer reference."""

import numpy as np
import pytest

from tensorgraft.backends.onnxruntime.integer import IntegerWriter
from tensorgraft.backends.onnxruntime.qdq import QdqWriter
from tensorgraft.ir import reference
from tensorgraft.ir.expression import RESULT, Load, apply, constant
from tensorgraft.ir.layer import Attention, Normalise
from tensorgraft.ir.tensor import FLOAT32
from tests.backends.onnxruntime.programs import Builder, default_session, feeding, written
from tests.encoders import LOWEST

pytestmark = pytest.mark.parametrize("flavour", [QdqWriter, IntegerWriter])


def assert_same(b, y, flavour, **given):
    program = b.program(y)
    given = {program.writer[name].reads[0]: array for name, array in given.items()}
    noise = {name: b.random.normal(size=(3, *b.tensors[name].shape[1:])) for name in program.inputs}
    feeds = {name: np.float32(array) for name, array in (noise | given).items()}
    (expected,) = reference.run(program, list(feeds.values()))
    (actual,) = default_session(written(program, flavour).SerializeToString()).run(
        None, feeding(program, feeds.values(), 3)
    )
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def attended(queries, mask_shape=None, **options):
    b = Builder()
    query, key, value = (b.input(shape, FLOAT32) for shape in ((1, queries, 8), (1, 5, 8), (1, 5, 6)))
    mask = mask_shape and b.input(mask_shape, FLOAT32)
    y = b.tensor((1, queries, 6), FLOAT32)
    b.layers.append(
        Attention(
            nodes=("attention",), output=y, query=query, key=key, value=value, heads=2, scale=0.4,
            mask=mask and Load(mask), **options,
        )
    )  # fmt: skip
    return b, y, mask


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 5, 7])
def test_attention_without_a_mask(flavour, queries, causal):
    b, y, _ = attended(queries, causal=causal)
    assert_same(b, y, flavour)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -3.0])
@pytest.mark.parametrize("lengths", [(5, 5, 5), (2, 3, 1), (2, 0, 3), (0, 0, 0), (-2, -5, -1)], ids=str)
def test_padding_on_either_side_and_rows_of_nothing_else(flavour, lengths, fill, causal):
    b, y, mask = attended(5, (1, 1, 1, 5), causal=causal, guarded=True)
    seen = [np.arange(5) < n if n >= 0 else np.arange(5) >= 5 + n for n in lengths]
    assert_same(b, y, flavour, **{mask: np.where(seen, 0, fill).reshape(3, 1, 1, 5)})


@pytest.mark.parametrize("shape", [(1, 2, 4, 5), (1, 2, 1, 5), (1, 1, 4, 1)], ids=str)
def test_a_bias_that_hides_all_from_one_head_or_query(flavour, shape):
    b, y, mask = attended(4, shape, guarded=True)
    bias = b.random.normal(size=(3, *shape[1:]))
    bias[1, -1, -1] = -np.inf
    assert_same(b, y, flavour, **{mask: bias})


GAIN, BIAS = constant(np.linspace(1, 2, 8)), constant(np.linspace(-1, 1, 8))
EPILOGUES = {
    "none": RESULT,
    "gain": apply("Mul", GAIN, RESULT),
    "bias": apply("Add", RESULT, 0.5),
    "both": apply("Add", apply("Mul", RESULT, GAIN), BIAS),
    "bias first": apply("Mul", apply("Add", RESULT, BIAS), GAIN),
    "activation": apply("Gelu", apply("Add", apply("Mul", RESULT, GAIN), BIAS)),
    "other activation": apply("Add", apply("GeluTanh", RESULT), BIAS),
}


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_normalisation(flavour, epilogue, centred):
    b = Builder()
    operand = apply("Add", *(Load(b.input((1, 5, 8), FLOAT32)) for _ in range(2)))
    y = b.tensor((1, 5, 8), FLOAT32)
    shared = {"nodes": ("norm",), "output": y, "epilogue": EPILOGUES[epilogue]}
    b.layers.append(Normalise(**shared, operand=operand, centred=centred, epsilon=0.1))
    assert_same(b, y, flavour)
