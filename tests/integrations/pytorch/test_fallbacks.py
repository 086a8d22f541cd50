"""Operations that stay in PyTorch: why they do, what they cost, and saving a module that has some."""

import pytest

import tensorgraft as tg
from tests.integrations.pytorch.modules import Net, assert_close, images, mirror, module_of, nn, torch


def reasons(engine):
    return {fallback.op: fallback.reason for fallback in engine.summary().fallbacks}


def test_recurrent_layers_compile_with_a_free_length_and_are_saved(tmp_path):
    def forward(self, x):
        y, (_, cell) = self.lstm(x)
        return self.rnn(self.gru(y)[0])[0], cell

    lstm = nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True, dropout=0.5)
    gru, rnn = nn.GRU(8, 3, batch_first=True), nn.RNN(3, 2, bias=False, nonlinearity="relu", batch_first=True)
    model = module_of(forward, lstm=lstm, gru=gru, rnn=rnn)
    engine = tg.compile(model, torch.randn(2, 5, 8), device="cpu", min_segment_size=1)
    assert reasons(engine).keys() == {"LSTM", "GRU", "RNN"}  # ONNX Runtime's, and not PyTorch's
    engine.save(tmp_path / "model.tge")
    assert_close(tg.load(tmp_path / "model.tge", "cpu")(x := torch.randn(3, 7, 8)), model(x))


def test_only_host_tensors_that_vary_keep_an_operation_from_another_device():
    from tensorgraft.integrations.pytorch.exporting.operations import Operations
    from tensorgraft.integrations.pytorch.tracing.trace import FlatModule, trace

    def forward(self, x, step):
        return [x / torch.tensor(4.0).sqrt() + torch.arange(8).to(x.device) - step]

    inputs = torch.empty(2, 8, device="meta"), torch.tensor(3.0)
    traced = trace(FlatModule(forward, nn.Module()), inputs, [(), ()])
    nodes = Operations(traced, traced.arguments[2:], torch.device("meta")).host_nodes()
    assert {node.op: bool(node.reason) for node in nodes} == {"aten.div": 0, "aten.add": 0, "aten.sub": 1}


def test_an_excluded_recurrent_layer_is_counted():
    def forward(self, x):
        return self.gru(self.first(x).relu() * 2)[0]

    model = module_of(forward, first=nn.Linear(8, 16), gru=nn.GRU(16, 2, batch_first=True))
    engine = tg.compile(model, torch.randn(2, 5, 8), device="cpu", exclude_ops=["aten.gru"])
    assert engine.summary().compiled_fraction == pytest.approx(8 * 16 / (8 * 16 + 3 * 2 * (16 + 2)))
    assert_close(engine(x := torch.randn(3, 4, 8)), model(x))


def test_the_work_of_an_excluded_layer_is_counted_in_its_own_precision():
    engine = tg.compile(
        Net(), images(2), device="cpu", precision="int8", calibration=images(64), exclude_nodes="conv2d_1"
    )
    first, second, head = 8 * 64 * 27, 8 * 36 * 72, 32
    assert engine.summary().mac_fraction["fp32"] == pytest.approx(second / (first + second + head), abs=1e-3)


def test_a_region_that_takes_rows_of_tokens_is_counted_for_a_whole_sample():
    def forward(self, x):
        return self.second(mirror(self.first(x).flatten(0, 1))).relu() * 2

    model = module_of(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 12))
    engine = tg.compile(model, torch.randn(3, 5, 4), device="cpu", exclude_nodes="linear")
    assert engine.summary().compiled_fraction == pytest.approx(12 / 16)


def test_views_of_results_and_sizes_that_depend_on_the_data_are_saved(tmp_path):
    def forward(self, x):
        scores = self.layer(x).relu() * 2
        return scores, scores.t(), scores[scores[:, 0] > x[:, 0]]

    model = module_of(forward, layer=nn.Linear(4, 4))
    engine = tg.compile(model, torch.randn(3, 4), device="cpu")
    assert reasons(engine)["aten.index"] == "a shape depends on the data"
    assert reasons(engine)["aten.t"] == "the model returns it as a view of another tensor"
    engine.save(tmp_path / "model.tge")
    assert_close(tg.load(tmp_path / "model.tge", "cpu")(x := torch.randn(9, 4)), model(x))


def test_each_reason_names_what_is_so_and_a_failed_save_names_only_the_cause(tmp_path):
    def forward(self, x):
        return mirror(x), torch.rand_like(x), torch.fft.fft(x), x * x.sum().item(), x.double().tan()

    engine = tg.compile(module_of(forward), torch.randn(2, 4), device="cpu")
    assert reasons(engine).items() >= {
        ("tensorgraft_tests.mirror", "it is a custom operator"),
        ("aten.rand_like", "it draws random numbers"),
        ("aten.fft_fft", "it has a tensor of the type torch.complex64"),
        ("aten.mul", "it takes or gives a Python number that depends on the data"),
    }
    with pytest.raises(tg.ModelError, match=r"it uses aten\.rand_like, and it draws") as refusal:
        engine.save(tmp_path / "model.tge")
    assert "aten.sum" not in str(refusal.value)
