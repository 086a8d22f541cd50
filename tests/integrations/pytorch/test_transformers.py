"""PyTorch's own transformer, and modules that are called as Hugging Face's are."""

import functools

import pytest

import tensorgraft as tg
from tests.integrations.pytorch.modules import torch


def test_a_padded_transformer_encoder_is_one_segment_with_a_free_batch():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True)
    model = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()

    def batch(size):
        padding = torch.arange(6) > torch.arange(size)[:, None] + 2
        return {"src": torch.randn(size, 6, 16), "src_key_padding_mask": padding}

    engine, given = tg.compile(model, batch(2), device="interpreter", precision="fp32"), batch(3)
    (segment,) = engine.summary().segments
    assert engine.summary().fallbacks == ()
    assert [layer.kind for layer in segment.layers].count("Attention") == 1
    with torch.no_grad():
        torch.testing.assert_close(engine(**given), model(**given), atol=1e-4, rtol=0)


@pytest.mark.parametrize("device", ["cpu", "interpreter"])
def test_a_query_whose_keys_are_all_hidden_gives_zeros_as_in_pytorch(device):
    class Model(torch.nn.Module):
        def forward(self, q, k, seen, bias):
            attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
            return attend(q, k, k, seen), attend(q, q, q, bias, scale=0.3)

    torch.manual_seed(0)
    seen = (torch.arange(5) < torch.tensor([[3], [0]]))[:, None, None]
    given = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), seen, torch.where(seen, 0.5, -torch.inf)
    engine = tg.compile(Model().eval(), given, device=device, precision="fp32")
    assert [layer.kind for s in engine.summary().segments for layer in s.layers].count("Attention") == 2
    torch.testing.assert_close(engine(*given), Model()(*given), atol=1e-4, rtol=0)
    torch.testing.assert_close(engine(*given[:3], bias=given[3].tolist()), engine(*given))


def test_a_decorator_that_adds_a_keyword_does_not_meet_it_twice():
    def with_defaults(forward):
        @functools.wraps(forward)
        def wrapper(self, *args, **kwargs):
            return forward(self, *args, **kwargs | {"scale": kwargs.get("scale") or 2})

        return wrapper

    class Model(torch.nn.Module):
        @with_defaults
        def forward(self, x, scale=None):
            return x * scale

    x = torch.randn(2, 3)
    torch.testing.assert_close(tg.compile(Model().eval(), x, device="cpu")(x), 2 * x)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("mask_type", [None, 0, 1, 2])
def test_the_fused_layer_is_spelled_out_as_pytorch_computes_it(mask_type, norm_first):
    from tensorgraft.integrations.pytorch.tracing.fast_paths import DECOMPOSITIONS

    torch.manual_seed(0)
    x, shapes = torch.randn(3, 5, 8), {0: (5, 5), 1: (3, 5), 2: (3, 2, 5, 5)}
    mask = None if mask_type is None else (torch.rand(shapes[mask_type]) < 0.4) & (torch.arange(5) > 0)
    attention = [torch.randn(shape) / 3 for shape in ((24, 8), 24, (8, 8), 8)]
    rest = [torch.randn(shape) for shape in (8, 8, 8, 8, (6, 8), 6, (8, 6), 8)]
    calls = (
        (x, x, x, 8, 2, *attention, mask, True, norm_first, mask_type),
        (x, 8, 2, *attention, norm_first, norm_first, 1e-3, *rest, mask, mask_type),
    )
    for (fused, spelled), arguments in zip(DECOMPOSITIONS.items(), calls, strict=True):
        torch.testing.assert_close(spelled(*arguments), fused(*arguments), atol=1e-4, rtol=1e-4)


def test_torch_compile_takes_the_fast_path_of_an_encoder_layer():
    layer, x = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(2, 6, 16)
    torch.testing.assert_close(
        torch.compile(layer, backend=tg.pytorch.backend)(x), layer(x), atol=1e-4, rtol=0
    )
    summary = tg.pytorch.summaries()[-1]
    assert (len(summary.segments), summary.fallbacks) == (1, ())
