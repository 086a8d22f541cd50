"""Running plans on this processor, whichever instruction set they were generated for.

Code for one that it lacks is compiled for this one, with plain IR in the place of its dot product intrinsic.
Every port, the weights, the arena and the scratch end at a page that may not be touched.
"""

import ctypes
import mmap
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from tensorgraft.backends.cpu.build import build
from tensorgraft.ir import reference
from tensorgraft.runtime.cpu import executor, isa, jit

needs_kernels = pytest.mark.skipif(not isa.supported(), reason="no code is generated for this processor")
INSTRUCTION_SETS = [pytest.param(each, id=each.name) for each in isa.ALL]


def _emulated(source, wanted):
    lanes, depth = wanted.lanes, wanted.depth
    declared = next(
        (line for line in source.splitlines() if line.startswith("declare") and wanted.dot in line), None
    )
    if declared is None:
        return source
    types = declared[declared.index("(") + 1 : -1].split(", ")
    words, narrow, wide = (
        f"<{lanes} x i32>",
        f"<{lanes * depth} x i{32 // depth}>",
        f"<{lanes * depth} x i32>",
    )
    names = ["%s0", "%a", "%b"][-len(types) :]
    lines = [
        f"define internal {words} @dot({', '.join(map(' '.join, zip(types, names, strict=True)))}) noinline {{"
    ]
    if len(types) == 2:
        lines.append(f"%s0 = bitcast {words} zeroinitializer to {words}")
    for name, extend in (("a", "zext" if wanted.unsigned else "sext"), ("b", "sext")):
        lines += (
            f"%{name}1 = bitcast {types[-1]} %{name} to {narrow}",
            f"%{name}2 = {extend} {narrow} %{name}1 to {wide}",
        )
    lines.append(f"%products = mul {wide} %a2, %b2")
    for step in range(depth):
        picks = ", ".join(f"i32 {lane * depth + step}" for lane in range(lanes))
        lines.append(f"%t{step} = shufflevector {wide} %products, {wide} poison, {words} <{picks}>")
        lines.append(f"%s{step + 1} = add {words} %s{step}, %t{step}")
    body = "\n".join([*lines, f"ret {words} %s{depth}", "}"])
    return source.replace(declared, body).replace(f"@{wanted.dot}(", "@dot(")


def plan_for(program, wanted, at):
    if wanted in isa.supported():
        return build(program, wanted, at)
    host, compiled = isa.supported()[0], jit.compiled
    with mock.patch.object(jit, "compiled", lambda source, _: compiled(_emulated(source, wanted), host)):
        return replace(build(program, wanted, at), target=host.name)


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
    def placed(shape, dtype):
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return guarded(nbytes, at_start=at_start).view(dtype).reshape(shape)

    with (
        mock.patch.object(executor, "aligned_bytes", guarded),
        mock.patch.object(executor.cpus, "thread_count", lambda **_: threads),
    ):
        ready = executor.CpuExecutor(plan)
    point = ready.measure(inputs, sizes)
    ports = [placed(port.shape_at(plan.sizes(point)), port.dtype) for port in plan.inputs + plan.outputs]
    for port, array in zip(ports, inputs, strict=False):
        port[...] = array
    ready.run([port.ctypes.data for port in ports], point, GuardedWorkspace(at_start))
    return [port.copy() for port in ports[len(inputs) :]]


def answers(program, wanted, inputs, **options):
    sizes = reference.measured(program, inputs)
    return run(plan_for(program, wanted, sizes), inputs, sizes, **options)
