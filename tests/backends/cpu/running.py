"""Running plans on this processor, whichever instruction set they were generated for.

Code for one that it lacks is compiled for this one, with plain IR in the place of its product intrinsics.
Every port, the weights, the arena and the scratch end at a page that may not be touched.
"""

import ctypes
import mmap
import re
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest

from tensorgraft.backends.cpu.build import build
from tensorgraft.ir import reference
from tensorgraft.runtime.cpu import executor, isa, jit, steps

needs_kernels = pytest.mark.skipif(not isa.supported(), reason="no code is generated for this processor")
NAMED = {each.name: each for each in isa.ALL}
# The one with BF16 has the other kernels of avx512_vnni.
INSTRUCTION_SETS = [pytest.param(each, id=each.name) for each in isa.ALL if not each.dot_bf16]


def _emulated(source, intrinsic, *, depth, bits, unsigned, saturates=False):
    """The intrinsic sums `depth` products of `bits`-bit factors into each lane, as the manuals say."""
    declared = re.search(rf"declare (<(\d+) x (i\d+)>) @{re.escape(intrinsic)}\((.*)\)", source)
    if not declared:
        return source
    result, lanes, types = declared[1], int(declared[2]), declared[4].split(", ")
    words, narrow, wide = f"<{lanes} x i32>", f"<{lanes * depth} x i{bits}>", f"<{lanes * depth} x i32>"
    parameters = ", ".join(map(" ".join, zip(types, ["%s0", "%a", "%b"][-len(types) :], strict=True)))
    lines = [f"define internal {result} @emulated.{intrinsic}({parameters}) noinline {{"]
    if len(types) == 2:
        lines.append(f"%s0 = bitcast {words} zeroinitializer to {words}")
    for name, extend in (("a", "zext" if unsigned else "sext"), ("b", "sext")):
        lines.append(f"%{name}1 = bitcast {types[-1]} %{name} to {narrow}")
        lines.append(f"%{name}2 = {extend} {narrow} %{name}1 to {wide}")
    lines.append(f"%products = mul {wide} %a2, %b2")
    for step in range(depth):
        picks = ", ".join(f"i32 {lane * depth + step}" for lane in range(lanes))
        lines.append(f"%t{step} = shufflevector {wide} %products, {wide} poison, {words} <{picks}>")
        lines.append(f"%s{step + 1} = add {words} %s{step}, %t{step}")
    total = f"%s{depth}"
    if saturates:
        lines.append(f"%low = call {words} @llvm.smin({words} {total}, {words} splat (i32 32767))")
        lines.append(f"%both = call {words} @llvm.smax({words} %low, {words} splat (i32 -32768))")
        lines.append(f"{(total := '%short')} = trunc {words} %both to {result}")
    body = "\n".join([*lines, f"ret {result} {total}", "}"])
    return source.replace(declared[0], body).replace(f"@{intrinsic}(", f"@emulated.{intrinsic}(")


def _emulated_bf16(source, intrinsic, lanes):
    """The upper halves' product is added first, and then the lower ones'."""
    real, words = f"<{lanes} x float>", f"<{lanes} x i32>"
    lines = [f"define internal {real} @emulated.bf16({real} %s0, {words} %a, {words} %b) noinline {{"]
    for step, (widen, operand) in enumerate((("and", -65536), ("shl", 16))):
        for name in "ab":
            lines.append(f"%{name}w{step} = {widen} {words} %{name}, splat (i32 {operand})")
            lines.append(f"%{name}{step} = bitcast {words} %{name}w{step} to {real}")
        lines.append(f"%p{step} = fmul {real} %a{step}, %b{step}")
        lines.append(f"%s{step + 1} = fadd {real} %s{step}, %p{step}")
    body = "\n".join([*lines, f"ret {real} %s2", "}"])
    return re.sub(rf"declare .* @{intrinsic}\(.*\)", body, source).replace(
        f"@{intrinsic}(", "@emulated.bf16("
    )


def emulating(wanted):
    """A context in which code for that instruction set is compiled for this processor."""
    host, compiled = isa.supported()[0], jit.compiled

    def for_host(source, _):
        for intrinsic, depth in ((wanted.dot8, 4), (wanted.dot16, 2)):
            if intrinsic:
                unsigned = wanted.unsigned and depth == 4
                source = _emulated(source, intrinsic, depth=depth, bits=32 // depth, unsigned=unsigned)
        if wanted.pairs:
            source = _emulated(source, wanted.pairs, depth=2, bits=8, unsigned=True, saturates=True)
        if wanted.dot_bf16:
            source = _emulated_bf16(source, wanted.dot_bf16, wanted.lanes)
        return compiled(source, host)

    return mock.patch.object(jit, "compiled", for_host)


def plan_for(program, wanted, at):
    if wanted in isa.supported():
        return build(program, wanted, at)
    host = isa.supported()[0]
    if wanted.is_x86 and not host.is_x86:
        pytest.skip("only the products of x86 are emulated")
    if wanted.lanes > host.lanes:
        wanted = replace(wanted, packs=None, scale=None)
    with emulating(wanted):
        return replace(build(program, wanted, at), target=host.name)


def tactics(plan):
    return [launch.work.tactic for launch in plan.schedules[0].launches]


def guarded(nbytes, *, at_start=False):
    """Bytes that hold NaN, between two pages that fault. They touch the one after them, or the one before."""
    size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for page in (0, size + mmap.PAGESIZE):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0)
    return memory[mmap.PAGESIZE + (0 if at_start else size - nbytes) :][:nbytes]


class GuardedWorkspace:
    def __init__(self, at_start):
        self.lock, self.at_start = mock.MagicMock(), at_start

    def arena(self, size):
        self.memory = guarded(size, at_start=self.at_start)
        return self.memory.ctypes.data


def run(plan, inputs, sizes, *, threads=1, at_start=False):
    """However small a step is, it is shared between all the threads."""

    def placed(shape, dtype):
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return guarded(nbytes, at_start=at_start).view(dtype).reshape(shape)

    with (
        mock.patch.object(executor, "aligned_bytes", partial(guarded, at_start=at_start)),
        mock.patch.object(executor.cpus, "thread_count", lambda **_: threads),
    ):
        ready = executor.CpuExecutor(plan)
    point = ready.measure(inputs, sizes)
    ports = [placed(port.shape_at(plan.sizes(point)), port.dtype) for port in plan.inputs + plan.outputs]
    for port, array in zip(ports, inputs, strict=False):
        port[...] = array
    with mock.patch.object(steps, "_PART_CYCLES", 1):
        ready.run([port.ctypes.data for port in ports], point, GuardedWorkspace(at_start))
    return [port.copy() for port in ports[len(inputs) :]]


def assert_exact(program, plan, inputs, sizes=None):
    """Bit for bit as the layer reference, on several counts of threads and against either guard page."""
    sizes = sizes or reference.measured(program, inputs)
    expected = reference.run(program, inputs, sizes)
    for threads, at_start in ((1, False), (2, True), (3, False), (7, True)):
        actual = run(plan, inputs, sizes, threads=threads, at_start=at_start)
        for got, want in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(got, want, f"on {threads} threads", strict=True)
    return expected
