from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorgraft.errors import CalibrationError, InputError
from tensorgraft.graph import serialise
from tensorgraft.ir.tensor import Origin
from tensorgraft.quantize.recording import pipeline, stages
from tensorgraft.quantize.recording.collect import Recorder, collect
from tensorgraft.runtime import host
from tests import models
from tests.quantize.programs import cleaned

PROTO = models.resnet(size=16)
MODEL = cleaned(PROTO)
X = models.feeds(PROTO, batch=40)["x"]


def assert_alike(first, second):
    """Equal, but for ONNX Runtime's rounding, which may differ with the batch size."""
    assert first.samples == second.samples and first.statistics.keys() == second.statistics.keys()
    for origin, ours in first.statistics.items():
        theirs = second.statistics[origin]
        np.testing.assert_allclose([ours.low, ours.high], [theirs.low, theirs.high], rtol=1 / 32)
        np.testing.assert_allclose(ours.mean, theirs.mean, atol=1e-5)
        assert ours.count == theirs.count
        assert abs(ours.histogram - theirs.histogram).sum() <= ours.histogram.sum() / 1000


def test_statistics_are_those_of_the_models_values():
    b = models.Builder()
    hidden = b.op("Relu", b.conv(b.input("x", ("batch", 3, 16, 16)), 3, 4))
    proto = b.model(b.conv(hidden, 4, 2), hidden)
    statistics = collect(cleaned(proto), [{"x": X}]).statistics[Origin(hidden, 1)]
    np.testing.assert_allclose(
        statistics.mean, models.run(proto, {"x": X})[hidden].mean((0, 2, 3)), rtol=1e-4
    )


def test_threads_and_batch_sizes_give_the_same_calibration_and_unchanged_outputs():
    recorder, plain = Recorder(MODEL), host.session(serialise.whole(MODEL))
    requests = [{"x": x} for x in np.split(X[::-1].copy(), [1, 1, 4, 5, 17, 20, 33])]
    with ThreadPoolExecutor(4) as pool:
        for request, answer in zip(requests, pool.map(recorder.run, requests), strict=True):
            np.testing.assert_array_equal(answer["logits"], host.run(plain, request)[0])
    assert_alike(recorder.calibration(), collect(MODEL, [{"x": X}]))


def test_lone_samples_from_a_reused_buffer_are_run_together(monkeypatch):
    def loader():
        buffer = np.empty_like(X[:1])
        for sample in X:
            buffer[0] = sample
            yield {"x": buffer}

    expected, run, sizes = collect(MODEL, [{"x": X}]), stages.Stages.run, []
    monkeypatch.setattr(stages.Stages, "run", lambda self, x: sizes.append(len(x["x"])) or run(self, x))
    assert_alike(collect(MODEL, loader()), expected)
    assert sizes == [1, 16, 16, 7]


def test_a_model_that_takes_only_one_sample_of_its_free_batch_is_calibrated():
    b = models.Builder()
    hidden = b.op("Reshape", b.conv(b.input("x", ("batch", 3, 16, 16)), 3, 4), np.int64([1, 4, 16, 16]))
    calibration = collect(cleaned(b.model(b.conv(hidden, 4, 2))), [{"x": x[None]} for x in X])
    assert calibration.samples == len(X)
    assert calibration.statistics[Origin(hidden, 1)].count == len(X) * 256


@pytest.mark.parametrize("threads", ["1", "3", "16"])
def test_runs_on_their_own_threads_give_the_same_file_every_time(threads, monkeypatch):
    whole = collect(MODEL, [{"x": X}])
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setattr(pipeline, "_BYTES_A_RUN", 1)
    first, second = (collect(MODEL, [{"x": X}]) for _ in range(2))
    assert_alike(first, whole)
    assert first.to_bytes() == second.to_bytes()


def test_a_tensor_that_overflows_for_one_late_sample_has_no_statistics():
    b = models.Builder()
    first = b.conv(b.input("x", ("batch", 3, 16, 16)), 3, 4)
    square = b.op("Mul", first, first)
    model = cleaned(b.model(b.conv(square, 4, 2)))
    found = collect(model, [{"x": X}, {"x": X[:2] * 1e30}, {"x": X}]).statistics
    assert Origin(square, 1) not in found and found[Origin(first, 1)].count == 82 * 256


def test_an_error_on_another_thread_reaches_the_caller_and_nothing_counts(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    recorder = Recorder(MODEL)
    with pytest.raises(InputError), recorder.recording() as record:
        record({"x": X})
        record({"x": X[:, :2]})
    assert recorder.tally.merged is None


def test_calibrations_merge_into_that_of_all_the_data():
    more = X * 3
    merged = collect(MODEL, [{"x": X}]).merge(collect(MODEL, [{"x": more}]))
    assert_alike(merged, collect(MODEL, [{"x": X}, {"x": more}]))


def test_a_request_with_nan_is_answered_and_not_recorded():
    recorder = Recorder(MODEL)
    recorder.run({"x": X})
    assert recorder.run({"x": X[:2] * np.nan})["logits"].shape == (2, 10)
    assert_alike(recorder.calibration(), collect(MODEL, [{"x": X}]))


@pytest.mark.parametrize(
    ("data", "message"), [(X[:0], "empty"), (X[:1], "too few"), (X[:1].repeat(50, 0), "50 .* all alike")]
)
def test_data_that_says_nothing_is_refused(data, message):
    with pytest.raises(CalibrationError, match=message):
        collect(MODEL, [{"x": data}])


def test_few_different_samples_get_a_warning():
    with pytest.warns(UserWarning, match="5 different samples"):
        collect(MODEL, [{"x": X[:5]}] * 10)


@pytest.mark.parametrize("nbytes", [1, 4000])
def test_a_model_that_runs_in_stages_gives_the_same_calibration(nbytes, monkeypatch):
    whole = collect(MODEL, [{"x": X}])
    monkeypatch.setattr(stages, "STAGE_BYTES", nbytes)
    assert len(list(stages.Stages(MODEL, {origin.value for origin in whole.statistics}).run({"x": X}))) > 1
    assert_alike(collect(MODEL, [{"x": X}]), whole)


def test_no_stage_ends_while_a_sequence_is_alive(monkeypatch):
    b = models.Builder()
    first = b.conv(b.input("x", ("batch", 3, 16, 16)), 3, 4)
    pieces = b.op("SplitToSequence", first, axis=0)
    second = b.conv(first, 4, 4)
    last = b.conv(b.op("Add", second, b.op("ConcatFromSequence", pieces, axis=0)), 4, 2)
    proto = b.model(last)
    monkeypatch.setattr(stages, "STAGE_BYTES", 1)
    found = list(stages.Stages(cleaned(proto), {first, second, last}).run({"x": X}))
    assert [list(values) for values in found] == [[first], [second], [last]]
    np.testing.assert_allclose(found[-1][last], models.run(proto, {"x": X})[last], atol=1e-5)
