"""LSTM, GRU and RNN: the reference, the simulation and the kernel, against unoptimised ONNX Runtime."""

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.backends.cuda import targets
from tensorgraft.backends.cuda.compiler import compile_all
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.onnxruntime.graft import simulate
from tensorgraft.runtime.device import resolve
from tests import models
from tests.backends.cuda.running import answer
from tests.ir import checks

DEVICES = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
CHANNELS = 6
CASES = {
    "lstm": ("LSTM", {"direction": "bidirectional"}),
    "lstm with peepholes": ("LSTM", {"direction": "reverse", "clip": 0.8, "peepholes": True}),
    "gru": ("GRU", {"direction": "bidirectional", "linear_before_reset": 1}),
    "gru that resets first": ("GRU", {}),
    "rnn": ("RNN", {"direction": "bidirectional", "activations": ["Relu"] * 2}),
}


def recurrent(case, units=5, *, states=True):
    """Time is the first axis of ONNX's operators, and the second of this model's input."""
    cell, attributes = CASES[case][0], dict(CASES[case][1])
    b, x = checks.started(("batch", "steps", CHANNELS))
    directions = 1 + (attributes.get("direction") == "bidirectional")
    width, names = {"LSTM": 4, "GRU": 3, "RNN": 1}[cell] * units, ["h", "c"][: 1 + (cell == "LSTM")]
    inputs = [b.weight(directions, width, n, scale=n**-0.5) for n in (CHANNELS, units)]
    inputs.append(b.weight(directions, 2 * width, scale=0.3))
    if states:
        inputs.append(b.input("lengths", ("batch",), np.int32))
        inputs += [b.op("Transpose", b.input(n, ("batch", directions, units)), perm=[1, 0, 2]) for n in names]
        inputs += [b.weight(directions, 3 * units)] * attributes.pop("peepholes", False)
    x = b.op("Transpose", b.op("Relu", x), perm=[1, 0, 2])
    results = b.op(cell, x, *inputs, hidden_size=units, outputs=1 + len(names), **attributes)
    return b.model(*results) if states else b.model(b.op("MatMul", results[0], b.weight(units, 8, scale=0.3)))


def feeds_for(model, batch, steps, seed=0):
    feeds = models.feeds(model, batch, seed, free=steps)
    if "lengths" in feeds:
        feeds["lengths"] = np.resize([steps, 1, steps - 1, steps // 2], batch).clip(1).astype(np.int32)
    return feeds


@pytest.mark.parametrize("case", CASES)
def test_the_reference_and_the_simulation_match_onnx_runtime(case):
    model = recurrent(case)
    feeds = feeds_for(model, 4, 5)
    checks.whole(model, feeds)
    cut = checks.outlined(model, feeds)
    found = models.run(simulate(cut.model, cut.segments).onnx, feeds)
    for name, expected in models.run(model, feeds).items():
        checks.assert_close(found[name], expected, 2e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_one_build_serves_any_batch_and_length(case, device):
    model = recurrent(case)
    with tg.compile(
        model, precision="fp32", device=device, target=resolve(device).target, check=False
    ) as engine:
        for batch, steps in (4, 3), (17, 1):  # more sequences than a block has
            found = engine.run(feeds := feeds_for(model, batch, steps))
            for name, expected in models.run(model, feeds).items():
                checks.assert_close(found[name], expected, 2e-5)
        assert engine.summary().fallbacks == ()


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_the_inputs_of_an_lstm_are_multiplied_in_int8_on_a_gpu(device):
    model = recurrent("lstm", 20, states=False)
    data = [feeds_for(model, 8, 3, seed) for seed in range(8)]
    with tg.compile(
        model, precision="int8", calibration=data, device=device, tolerance=0.05, min_segment_size=1
    ) as engine:
        summary, [found] = engine.summary(), engine.run(data[0]).values()
    checks.assert_close(found, *models.run(model, data[0]).values(), 0.03)
    assert [each.op for each in summary.fallbacks] == (["LSTM"] if device == "cpu" else [])
    layers = [layer for segment in summary.segments for layer in segment.layers if layer.macs]
    assert device == "cpu" or [layer.precision for layer in layers] == ["int8", "fp16", "int8"]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["lstm", "gru that resets first"])
def test_blocks_that_share_sequences_wait_for_one_another(case):
    model = recurrent(case, 120)
    feeds = feeds_for(model, 700, 40)  # more blocks than SMs
    [(_, program)] = checks.outlined(fixed_steps(model, 40), feeds).segments
    target, expected = targets.find(resolve("cuda").target), models.run(model, feeds)
    jobs = [single for single, *_ in options(Storage(program), target)]

    def fitting(job, order):
        """The first tactic in this order that the target has the shared memory for."""
        return next(t for t in job.tactics(target)[::order] if compile_all([job.description(t)], target))

    for order in (1, -1):
        route = [(job, fitting(job, order if job.kernel == "recurrent.recurrence" else 1)) for job in jobs]
        found = answer(route, [feeds[name] for name in program.inputs], "cuda")
        for name, array in zip(program.outputs, found, strict=True):
            checks.assert_close(array, expected[name], 1e-4)


@pytest.mark.parametrize(
    ("device", "case", "units", "batch", "steps"),
    [
        ("interpreter", "gru that resets first", 20, 3, 4),
        ("interpreter", "rnn", 260, 2, 2),
        *(
            pytest.param("cuda", *each, marks=pytest.mark.gpu)
            for each in [
                ("lstm", 256, 300, 30),  # the most weights that stay in registers
                ("gru that resets first", 120, 300, 30),
                ("gru", 300, 40, 30),
                ("lstm", 40, 2, 70000),  # more rounds than a word's tag can count
            ]
        ),
    ],
)
def test_a_16_bit_state_is_exchanged(device, case, units, batch, steps):
    model = recurrent(case, units)
    settings = {"precision": "fp16", "device": device, "target": resolve(device).target, "check": False}
    shapes = {name: array.shape for name, array in feeds_for(model, batch, steps).items()}
    with tg.compile(model, shapes=shapes, **settings) as engine:
        for seed in range(2):  # the second call must not see the words of the first
            found = engine.run(feeds := feeds_for(model, batch, steps, seed))
            for name, expected in models.run(model, feeds).items():
                checks.assert_close(found[name], expected, 5e-3)


def fixed_steps(model, steps):
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = steps
    return model
