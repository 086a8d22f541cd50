"""Samples a second through Triton Inference Server, beside the engine's own rate.

    python benchmarks/served.py resnet50.tge

Clients are processes that each keep one HTTP request in flight, in Triton's binary format.
"""

import argparse
import http.client
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tensorgraft as tg
from tensorgraft.compiler.check_data import stand_in

from triton_server import HOST, serving


def rate(call: Callable[[], object], seconds: float) -> float:
    """Calls a second, after a warm-up of half as long."""
    for duration in (seconds / 2, seconds):
        start, calls = time.perf_counter(), 0
        while time.perf_counter() < start + duration:
            call()
            calls += 1
    return calls / (time.perf_counter() - start)


def client(port: int, arrays: dict[str, np.ndarray], seconds: float) -> float:
    def described(name: str, array: np.ndarray) -> dict[str, object]:
        kind = array.dtype.name.replace("float", "fp").upper()
        size = {"binary_data_size": array.nbytes}
        return {"name": name, "shape": array.shape, "datatype": kind, "parameters": size}

    inputs = [described(name, array) for name, array in arrays.items()]
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = header + b"".join(array.tobytes() for array in arrays.values())
    connection = http.client.HTTPConnection(HOST, port)

    def call() -> None:
        fields = {"Inference-Header-Content-Length": str(len(header))}
        connection.request("POST", "/v2/models/model/infer", body, fields)
        response = connection.getresponse()
        answer = response.read()
        assert response.status == 200, answer

    return rate(call, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", type=Path)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--samples", type=int, nargs="+", default=[1, 8], help="in each request")
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    engine = tg.load(options.engine)

    def batch(size: int) -> dict[str, np.ndarray]:
        arrays = stand_in(engine.inputs, engine.summary().shapes_at(size))
        return {name: array + (array.dtype.kind == "i") for name, array in arrays.items()}  # no masked token

    def own_rate(size: int) -> str:
        arrays = batch(size)
        return f"{size * rate(lambda: engine.run(arrays), options.seconds / 3):,.0f} at batch {size}"

    with tempfile.TemporaryDirectory() as repository:
        tg.export(options.engine, repository, format="triton", name="model")
        processes = multiprocessing.get_context("spawn").Pool(options.clients)
        with processes, serving(Path(repository)) as (port, _):
            for samples in options.samples:
                rates = processes.starmap(
                    client, [(port, batch(samples), options.seconds)] * options.clients, 1
                )
                print(
                    f"{engine.device}, {options.clients} clients, {samples} a request: "
                    f"{samples * sum(rates):,.0f} samples/s served; "
                    f"the engine alone, from host arrays: {own_rate(samples)}, "
                    f"{own_rate(samples * options.clients)}"
                )


if __name__ == "__main__":
    main()
