"""Preparing a model while checking, against ONNX Runtime, its answers and every shape that is claimed."""

import numpy as np

from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tensorgraft.graph.serialise import extract, from_bytes
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.signature import signature
from tensorgraft.shapes.dim import BATCH, shape_at
from tests import models
from tests.models import to_bytes
from tests.sizes import specialised


def prepared(proto, *, like=None, free=8):
    """The specialised model. It and the clean one must answer as `like` does, which is `proto` by default."""
    cleaned = clean(read(proto))
    shapes = {
        spec.name: tuple(
            dim if isinstance(dim, int) else free if axis else BATCH for axis, dim in enumerate(spec.shape)
        )
        for spec in signature(cleaned)[0]
    }
    model = specialised(from_bytes(to_bytes(cleaned)), shapes)
    for batch in (1, 3):
        feeds = models.feeds(proto, batch, free=free)
        expected = models.run(like or proto, feeds)
        assert_same(models.run(to_bytes(cleaned), feeds), expected)
        assert_same(models.run(to_bytes(model), feeds), expected)
        assert_claims_hold(model, feeds, batch)
    return model


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        if array.dtype.kind == "f":
            tolerance = max(1e-4, 10 * np.finfo(array.dtype).eps)
            np.testing.assert_allclose(actual[name], array, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], array, strict=True)


def assert_claims_hold(model, feeds, batch):
    claims = {value: shape for node in model.graph for value in node.outputs if (shape := known_shape(value))}
    if claims:
        arrays = models.run(extract(model, list(model.graph), model.graph.inputs, list(claims)).onnx, feeds)
        for value, shape in claims.items():
            assert arrays[value.name].shape == shape_at(shape, {BATCH: batch}), value.name


def ops(model):
    return [node.op_type for node in model.graph]


def output_shape(model):
    """Free sizes are given as text."""
    shape = known_shape(model.graph.outputs[0])
    return shape and tuple(dim if isinstance(dim, int) else str(dim) for dim in shape)
