"""Log-mel front ends, whose spectra are complex in PyTorch."""

import tensorgraft as tg
from tests.integrations.pytorch.modules import assert_close, module_of, nn, torch


def test_a_log_mel_front_end_compiles_for_any_length():
    def forward(self, audio):
        spectrum = torch.stft(audio, 40, 16, window=torch.hann_window(40), return_complex=True)
        power = spectrum[..., :-1].abs() ** 2
        return self.filters(power.transpose(1, 2)).abs().add(1).log10(), spectrum.imag * 2

    model = module_of(forward, filters=nn.Linear(21, 8))
    engine = tg.compile(model, torch.randn(2, 200), device="cpu", precision="fp32")
    assert {each.op for each in engine.summary().fallbacks} <= {"STFT"}  # which ONNX Runtime runs faster
    assert len(engine.summary().sizes) == 2
    audio = torch.randn(3, 170) / 20  # ONNX Runtime's STFT is right to 1e-5 of the largest value
    for found, expected in zip(engine(audio), model(audio), strict=True):
        assert_close(found, expected)
