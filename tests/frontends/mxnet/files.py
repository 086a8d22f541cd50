"""MXNet's two files, written from the description of their formats."""

import io
import json
import struct

import numpy as np

from tensorgraft.frontends.read import read
from tensorgraft.graph.clean import clean
from tests import models
from tests.models import to_bytes

MAGICS = {"V1": 0xF993FAC8, "V2": 0xF993FAC9, "V3": 0xF993FACA}
VERSIONS = ("V0", *MAGICS, "NPZ")
CODES = {
    "float32": 0, "float64": 1, "float16": 2, "uint8": 3, "int32": 4, "int8": 5, "int64": 6, "bool": 7,
    "bfloat16": 12,
}  # fmt: skip


def record(array, version="V2"):
    if version == "V0":
        head = struct.pack(f"<I{array.ndim}I", array.ndim, *array.shape)
    else:
        storage = b"" if version == "V1" else struct.pack("<i", 0)
        shape = struct.pack(f"<i{array.ndim}q", array.ndim, *array.shape)
        head = struct.pack("<I", MAGICS[version]) + storage + shape
    return head + struct.pack("<3i", 1, 0, CODES[array.dtype.name]) + array.tobytes()


def listing(records, names):
    encoded = [struct.pack("<Q", len(name.encode())) + name.encode() for name in names]
    return b"".join(
        [struct.pack("<3Q", 0x112, 0, len(records)), *records, struct.pack("<Q", len(names)), *encoded]
    )


def params(arrays, version="V2"):
    if version == "NPZ":
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()
    return listing([record(array, version) for array in arrays.values()], list(arrays))


class Net:
    """Builds a symbol a node at a time. Values are references, and arrays become parameters."""

    def __init__(self, key="attrs"):
        self.key, self.nodes, self.arrays = key, [], {}

    def variable(self, name="data", **attributes):
        return self.op("null", name=name, **attributes)

    def op(self, op, *inputs, name=None, **attributes):
        name = name or f"{op.lower()}{len(self.nodes)}"
        references = [
            self._parameter(f"{name}_{index}", value) if isinstance(value, np.ndarray) else value
            for index, value in enumerate(inputs)
        ]
        texts = {key: str(value) for key, value in attributes.items()}
        self.nodes.append({"op": op, "name": name, "inputs": references, self.key: texts})
        return [len(self.nodes) - 1, 0, 0]

    def document(self, *heads):
        return {"nodes": self.nodes, "heads": list(heads) or [[len(self.nodes) - 1, 0]]}

    def save(self, folder, *heads, epoch=0, version="V2"):
        (folder / f"net-{epoch:04d}.params").write_bytes(params(self.arrays, version))
        (path := folder / "net-symbol.json").write_text(json.dumps(self.document(*heads), indent=1))
        return path

    def _parameter(self, name, array):
        self.arrays[f"arg:{name}"] = array
        return self.variable(name)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def classifier():
    net = Net()
    x = net.op("_mul_scalar", net.variable(), scalar=0.5)
    x = net.op("Convolution", x, noise(8, 3, 3, 3), noise(8), kernel=(3, 3), num_filter=8, name="conv")
    x = net.op("BatchNorm", x, noise(8), noise(8, seed=1), noise(8, seed=2), np.exp(noise(8)))
    x = net.op("Activation", x, act_type="relu", name="relu")
    x = net.op("Pooling", x, kernel=(2, 2), stride=(2, 2), pooling_convention="full")
    x = net.op("Reshape", net.op("Pooling", x, global_pool=True, pool_type="avg"), shape=(0, -3, -2))
    net.op("FullyConnected", x, noise(5, 8), noise(5), num_hidden=5, name="fc")
    return net


def run(path, **inputs):
    """The outputs, from unoptimised ONNX Runtime."""
    return list(models.run(to_bytes(clean(read(path))), inputs).values())
