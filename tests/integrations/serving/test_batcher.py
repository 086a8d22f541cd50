import numpy as np
import pytest

import tensorgraft as tg
from tests import models, networks
from tests.integrations.serving.cases import WORDS, encoder, text


def served(model, example, requests, device="cpu"):
    """The answers, and the shape of the first input in each call that gave them."""
    engine = tg.compile(model, example, device=device)
    batcher, run, calls = tg.serving.Batcher(engine), engine.run, []
    engine.run = lambda arrays: calls.append(next(iter(arrays.values())).shape) or run(arrays)
    return batcher.run(requests), calls


def assert_right(model, requests, answers):
    for request, answer in zip(requests, answers, strict=True):
        for name, expected in models.run(model, request).items():
            np.testing.assert_allclose(answer[name], expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("hidden", [0, 1])
def test_lengths_share_a_call_under_a_mask(hidden):
    model, requests = encoder(hidden=hidden), [text(n, rows, hidden) for n, rows in ((9, 1), (3, 2), (5, 1))]
    answers, calls = served(model, text(8), requests)
    assert calls == [(4, 9)]
    assert_right(model, requests, answers)


def test_a_model_that_averages_over_its_padding_is_not_padded():
    model, requests = encoder(masked_mean=False), [text(9), text(3), text(9)]
    answers, calls = served(model, text(8), requests)
    assert calls == [(2, 9), (1, 3)]
    assert_right(model, requests, answers)


def test_one_long_request_does_not_pad_all_the_others():
    assert served(encoder(), text(8), [text(400), text(4, 20), text(6, 20)])[1] == [(40, 6), (1, 400)]


def test_rows_that_depend_on_each_other_are_never_mixed():
    b = models.Builder()
    model = b.model(b.op("Softmax", b.input("x", ("batch", 4)), axis=0))
    requests = [models.feeds(model, seed=seed) for seed in range(3)]
    assert_right(model, requests, served(model, None, requests)[0])


def test_each_kind_of_bad_request_fails_alone():
    good = [text(n) for n in (4, 5, 6, 7)]
    bad = [{"ids": good[0]["ids"]}, text(5) | {"ids": np.full((1, 5), WORDS)}, text(5) | {"mask": [0.5]}]
    answers, _ = served(encoder(), text(8), good[:2] + bad + good[2:])
    assert all(isinstance(answer, tg.InputError) for answer in answers[2:5])
    assert_right(encoder(), good, answers[:2] + answers[5:])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_arrays_on_the_device_are_joined_and_split_there(device):
    model = networks.chain(depth=2)
    requests = [models.feeds(model, rows, seed=rows) for rows in (1, 3, 2)]
    with tg.transfer.TransferManager(device) as transfers:
        answers, calls = served(model, None, transfers.to_device(requests), device)
        assert calls == [(6, 16, 6, 6)]
        for request, answer in zip(requests, transfers.from_device(answers), strict=True):
            np.testing.assert_allclose(answer["y"], models.run(model, request)["y"], atol=0.02)
