"""Whole encoders: each spelling becomes the same few layers, and answers as ONNX Runtime does."""

import numpy as np
import pytest

import tensorgraft as tg
from tensorgraft.ir import reference
from tensorgraft.ir.expression import Apply, Load, walk
from tensorgraft.ir.layer import Attention, Conv
from tests import encoders, models
from tests.backends.cuda.running import run
from tests.backends.cuda.test_kernels import each_way
from tests.encoders import LOWEST, TOKENS, WIDTH, WORDS, sentences
from tests.ir.checks import kinds, outlined, real_copies, whole

LAYER = ["Conv", *["Resample"] * 3, "Attention", "Conv", "Normalise", "Conv", "Conv", "Normalise"]
STYLES = [
    {},
    {"opset": 13, "norm": "pieces", "gelu": "tanh", "fill": -1e4},
    {"opset": 18, "norm": "rms", "gelu": "halved first", "mask": "coordinates"},
    {"attention": "sdpa", "mask": "indexed", "fill": -np.inf},
    {"attention": "sdpa", "mask": "coordinates", "projections": "tokens first"},
    {"attention": "stacked"},
    {"projections": "packed", "mask": "filled"},
    {"mask": "filled", "fill": -1e4},
    {"opset": 23, "attention": "node", "mask": "coordinates"},
]


def attentions(program):
    return [layer for layer in program.layers if isinstance(layer, Attention)]


@pytest.mark.parametrize("batch", ["batch", 3, 1])
@pytest.mark.parametrize("style", STYLES, ids=lambda style: "-".join(map(str, style.values())))
def test_every_spelling_gives_the_same_layers(style, batch):
    program = whole(encoders.text(2, batch=batch, **style), sentences(1 if batch == 1 else 3))
    first, second = attentions(program)
    assert isinstance(first.mask, Load)
    assert first.mask.tensor == second.mask.tensor
    mask = program.tensors[first.mask.tensor]
    assert (mask.shape[1:], mask.dtype) == ((1, 1, TOKENS), np.float32)
    tokens = [layer for layer in program.layers if program.tensors[layer.output].channels >= WIDTH]
    assert [type(layer).__name__ for layer in tokens] == ["Lookup", "Normalise", *LAYER, *LAYER]
    activation = tokens[-3].epilogue
    assert activation.operator == ("GeluTanh" if style.get("gelu") == "tanh" else "Gelu")
    assert sum(isinstance(node, Apply) for node in walk(activation)) == 1


@pytest.mark.parametrize("style", [{}, {"norm": "pieces", "gelu": "tanh"}])
def test_a_float16_file_gives_the_same_layers(style):
    feeds = {name: array[[0, 2]] for name, array in sentences().items()}
    program = whole(encoders.text(dtype=np.float16, fill=-65504, **style), feeds, tolerance=5e-3)
    assert [kind for kind in kinds(program) if kind != "Copy"] == ["Lookup", "Normalise", *LAYER]
    assert program.layers[-3].epilogue.operator.startswith("Gelu")


@pytest.mark.parametrize("batch", ["batch", 3])
@pytest.mark.parametrize("projections", ["apart", "packed"])
def test_a_class_token_joins_the_patches_in_one_layer(projections, batch):
    model = encoders.vision(batch=batch, projections=projections)
    program = whole(model, models.feeds(model, 3))
    assert kinds(program) == ["Copy", "Conv", "Resample", *LAYER]
    assert attentions(program)[0].mask is None


def test_positions_that_count_the_real_tokens_stay_in_the_segment():
    program = whole(encoders.text(positions="counted"), sentences())
    assert kinds(program).count("Lookup") == 1


def test_mean_pooling_transposes_nothing_and_does_not_expand_the_mask():
    program = whole(encoders.text(head="mean"), sentences())
    assert real_copies(program) == []
    assert kinds(program).count("Resample") == 3


@pytest.mark.parametrize("batch", ["batch", 3])
def test_a_classifier_computes_its_last_layer_for_one_token(batch):
    program = whole(encoders.text(2, head="first token", batch=batch), sentences())
    products = [layer for layer in program.layers if isinstance(layer, Attention | Conv)]
    assert [program.tensors[layer.output].shape[1] for layer in products[:-1]] == [TOKENS] * 6 + [1] * 4


def test_all_tokens_are_computed_when_they_are_an_output_too():
    b = encoders.Encoder(encoders.Style(head="first token", mask=None))
    x = b.layer(b.embeddings())
    program = whole(b.model(b.head(x), x), {"ids": sentences()["ids"]})
    assert program.tensors[attentions(program)[0].output].shape[1] == TOKENS


def test_attention_counts_both_of_its_products():
    program = whole(encoders.text(), sentences())
    assert program.macs(attentions(program)[0]) == 2 * TOKENS * TOKENS * WIDTH


@pytest.mark.parametrize("projections", ["apart", "tokens first"])
def test_calibration_finds_the_input_of_every_product(projections):
    model, data = encoders.text(projections=projections), sentences(32)
    calibration = tg.calibrate(model, [data])
    ((_, program),) = outlined(model, data).segments
    inputs = [program.tensors[layer.input] for layer in program.layers if isinstance(layer, Conv)]
    assert list(map(calibration.covers, inputs)) == [True] * 4


def test_a_node_left_to_the_host_keeps_attention_in_pieces():
    model, feeds = encoders.text(attention="sdpa", mask="indexed"), sentences(32)
    engine = tg.compile(
        model, calibration=[feeds], precision="int8", device="cpu", exclude_ops=["Softmax"], check=False
    )
    assert "Softmax" in [fallback.op for fallback in engine.summary().fallbacks]
    (expected,) = models.run(model, feeds).values()
    assert np.abs(engine(*feeds.values()) - expected).max() < 0.1 * np.abs(expected).max()


@pytest.mark.parametrize("device", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
class TestOnTheGpuBackend:
    @pytest.mark.parametrize(
        "style", [{"fill": LOWEST}, {"attention": "sdpa", "mask": "indexed", "fill": -np.inf}]
    )
    def test_huge_masks_and_empty_rows_give_the_float_answer_in_fp16(self, style, device):
        model, feeds = encoders.text(positions="counted", head="first token", **style), sentences()
        engine = tg.compile(model, feeds, precision="fp16", device=device, check=False)
        (expected,) = models.run(model, feeds).values()
        np.testing.assert_allclose(engine(*feeds.values()), expected, atol=0.02)

    @pytest.mark.parametrize("precision", ["fp16", "int8"])
    def test_an_id_out_of_range_spoils_its_own_sample_alone(self, precision, device):
        model, feeds = encoders.text(head="first token", attention="sdpa"), sentences(5)
        engine = tg.compile(
            model, calibration=[sentences(32)], precision=precision, device=device, check=False
        )
        good = engine(*feeds.values())
        feeds["ids"][2:, 3] = WORDS, -WORDS - 1, 2**32 + 5
        spoiled = engine(*feeds.values())
        np.testing.assert_array_equal(spoiled[:2], good[:2])
        assert np.isfinite(good).all()
        assert np.isnan(spoiled[2:]).all()

    def test_embeddings_and_their_normalisation_may_share_a_kernel(self, device):
        b = encoders.Encoder(encoders.Style())
        feeds = {"ids": sentences()["ids"]}
        program = whole(b.model(b.embeddings()), feeds)
        plans = each_way(program, device, limit=1)
        assert sorted(len(plan.schedules[0].launches) for plan in plans) == [1, 2, 2]
        first, *others = (run(plan, [feeds["ids"]], device) for plan in plans)
        np.testing.assert_allclose(first, reference.run(program, [feeds["ids"]]), atol=1e-5)
        np.testing.assert_array_equal(others, [first] * 2)
