"""Builds, runs, saves and loads a model past protobuf's 2 GiB, and reports each step's time and peak memory.

    python benchmarks/large_model.py [--device cpu] [--target sm_90] [--precision int8]

It needs about 8 GB of memory and 7 GB of temporary disk.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx

import tensorgraft as tg

WIDTH, LAYERS = 4096, 34
X = np.random.default_rng(0).standard_normal((64, WIDTH), np.float32)


@contextmanager
def step(name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{name}: {time.process_time() - start:.1f} s of CPU, peak so far {peak:.1f} GB", flush=True)


def write(folder: Path) -> np.ndarray:
    """The model's files. Returns what NumPy makes of the same layers."""
    graph, random, name, y = onnx.GraphProto(name="large"), np.random.default_rng(1), "x", X
    with (folder / "weights").open("wb") as file:
        for index in range(LAYERS):
            weight = (random.random((WIDTH, WIDTH), np.float32) - 0.5) / WIDTH**0.5
            where = {"location": "weights", "offset": file.tell(), "length": weight.nbytes}
            graph.initializer.add(
                name=f"w{index}",
                data_type=onnx.TensorProto.FLOAT,
                dims=weight.shape,
                data_location=onnx.TensorProto.EXTERNAL,
                external_data=[{"key": key, "value": str(value)} for key, value in where.items()],
            )
            weight.tofile(file)
            graph.node.add(op_type="MatMul", input=[name, f"w{index}"], output=[f"product{index}"])
            graph.node.add(op_type="Add", input=[name, f"product{index}"], output=[name := f"sum{index}"])
            y = y + y @ weight
    for side, value in ((graph.input, "x"), (graph.output, name)):
        side.append(onnx.helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, ("batch", WIDTH)))
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)]), folder / "model.onnx"
    )
    print(f"weights: {(folder / 'weights').stat().st_size / 1e9:.2f} GB", flush=True)
    return y


def run(engine: tg.Engine, expected: np.ndarray) -> None:
    with step(f"run on {engine.device}"):
        print(f"relative error: {np.linalg.norm(engine(X) - expected) / np.linalg.norm(expected):.2g}")


def build(folder: Path, expected: np.ndarray, options: dict[str, str]) -> None:
    with step("build"):
        calibration = X if options["precision"] == "int8" else None
        engine = tg.compile(folder / "model.onnx", calibration=calibration, check=False, **options)
    if not options["target"]:
        run(engine, expected)
    with step("save"):
        engine.save(folder / "model.tge")
    print(
        f"engine: {(folder / 'model.tge').stat().st_size / 1e9:.2f} GB, {engine.summary().mac_fraction}",
        flush=True,
    )


def load(folder: Path, expected: np.ndarray, device: str) -> None:
    with step("load, in a new process"):
        engine = tg.load(folder / "model.tge", device)
    run(engine, expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--target")
    parser.add_argument("--precision", default="auto")
    options = vars(parser.parse_args())
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes,
    ):
        expected = processes.submit(write, folder := Path(name)).result()
        processes.submit(build, folder, expected, options).result()
        processes.submit(load, folder, expected, options["device"]).result()


if __name__ == "__main__":
    main()
