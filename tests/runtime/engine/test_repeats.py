"""Weights that a plan holds in several packings are stored once."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tensorgraft.backends.cuda.arguments import Filter, Packed
from tensorgraft.backends.cuda.jobs.weight_stream import StreamPacker, blocks
from tensorgraft.backends.cuda.jobs.weights import for_lines
from tensorgraft.runtime.device import CPU
from tensorgraft.runtime.engine import archive, repeats
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.engine.rounding import Rounder
from tensorgraft.runtime.plan import Shuffle
from tests.runtime.engine import toy

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((200, 32, 3, 3), np.float32)


def packings():
    """An int8 copy of `WEIGHT` with scales folded in: plain, for lines of 32, and as a stream."""
    rows = np.moveaxis(WEIGHT * np.linspace(0.5, 2, 32)[:, None, None], 1, -1).reshape(200, -1)
    rows = np.int8(np.rint(127 * rows / np.abs(rows).max(axis=1, keepdims=True)))
    plain = Filter(Packed(rows), 288, 32, 200, 1, False, None)
    stream = StreamPacker().stream(blocks(plain), [])
    return [plain.pointer, for_lines(plain, 32, 9).pointer, stream[0].pointer]


def plan(*arrays):
    ends = np.cumsum([each.array.nbytes for each in arrays]).tolist()
    spans = zip(arrays, [0, *ends], ends, strict=False)
    shuffles = tuple(Shuffle(each.order, ((start, end),)) for each, start, end in spans if each.order)
    weights = b"".join(each.array.tobytes() for each in arrays)
    return replace(toy.plan("interpreter", 5), weights=weights, shuffles=shuffles)


def test_a_file_holds_one_packing_and_loads_all_three_without_the_compiler(tmp_path):
    target, variant, summary = toy.built("interpreter", 5)
    built = target, replace(variant, steps=(plan(*packings()),)), summary
    Engine(toy.Recipe(), CPU, toy.INPUTS, toy.OUTPUTS, [built]).save(path := tmp_path / "model.tge")
    assert path.stat().st_size < 1.4 * WEIGHT.size  # of which a quarter is the order of a stream's block
    assert archive.read(path).built == (built,)
    script = "import sys, tensorgraft; tensorgraft.load(sys.argv[1], 'cpu'); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert not {"onnx", "triton"} & set(imported)


def test_weights_with_no_repeats_stay_as_they_are_and_can_be_mapped():
    assert repeats.without_repeats(plan(packings()[1])) is None


def test_chunks_with_the_same_hash_stay_apart():
    plain, *others = packings()
    plain.array.view(np.uint64)[0, :4] = 1, 0, 0, 0x9E3779B97F4A7C15
    whole = plan(plain, *others)
    assert repeats.with_repeats(repeats.without_repeats(whole)) == whole.weights


@pytest.mark.parametrize("packing", range(3))
def test_a_rounded_weight_takes_few_bits_beside_any_packing_of_it(packing):
    other = Packed(RANDOM.integers(-128, 128, 1 << 16, np.int8))
    alone, beside = Rounder([plan(other)]), Rounder([plan(other, packings()[packing])])
    assert len(beside.round(WEIGHT, 40)) < 0.35 * WEIGHT.size < 0.4 * len(alone.round(WEIGHT, 40))
    restored = beside.restore(beside.round(WEIGHT, 40))
    np.testing.assert_array_equal(restored, alone.restore(alone.round(WEIGHT, 40)))
    np.testing.assert_allclose(restored, WEIGHT, atol=0.02)
