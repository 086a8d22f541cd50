"""Engines that pack the real tokens of a batch give ONNX Runtime's answers, whatever the mask."""

import base64
from unittest.mock import Mock

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.backends.cuda import build, packing, targets, timing
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.quantize.convert import quantize
from tensorgraft.quantize.precision import Precisions
from tensorgraft.quantize.scheme import GPU
from tests import models
from tests.ir import checks
from tests.padded_encoders import LOWEST, Encoder, awkward, right_padded

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def compiled(model, feeds, device, **options):
    """For these sizes alone, which spares the choice of tactics for others."""
    shapes = {name: array.shape for name, array in feeds.items()}
    return tg.compile(model, device=device, check=False, **{"shapes": shapes} | options)


def packs(engine):
    """For each of its schedules, from the least work to the most."""
    ((plan,),) = (build.variant.steps for build in engine.builds)
    schedules = sorted(plan.schedules, key=lambda schedule: schedule.work)
    return [any("packed tokens" in each.label for each in schedule.launches) for schedule in schedules]


def assert_answers(engine, model, feeds, tolerance):
    for actual, expected in zip(engine.run(feeds).values(), models.run(model, feeds).values(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mask", ["additive", "causal window"])
def test_every_head_that_ignores_padding_is_right_for_any_mask(mask, device, always_packed):
    b = Encoder()
    b.layer(b.additive() if mask == "additive" else b.windowed(-3, 0))
    model = b.model(b.mean(), b.largest(), b.unit_tokens())
    engine = compiled(model, awkward(), device, precision="fp32")
    assert packs(engine) == [True]
    assert_answers(engine, model, awkward(), 1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_classifier_is_right_where_the_first_token_is_padding(device, always_packed):
    b = Encoder()
    mask = b.additive()
    model = b.model(b.layer(mask).layer(mask).first())
    engine = compiled(model, awkward(), device, precision="fp32")
    assert packs(engine) == [True]
    assert_answers(engine, model, awkward(), 1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_a_mask_that_the_model_computes_is_there_before_the_first_packed_layer(device, always_packed):
    b = Encoder(shape=(3, 6))
    real = b.op("Less", b.op("Unsqueeze", b.positions, [0]), b.input("lengths", (3, 1), np.int64))
    b.real = b.op("Unsqueeze", b.op("Cast", real, to=1), [2])
    model = b.model(b.layer(b.op("Where", b.op("Unsqueeze", real, [1, 2]), 0.0, LOWEST)).mean())
    feeds = {**right_padded(3, 6), "lengths": np.array([[6], [0], [2]])}
    engine = compiled(model, feeds, device, precision="fp32")
    assert packs(engine) == [True]
    assert_answers(engine, model, feeds, 1e-4)


@pytest.mark.parametrize(
    ("precision", "device"),
    [("int8", "interpreter"), *(pytest.param(x, "cuda", marks=pytest.mark.gpu) for x in ("fp16", "int8"))],
)
def test_with_free_sizes_only_large_calls_are_packed(precision, device, monkeypatch):
    width, length = (32, 70) if device == "interpreter" else (256, 150)  # several tiles of queries
    monkeypatch.setattr(packing, "FEWEST_MACS", 200 * width**2)
    b = Encoder(width)
    model = b.model(b.layer(b.additive()).mean())
    sizes = (1, 2), (2, 12), (8, 150)
    data = [right_padded(length=length, seed=seed) for seed in range(2)]
    engine = compiled(
        model, {}, device, precision=precision, calibration=data, shapes={"ids": sizes, "mask": sizes}
    )
    assert packs(engine) == sorted(packs(engine)) and set(packs(engine)) == {False, True}
    for feeds in (right_padded(1, 5), awkward(length)):
        assert_answers(engine, model, feeds, 0.02 if precision == "fp16" else 0.3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_nan_stays_in_its_sample(precision, device, always_packed):
    b = Encoder(embedded=True)
    model = b.model(b.layer(b.additive()).mean())
    features = np.random.default_rng(0).normal(size=(48, 12, 32)).astype(np.float32)
    data = {"mask": right_padded(48)["mask"], "features": features}
    feeds = {"mask": awkward()["mask"], "features": features[:6]}
    engine = compiled(model, feeds, device, precision=precision, calibration=[data])
    assert packs(engine) == [True]
    features[2, -1, 5] = np.nan  # the tokens of the second sample lie just before it
    assert_answers(engine, model, feeds, 0.02 if precision == "fp16" else 0.3)


def test_kernels_are_timed_on_the_index_of_a_full_batch_and_compile_for_hopper(always_packed):
    pytest.importorskip("triton")
    b = Encoder(128, shape=(3, 5))
    ((_, program),) = checks.outlined(b.model(b.layer(b.additive()).mean()), right_padded(3, 5)).segments
    program = quantize(program, Precisions("fp16"), None, GPU, "auto")
    ((storage, _),) = build.layouts(program, build.storage_for(program), [{}])
    target = targets.find("sm_90")
    jobs = {job.kernel: job for starts in options(storage, target) for job in starts[::-1]}
    assert {"packing.find_spans", "packing.index_tokens", "tma_gemm.tma_gemm"} <= jobs.keys()

    timing._fill(timer := Mock(), jobs["tma_gemm.tma_gemm"], {})
    ((_, table),) = timer.call.call_args.kwargs["tables"]
    index = np.frombuffer(base64.b64decode(table), np.int32).reshape(-1, 4)
    assert (index[0, 0], index[1:4, :3].tolist()) == (15, [[0, 0, 5], [5, 0, 5], [10, 0, 5]])
    assert index[1:, 3].tolist() == list(range(15))

    texts = [job.description(job.tactics(target)[0]) for job in jobs.values()]
    assert list(compile_all(texts, target)) == texts
