"""A recipe that needs no compiler. Its plans multiply by 6, and its float model by 7, to tell them apart."""

import functools
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from tensorgraft.errors import ModelError
from tensorgraft.runtime.engine.contents import Policy
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.plan import (
    INTERPRETER,
    MOST_ELEMENTS,
    Kernel,
    Launch,
    Plan,
    Pointer,
    Port,
    Schedule,
    resolve,
)
from tensorgraft.runtime.variant import HostModel, Spec, Variant
from tensorgraft.shapes.dim import BATCH
from tensorgraft.summary import Check, Summary
from tests import models

INPUTS = (Spec("x", ("batch", "width"), "float32"),)
OUTPUTS = (Spec("y", ("batch", "width"), "float32"),)
THREADS = 64

# to[i] = from[i] * factor[0], for i < width * batch
PTX = """
.version 8.0
.target {target}
.address_size 64
.visible .entry scale(.param .u64 to, .param .u64 from, .param .u64 factor, .param .u32 width,
                      .param .u32 batch, .param .u64 scratch, .param .u64 profile) {{
    .reg .pred past; .reg .u32 i, n, a, b; .reg .u64 offset, p; .reg .f32 x, f;
    {wait}
    mov.u32 a, %ctaid.x; mov.u32 b, %ntid.x; mov.u32 i, %tid.x; mad.lo.u32 i, a, b, i;
    ld.param.u32 a, [width]; ld.param.u32 b, [batch]; mul.lo.u32 n, a, b;
    setp.ge.u32 past, i, n; @past ret;
    mul.wide.u32 offset, i, 4;
    ld.param.u64 p, [factor]; ld.f32 f, [p];
    ld.param.u64 p, [from]; add.u64 p, p, offset; ld.f32 x, [p];
    mul.f32 x, x, f;
    ld.param.u64 p, [to]; add.u64 p, p, offset; st.f32 [p], x;
    ret;
}}
"""


def scale(standin, threads, to, source, factor, width, batch):
    """The same kernel, for the stand-in driver."""
    count = min(threads, width * batch)
    standin.array(to, count, "f")[:] = standin.array(source, count, "f") * standin.array(factor, 1, "f")


@functools.cache
def cubin(target):
    from triton import knobs

    wait = "griddepcontrol.wait;" if int(target.removeprefix("sm_")) >= 90 else ""
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "scale.ptx"), Path(folder, "scale.cubin")
        source.write_text(PTX.format(target=target, wait=wait))
        subprocess.run([knobs.nvidia.ptxas.path, f"--gpu-name={target}", source, "-o", result], check=True)
        return result.read_bytes()


class Interpreter:
    """Stands in for Triton's, which is far too slow for thousands of calls."""

    def __init__(self, plan):
        self.plan = plan

    def run(self, inputs, point):
        assert point == (len(inputs[0]),)
        assert 0 < resolve(self.plan.largest, self.plan.sizes(point)) <= MOST_ELEMENTS
        assert inputs[0].ctypes.data % 16 == 0
        return [inputs[0] * 2 * 3]


def plan(target, width, source="x", result="y", max_batch=1024):
    def scale(to, start, factor):
        return Launch("scale", "scale", (to, start, Pointer("weights", factor), width, size), tiles)

    size, tiles, offset, arena, largest = range(-1, -6, -1)
    formulas = (
        "batch", f"(batch*{width} + {THREADS - 1})//{THREADS}", "256*batch", f"{256 + 4 * width}*batch",
        f"batch*{MOST_ELEMENTS // max_batch}",
    )  # fmt: skip
    middle = Pointer("arena", offset)
    launches = scale(middle, Pointer("port", 0), 0), scale(Pointer("port", 1), middle, 4)
    return Plan(
        target=target,
        inputs=(Port(source, (size, width), "float32"),),
        outputs=(Port(result, (size, width), "float32"),),
        kernels={"scale": Kernel("scale", b"toy" if target == INTERPRETER else cubin(target), THREADS, 0)},
        weights=np.float32([2, 3]).tobytes(),
        schedules=(Schedule(1, launches, arena),),
        symbols=(BATCH,),
        formulas=formulas,
        largest=largest,
        separate_samples=True,
    )


def multiply(factor, source="x", result="y"):
    b = models.Builder()
    b.op("Mul", b.input(source, ("batch", "width")), float(factor), outputs=[result])
    return HostModel((source,), (result,), b.model(result).SerializeToString())


def built(target, width, *steps):
    steps = steps or (multiply(6) if target == "cpu" else plan(target, width),)
    summary = Summary(target, "fp32", {"x": (BATCH, width)}, (), (), {}, Check("not needed", "a toy"))
    return target, Variant((Spec("x", (BATCH, width), "float32"),), steps), summary


class Recipe:
    def __init__(self):
        self.widths = []  # of the builds begun
        self.may_build = threading.Event()
        self.may_build.set()
        self.error = ModelError("the width is unlucky.")

    def build(self, target, gpu, shapes):
        batch, width = shapes["x"]
        assert batch > 0
        self.widths.append(width)
        assert self.may_build.wait(30)
        if width == 13 and self.error:
            raise self.error
        return built(target, width)[1:]

    def host(self):
        return Variant(INPUTS, (multiply(7),))

    def to_files(self):
        return {"toy.json": b"{}"}


def engine(device, *steps, outputs=OUTPUTS, **options):
    """An engine that is built for a width of 5."""
    return Engine(Recipe(), device, INPUTS, outputs, [built(device.target, 5, *steps)], Policy(**options))


def batch(size=3, width=5, seed=0):
    """Whole numbers, so that products are exact."""
    return np.random.default_rng(seed).integers(1, 1000, (size, width)).astype(np.float32)
