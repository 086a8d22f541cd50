"""PyTorch operators that `tg.custom_op` has defined."""

import pytest

import tensorgraft as tg
from tests.custom.test_custom_op import GATE, forgotten_afterwards  # noqa: F401
from tests.integrations.pytorch.modules import assert_close, nn, torch


@torch.library.custom_op("tensorgraft_tests::gate", mutates_args=())
def gate(x: torch.Tensor, bias: torch.Tensor, alpha: float) -> tuple[torch.Tensor, torch.Tensor]:
    return (x + bias + 1) * alpha, (x + bias > 0).int()


gate.register_fake(lambda x, bias, alpha: (torch.empty_like(x), torch.empty_like(x, dtype=torch.int32)))


class Gated(nn.Linear):
    def forward(self, x):
        y, signs = gate(super().forward(x), self.bias, alpha=0.5)
        return (y * signs).tanh()


@pytest.mark.parametrize("right", [True, False])
def test_the_operator_joins_the_engine_if_its_reference_agrees_with_pytorch(right):
    wrong = {"reference": lambda x, bias, alpha: (x, x > 0)}
    tg.custom_op("tensorgraft_tests::gate", **GATE | ({} if right else wrong))
    model = Gated(4, 5).eval()
    engine = tg.compile(model, torch.randn(2, 4), device="interpreter", precision="fp32", min_segment_size=1)
    assert [f.op for f in engine.summary().fallbacks] == ([] if right else ["tensorgraft_tests.gate"])
    x = torch.randn(3, 4)
    assert_close(engine(x), model(x))
