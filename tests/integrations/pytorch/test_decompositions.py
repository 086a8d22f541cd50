"""Operators that PyTorch's exporter writes wrongly."""

import tensorgraft as tg
from tests.integrations.pytorch.modules import nn, torch

functional = nn.functional


def fallbacks_of(work):
    """Those of an engine that gives PyTorch's answers, on numbers with zeros and large ones among them."""

    class Model(nn.Module):
        def forward(self, x):
            return work(x)

    x = (torch.randn(3, 2, 4, 6, generator=torch.Generator().manual_seed(0)) * 2).round()
    engine = tg.compile(Model().eval(), x, device="cpu", precision="fp32", min_segment_size=1)
    torch.testing.assert_close(engine(x), work(x), rtol=1e-4, atol=1e-4, equal_nan=True)
    return {fallback.op for fallback in engine.summary().fallbacks}


def test_they_are_compiled_in_other_terms():
    def work(x):
        other = x.flip(3)
        return [
            functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False, divisor_override=2),
            functional.logsigmoid(x * 50),
            torch.logaddexp(x * 50, 1 / other),
            torch.logaddexp2(x * 50, other),
            torch.atan2(x, other),
            (x.abs() + 1e-8).log(),
            1 / (x - 1e-12),
            functional.scaled_dot_product_attention(x, x, x, scale=-0.3),
            *(
                functional.interpolate(torch.cat([x, other, x], 3)[..., :14], mode=mode, **size)
                for mode in ("nearest", "nearest-exact")
                for size in ({"size": (6, 2)}, {"size": (10, 46)}, {"scale_factor": 1.7})
            ),
            *((1 / x).diagonal(*given) + 1 for given in ((0, 2, 3), (3, 2, 3), (1, -1, -2), (-1, 3, 2))),
        ]

    assert fallbacks_of(work) == set()


def test_writes_under_a_mask_and_splits_compile_with_a_free_batch():
    def work(x):
        y = x.clone()
        y[x > 1] = 0.5
        y[x[:, :, 0, 0] < 0] = torch.arange(6.0)
        y[:, x[0, :, :, 0] == 0] = -7
        first, second = torch.cat([x, y]).tanh().chunk(2)
        return y, x.masked_scatter(x[..., :1] > 0, x.flip(3)), first - second

    assert fallbacks_of(work) == set()


def test_those_with_no_other_terms_stay_in_pytorch():
    def work(x):
        resized = functional.interpolate(x, scale_factor=0.6, mode="bilinear", antialias=True)
        return resized, functional.avg_pool2d(x, 3, 2, ceil_mode=True, divisor_override=2)

    assert fallbacks_of(work) == {"aten._upsample_bilinear2d_aa", "aten.avg_pool2d"}
