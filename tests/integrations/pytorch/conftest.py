import functools

import pytest


@pytest.fixture(autouse=True)
def inference():
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture(autouse=True, scope="session")
def one_registry():
    """PyTorch's exporter builds the same table of translations for each export, in a third of its time."""
    registry = pytest.importorskip("torch.onnx._internal.exporter._registration").ONNXRegistry
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "from_torchlib", staticmethod(functools.cache(registry.from_torchlib)))
        yield


@pytest.fixture(autouse=True)
def remainders(request, monkeypatch):
    """The graphs that reach Inductor. Without a GPU they run as they are: its C++ takes many seconds each."""
    torch, graphs = pytest.importorskip("torch"), []
    real = torch._TorchCompileInductorWrapper.__call__

    def compile_graph(self, graph, inputs, **options):
        graphs.append(graph)
        return real(self, graph, inputs, **options) if request.node.get_closest_marker("gpu") else graph

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", compile_graph)
    return graphs
