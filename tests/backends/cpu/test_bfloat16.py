"""BF16 products: natively where the processor has them, and otherwise with the instruction emulated."""

from dataclasses import replace

import pytest

import tensorgraft as tg
from tensorgraft.runtime.cpu import isa
from tensorgraft.runtime.engine.engine import Engine
from tests import networks
from tests.backends.cpu.running import NAMED, emulating, needs_kernels, tactics
from tests.backends.cpu.test_kernels import check
from tests.backends.cpu.test_object_code import assembly, assert_inner_loop_is_in_registers, kernels
from tests.backends.cuda import programs

pytestmark = needs_kernels
WANTED = NAMED["avx512_bf16"]
MODEL = networks.chain(depth=3)
DATA = networks.data(MODEL)


def convolution(inputs, size, **window):
    return lambda b: b.conv(
        b.input(5, 6, inputs), 70, programs.window(size, **window), epilogue=programs.RELU
    )


@pytest.mark.parametrize(("inputs", "size"), [(2, 1), (70, 1), (3, 2), (18, 3), (3, 3), (35, 1)])
def test_an_even_depth_multiplies_pairs_and_an_odd_one_float32(inputs, size):
    plan = check(convolution(inputs, size, stride=2, before=size // 2), "bfloat16", WANTED)
    assert any("bfloat16" in tactic for tactic in tactics(plan)) == (inputs * size % 2 == 0)


def test_the_product_is_one_instruction_without_spills():
    text = assembly(kernels(programs.make(convolution(64, 1), "bfloat16"), WANTED), WANTED)
    assert_inner_loop_is_in_registers(text, r"vdpbf16ps\t.*zmm")


@pytest.mark.parametrize(
    ("built", "loaded", "expected"), [(True, True, "bf16"), (True, False, "fp32"), (False, True, "fp32")]
)
def test_an_engine_runs_in_bf16_only_if_it_was_checked_so_and_the_processor_has_it(
    built, loaded, expected, tmp_path, monkeypatch
):
    host = isa.supported()[0]
    processors = {True: replace(host, dot_bf16=WANTED.dot_bf16), False: replace(host, dot_bf16=None)}
    with emulating(processors[True]):
        monkeypatch.setattr(isa, "chosen", lambda: processors[built])
        engine = tg.compile(MODEL, calibration=DATA, precision="bf16", device="cpu")
        assert (engine.summary().precision, engine.summary().check.status) == (
            "bf16" if built else "fp32",
            "passed",
        )
        engine.save(path := tmp_path / "model.tge")
        monkeypatch.setattr(isa, "chosen", lambda: processors[loaded])
        saved = tg.load(path, "cpu")
        rebuilt = Engine(saved.recipe, saved.device, saved.inputs, saved.outputs)
        error = networks.error(rebuilt, MODEL, DATA)
    assert rebuilt.summary().precision == expected
    assert 1e-4 < error < 2e-2 if expected == "bf16" else error < 1e-5
