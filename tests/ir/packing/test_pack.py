"""Tokens are packed only where ONNX Runtime's answers do not depend on the padded ones."""

import numpy as np
import pytest

from tensorgraft.ir import reference
from tensorgraft.ir.layer import Attention
from tensorgraft.ir.packing.pack import with_tokens_packed
from tests import models
from tests.ir import checks
from tests.padded_encoders import LOWEST, Encoder, right_padded


def packed(model, feeds):
    ((_, program),) = checks.outlined(model, feeds).segments
    return with_tokens_packed(program)


def hidden_where(b, condition):
    return b.op("Where", b.op("Unsqueeze", condition, [1, 2]), LOWEST, 0.0)


def by_token_number(b):
    b.real = b.op("Unsqueeze", b.op("Cast", b.op("Not", b.op("Equal", "ids", 0)), to=1), [2])
    return b.layer(hidden_where(b, b.op("Equal", "ids", 0))).mean()


def masked_between_layers(b):
    mask = b.additive()
    b.tokens = b.op("Mul", b.layer(mask).tokens, b.real)
    return b.layer(mask).mean()


def scalar_for_each_token(b):
    scores = b.op("Squeeze", b.op("MatMul", b.layer(b.additive()).tokens, b.weight(b.width, 1)), [2])
    return b.op("Where", b.op("Equal", "mask", 0), -1e4, scores)


def mixing_neighbours(b):
    x = b.op("Transpose", b.layer(b.additive()).tokens, perm=[0, 2, 1])
    b.tokens = b.op("Transpose", b.conv(x, b.width, b.width, (3,)), perm=[0, 2, 1])
    return b.mean()


INDEPENDENT = {
    "small fill": lambda b: b.layer(b.additive(-1e4)).mean(),
    "sliding window": lambda b: b.layer(b.windowed(-2, 2)).largest(),
    "by token number": by_token_number,
    "masked between layers": masked_between_layers,
    "scalar for each token": scalar_for_each_token,
}
DEPENDENT = {
    "every token": lambda b: b.layer(b.additive()).tokens,
    "plain mean": lambda b: b.op("ReduceMean", b.layer(b.additive()).tokens, [1]),
    "last token": lambda b: b.op("Gather", b.layer(b.additive()).tokens, -1, axis=1),
    "mild fill": lambda b: b.layer(b.additive(-3.0)).mean(),
    "the first query sees no key": lambda b: b.layer(b.windowed(-3, -1)).mean(),
    "pooled under the opposite mask": lambda b: b.layer(hidden_where(b, b.op("Equal", "mask", 1))).mean(),
    "mixing neighbours": mixing_neighbours,
}


@pytest.mark.parametrize("case", INDEPENDENT)
def test_packed_tensors_can_lose_their_padded_tokens(case):
    b, feeds = Encoder(), right_padded(4)
    model = b.model(INDEPENDENT[case](b))
    program, packing = packed(model, feeds)
    assert {layer.output for layer in program.layers if isinstance(layer, Attention)} <= packing.tensors

    stored = {name: feeds[name] for name in program.inputs}
    sizes = reference.measured(program, list(stored.values()))
    for layer in program.layers:
        stored[layer.output] = reference.run_layer(layer, program.tensors, stored, sizes)
        if layer.output in packing.tensors:
            stored[layer.output][feeds["mask"] == 0] = 0
    for name, expected in models.run(model, feeds).items():
        np.testing.assert_allclose(stored[name], expected, atol=1e-4)


@pytest.mark.parametrize("case", DEPENDENT)
def test_nothing_is_packed_if_an_output_depends_on_padded_tokens(case):
    b, feeds = Encoder(), right_padded(4)
    model = b.model(DEPENDENT[case](b))
    others = {**feeds, "ids": np.where(feeds["mask"], feeds["ids"], 7)}
    (before,), (after,) = (models.run(model, each).values() for each in (feeds, others))
    assert np.abs(before - after).max() > 1e-3
    assert packed(model, feeds) is None
