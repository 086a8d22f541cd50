import pytest

from tensorgraft.ir.passes import late_scaling
from tests.backends.cuda.whole_models import DEVICES, launches
from tests.ir.checks import started


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(late_scaling, "FEWEST_ELEMENTS", 0)


def block(kind, added=False):
    """Rows whose mean is twice their deviation, normalised for two products."""
    b, x = started(("batch", 5, 16), opset=23)
    x = b.op("Add", b.op("MatMul", x, b.weight(16, 768, scale=0.25)), 2.0)
    y = b.op(kind, x, b.weight(768), *[b.weight(768)] * (kind == "LayerNormalization"))
    first, second = (b.op("MatMul", y, b.weight(768, 24, scale=0.03)) for _ in range(2))
    gated = b.op("Mul", b.op("Gelu", b.op("Add", first, b.weight(24))), second)
    return b.model(b.op("Add", b.op("MatMul", gated, b.weight(24, 768, scale=0.2)), y if added else x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["LayerNormalization", "RMSNormalization"])
def test_products_scale_their_own_rows(kind, device):
    found = [text.split()[0] for text in launches(block(kind), device)]
    assert found.count("across_channels") == 1
    assert not {"layer", "rms"} & {*found}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("added", "precision"), [(True, "fp16"), (False, "int8")])
def test_rows_that_are_added_or_quantized_are_still_normalised(added, precision, device):
    assert any(
        "layer norm" in text for text in launches(block("LayerNormalization", added), device, precision)
    )
