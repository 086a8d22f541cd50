"""How the front end's CPU time and memory grow with the number of nodes.

    python benchmarks/scaling.py [--nodes 2000 20000] [--graphs chain diamonds fallbacks]

Each size runs in its own process. Growth is the ratio of their costs per node: 1 is linear.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx

from tensorgraft.frontends.read import read
from tensorgraft.graph.clean import clean
from tensorgraft.graph.specialise import specialise
from tensorgraft.ir.lowering import lower
from tensorgraft.ir.passes.fusion import fuse
from tensorgraft.partition.onnx import partition
from tensorgraft.quantize.accumulator import Accumulator
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.convert import quantize
from tensorgraft.quantize.precision import Precisions
from tensorgraft.quantize.scheme import GPU
from tensorgraft.shapes.dim import BATCH
from tensorgraft.summary import table

CHANNELS = 8
SHAPE = (BATCH, CHANNELS, 4, 4)


class Graph:
    def __init__(self) -> None:
        self.proto = onnx.GraphProto(name="scaling")
        self._random = np.random.default_rng(0)

    def op(self, op: str, *inputs: str) -> str:
        name = f"{op}{len(self.proto.node)}"
        self.proto.node.add(op_type=op, name=name, input=inputs, output=[name])
        return name

    def constant(self, *shape: int) -> str:
        name = f"constant{len(self.proto.initializer)}"
        array = self._random.uniform(0.1, 0.2, shape).astype(np.float32)
        self.proto.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name

    def conv(self, x: str) -> str:
        return self.op("Conv", x, self.constant(CHANNELS, CHANNELS, 1, 1))


def chain(g: Graph, x: str) -> str:
    return g.op("Relu", g.op("BatchNormalization", g.conv(x), *(g.constant(CHANNELS) for _ in range(4))))


def diamonds(g: Graph, x: str) -> str:
    return g.op("Relu", g.op("Add", g.conv(g.op("Relu", g.conv(x))), x))


def fallbacks(g: Graph, x: str) -> str:
    """Hardmax stays with the host, and a shortcut goes around it."""
    return g.op("Add", g.op("Hardmax", g.op("Relu", g.conv(x))), x)


def pointwise(g: Graph, x: str) -> str:
    """One expression without end, which also reads the model's input throughout."""
    return g.op("Tanh", g.op("Add", x, "x"))


BLOCKS = {block.__name__: block for block in (chain, diamonds, fallbacks, pointwise)}


def write(block: Callable[[Graph, str], str], nodes: int, path: Path) -> None:
    g, x = Graph(), "x"
    while len(g.proto.node) < nodes:
        x = block(g, x)
    g.proto.input.append(onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, SHAPE))
    g.proto.output.append(onnx.helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, SHAPE))
    onnx.save(onnx.helper.make_model(g.proto, opset_imports=[onnx.helper.make_opsetid("", 18)]), path)


def measure(path: Path) -> dict[str, float]:
    """Seconds for each stage, and the megabytes that the process grew by."""
    costs, before = {}, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        start = time.process_time()
        yield
        costs[f"{name} (s)"] = time.process_time() - start

    with stage("read"):
        model = read(path)
    with stage("clean"):
        model = clean(model)
    with stage("specialise"):
        model = specialise(model, {"x": SHAPE})
    with stage("partition"):
        parts = [part for part in partition(model).parts if part.compiled]
    with stage("lower"):
        programs = [lower(part.nodes, part.inputs, part.outputs) for part in parts]
    with stage("fuse"):
        programs = [fuse(program) for program in programs]
    counter = Accumulator()
    counter.add(counter.count(np.random.default_rng(0).normal(size=(256, CHANNELS)), 1, factor=True))
    noise = counter.statistics()
    origins = (tensor.origin for program in programs for tensor in program.tensors.values() if tensor.origin)
    calibration = Calibration("", 256, dict.fromkeys(origins, noise))
    with stage("quantize"):
        programs = [quantize(program, Precisions("int8"), calibration, GPU, "auto") for program in programs]
    costs["all (s)"] = sum(costs.values())
    return costs | {"memory (MB)": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nodes", type=int, nargs=2, default=[2000, 20000])
    parser.add_argument("--graphs", nargs="+", choices=BLOCKS, default=list(BLOCKS))
    arguments = parser.parse_args()
    few, many = arguments.nodes
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes,
    ):
        for name in arguments.graphs:
            paths = [Path(folder, f"{nodes}.onnx") for nodes in arguments.nodes]
            list(processes.map(write, [BLOCKS[name]] * 2, arguments.nodes, paths))
            small, large = processes.map(measure, paths)
            rows = [
                (
                    key,
                    f"{cost:.2f}",
                    f"{large[key]:.2f}",
                    f"{large[key] * few / (max(cost, 1e-3) * many):.2f}",
                )
                for key, cost in small.items()
            ]
            print(table([(name, few, many, "growth"), *rows]), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
