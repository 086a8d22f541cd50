"""Tiny modules, and comparing with what PyTorch makes of them."""

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn


@torch.library.custom_op("tensorgraft_tests::mirror", mutates_args=())
def mirror(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1) * 2


mirror.register_fake(torch.empty_like)


class Net(nn.Module):
    """Two halves, with `middle` between them."""

    def __init__(self, middle=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm, self.second = (
            nn.Conv2d(3, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.Conv2d(8, 8, 3),
        )
        self.head, self.middle = nn.Linear(8, 4), middle or (lambda x: x)
        self.norm.running_mean.normal_(0, 0.2)
        self.eval()

    def forward(self, x):
        hidden = self.middle(self.norm(self.first(x)).relu_())
        return self.head(self.second(hidden).relu().mean((2, 3)).view(x.shape[0], -1))


def module_of(forward, **parts):
    """A module with these submodules and this `forward(self, ...)`."""
    module = type("Model", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module.eval()


def images(count, seed=0, size=8):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def error(actual, expected):
    return float((actual - expected).float().norm() / expected.float().norm())


class Cached(nn.Module):
    """Makes a table at its first call, from a tensor that is no buffer, as a detector makes its anchors."""

    def __init__(self):
        super().__init__()
        self.steps, self.table = torch.tensor([2.0, 3.0]), None

    def forward(self, x):
        if self.table is None:
            self.table = x.new_full(x.shape[-1:], self.steps[1], dtype=x.dtype)
        return x * self.table
