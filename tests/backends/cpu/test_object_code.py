"""LLVM's code for each instruction set, with its real intrinsics, whether or not this machine can run it."""

import re
from unittest import mock

import pytest

from tensorgraft.backends.cpu.build import build
from tensorgraft.ir.expression import RESULT, apply
from tensorgraft.runtime.cpu import jit, scheduler
from tensorgraft.shapes.dim import BATCH
from tests.backends.cpu import programs
from tests.backends.cpu.running import INSTRUCTION_SETS, needs_kernels
from tests.backends.cuda import programs as common

pytestmark = [needs_kernels, pytest.mark.parametrize("wanted", INSTRUCTION_SETS)]
SILU = apply("Mul", RESULT, apply("Sigmoid", RESULT))
DOT = {
    "avx512_vnni": r"\tvpdp(?:bu|ws)sd\t.*zmm",
    "avx_vnni": r"\{vex\}\tvpdp(?:bu|ws)sd\t.*ymm",
    "avx512": r"vpmaddwd\t.*zmm",
    "avx2": r"vpmaddwd\t.*ymm",
    "neon_dot": r"sdot\t",
}
FMA = {16: r"vfmadd\d+ps\t.*zmm", 8: r"vfmadd\d+ps\t.*ymm", 4: r"fmla\tv\d+\.4s"}


def assembly(sources, wanted):
    machine = jit.target_machine(wanted)
    return "".join(machine.emit_assembly(jit.optimised(source, wanted)) for source in sources)


def kernels(program, wanted):
    with mock.patch.object(jit, "compiled") as compiled:
        build(program, wanted, {BATCH: 1})
    return list(dict.fromkeys(call.args[0] for call in compiled.call_args_list))


def calls(text):
    return set(re.findall(r"^\t(?:callq|bl)\t\*?(\w+)", text, re.MULTILINE))


def assert_inner_loop_is_in_registers(text, instruction):
    runs = re.findall(rf"{instruction}.*\n(?:(?:\t[^j].*\n)*.*{instruction})?", text)
    inner = max(runs, key=lambda run: len(re.findall(instruction, run)))
    assert len(re.findall(instruction, inner)) >= 6
    assert not re.search(r"mm\d.*%rsp|%rsp.*mm\d|\tq\d.*\[sp", inner)


@pytest.mark.parametrize(
    ("window", "groups", "bell"),
    [(1, 1, True), (3, 1, False), (3, 64, True)],
    ids=["1x1", "3x3", "depthwise"],
)
def test_an_int8_convolution_is_vector_code_without_spills(wanted, window, groups, bell):
    program = programs.make(
        lambda b: b.conv(b.input(16, 16, 64), 64, common.window(window), groups, SILU), bell=bell
    )
    text = assembly(kernels(program, wanted), wanted)
    assert_inner_loop_is_in_registers(text, DOT[wanted.name])
    assert not calls(text)
    assert not re.search(r"cvt+ss2si|fcvt\w+\t[wx]\d", text)  # which round one number


def test_a_float_convolution_is_vector_code_without_spills(wanted):
    program = common.make(common.padded_convolution, "float32")
    assert_inner_loop_is_in_registers(assembly(kernels(program, wanted), wanted), FMA[wanted.lanes])


def test_other_kernels_and_the_pool_call_only_the_c_library(wanted):
    sources = [source for _, source in scheduler.functions(wanted).values()]
    for case, dtype in (
        (common.slices_pads_and_resizes, "float16"),
        (common.first_of_equal_extremes, "float32"),
        (common.max_pool_of_negative_values, "bfloat16"),
        (common.encoders.CASES[0], "int8"),
    ):
        sources += kernels(common.make(case, dtype), wanted)
    assert {"syscall"} <= calls(assembly(sources, wanted)) <= {"syscall", "sched_yield", "memmove"}
