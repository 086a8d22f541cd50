"""Which dimensions of a module are free, and what the summary says of the others."""

import pytest

import tensorgraft as tg
from tests.integrations.pytorch.modules import assert_close, mirror, module_of, nn, torch


def test_the_length_of_a_signal_is_free_and_its_channels_are_not_reported():
    model = nn.Sequential(nn.Conv1d(2, 4, 3, 2), nn.ReLU(), nn.Conv1d(4, 4, 3)).eval()
    engine = tg.compile(model, torch.randn(1, 2, 30), device="cpu")
    assert_close(engine(x := torch.randn(3, 2, 77)), model(x))
    assert not engine.summary().fixed


def test_equal_bounds_fix_the_batch_and_a_single_shape_does_not():
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    assert_close(tg.compile(model, x, device="cpu", shapes=(2, 4))(x[:1]), model(x[:1]))
    engine = tg.compile(model, x, device="cpu", shapes=((2, 4),) * 3)
    assert engine.inputs[0].shape == (2, 4)
    assert "equal bounds" in engine.summary().fixed["input[0]"]
    with pytest.raises(tg.InputError, match="has shape"):
        engine(x[:1])


def test_a_computation_or_a_size_that_the_exporter_shares_between_regions_costs_no_coverage():
    def forward(self, x):
        first = self.first(x.sigmoid()).tanh()
        rest = mirror(first[:, ::2])
        return self.second(rest.reshape(first.shape[0], -1, 4)).sum(1) + self.first(x.sigmoid()).sum(1)

    model = module_of(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4))
    engine = tg.compile(model, torch.randn(2, 6, 4), device="cpu")
    assert engine.summary().compiled_fraction == 1
    assert_close(engine(x := torch.randn(3, 9, 4)), model(x))


def test_a_shape_that_breaks_a_guard_is_served_only_if_the_operations_are_the_same():
    def forward(self, x):
        low = self.down(x).relu()
        low = low.contiguous() if x.shape[0] >= 64 else low.clamp(max=1e6) if x.shape[0] == 40 else low
        return self.up(low) + x

    model = module_of(forward, down=nn.Conv2d(2, 4, 4, 4), up=nn.ConvTranspose2d(4, 2, 4, 4))
    shapes = (1, 2, 4, 4), (2, 2, 16, 16), (64, 2, 32, 32)
    engine = tg.compile(model, torch.randn(shapes[1]), device="cpu", shapes=shapes)
    for shape in ((1, 2, 4, 4), (64, 2, 4, 8)):
        assert_close(engine(x := torch.randn(shape)), model(x))
    with pytest.raises(tg.InputError, match="computes something else"):
        engine(torch.randn(40, 2, 8, 8))  # its values would agree
