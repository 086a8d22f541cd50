"""Small models of the kinds that have several free sizes: one build, and no node left to the host."""

import numpy as np
import pytest
from onnx import TensorProto

import tensorgraft as tg
from tests import models
from tests.compiler.building.sequences import WIDTH, Tokens
from tests.compiler.building.test_free_sizes import NO_BUILDS, error

TOLERANCES = {"fp32": 1e-5, "fp16": 0.01, "int8": 0.08}


def unet():
    """Its lower level is resized to the skip connection, which may have an odd size."""
    b = models.Builder()
    skip = b.op("Relu", b.conv(b.input("x", ("batch", 3, "height", "width")), 3, 8, 3))
    low = b.op("Relu", b.conv(skip, 8, 8, 3, 2, auto_pad="SAME_UPPER"))
    up = b.op("Resize", low, "", "", b.op("Shape", skip), mode="linear")
    return b.model(b.conv(b.op("Concat", skip, up, axis=1), 16, 4))


def decoder_step():
    """Rotates one new token by its position, joins it to the past, and attends to all."""
    b = Tokens()
    x, past = b.input("x", ("batch", 1, WIDTH)), b.input("past", ("batch", "past", WIDTH))
    position = b.op("Shape", past, start=1, end=2)
    x = b.op("Add", x, b.op("Gather", b.weight(3000, WIDTH, scale=0.1), position))
    angles = b.op("Mul", b.op("Cast", position, to=TensorProto.FLOAT), b.weight(WIDTH // 2))
    rotated = b.op("Mul", b.dense(x), b.op("Cos", b.op("Concat", angles, angles, axis=0)))
    present = b.op("Concat", past, rotated, axis=1)
    scores = b.op("MatMul", b.dense(x), b.op("Transpose", present, perm=[0, 2, 1]))
    return b.model(b.dense(b.op("MatMul", b.op("Softmax", b.op("Mul", scores, 0.3)), present)), rotated)


def noise(seed=0, **shapes):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


CASES = {
    unet: [{"x": shape} for shape in [(8, 3, 8, 6), (1, 3, 5, 9), (2, 3, 2, 11)]],
    decoder_step: [{"x": (n, 1, WIDTH), "past": (n, past, WIDTH)} for n, past in [(8, 5), (1, 0), (1, 70)]],
}


@pytest.mark.parametrize(
    ("device", "precision"),
    [
        ("cpu", "int8"),
        ("cpu", "fp32"),
        ("interpreter", "fp16"),
        *(pytest.param("cuda", precision, marks=pytest.mark.gpu) for precision in TOLERANCES),
    ],
)
@pytest.mark.parametrize("make", CASES)
def test_one_build_serves_every_size(make, device, precision, guarded_arena):
    model, (example, *others) = make(), CASES[make]
    data = [
        noise(seed, **shapes)
        for seed in range(4)
        for shapes in CASES[make]
        if 0 not in shapes.get("past", ())
    ]
    engine = tg.compile(
        model,
        noise(**example),
        calibration=data if precision == "int8" else None,
        precision=precision,
        device=device,
        check=False,
        **NO_BUILDS,
    )
    assert (engine.summary().fallbacks, engine.summary().fixed) == ((), {})
    for shapes in others:
        assert error(engine, model, noise(**shapes)) < TOLERANCES[precision]
