"""PyTorch's own transformer, and modules that are called as Hugging Face's are."""

import functools

import tensorgraft as tg
from tests.pytorch.modules import torch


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
