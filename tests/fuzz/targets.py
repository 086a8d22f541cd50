"""The parsers that tensorgraft has of its own. Each check returns whether the input was accepted.

An input holds what is inside a file's checksums, which the check then computes. If the input's first part is
not empty, it is the file itself, so that the container is fuzzed too. A check that raises has found a fault.
"""

import io
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tensorgraft as tg
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.frontends.bounds import require_inputs
from tensorgraft.frontends.mxnet import checkpoint, operators
from tensorgraft.frontends.mxnet.convert import OPERATORS
from tensorgraft.graph import serialise
from tensorgraft.graph.clean import clean
from tensorgraft.ir.tensor import Origin
from tensorgraft.quantize.calibration import MAGIC, VERSION, Calibration
from tensorgraft.quantize.interchange import tensorrt
from tensorgraft.quantize.interchange.fixed import FixedScales, Scale
from tensorgraft.runtime.device import CPU
from tensorgraft.runtime.engine import archive
from tensorgraft.runtime.engine.contents import Policy
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.engine.file import load
from tests.frontends.mxnet import files as mxnet
from tests.fuzz.mutation import join, split
from tests.quantize.measuring import measure
from tests.runtime.engine import toy


class Target(NamedTuple):
    seeds: Callable[[Path], list[bytes]]
    check: Callable[[bytes, Path], bool]
    words: Sequence[str] = ()


def _zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as zipped:
        for name, data in members:
            zipped.writestr(name, data)
    return file.getvalue()


def engine_seeds(folder):
    model = serialise.from_bytes(toy.multiply(2).onnx)
    plan = toy.plan("interpreter", 5, "x", "a")
    built = toy.built("interpreter", 5, plan, toy.multiply(1, "a", "y"))
    summary = tg.compile(
        serialise.from_bytes(toy.multiply(2).onnx), toy.batch(), device="cpu", min_segment_size=1
    ).summary()
    recipe = Recipe(model, scales=FixedScales({"x": Scale(0.5, 3)}, {"mul0": np.float32([1])}))
    ranges = {"x": ((1, 4), (8, 6))}
    with Engine(recipe, CPU, toy.INPUTS, toy.OUTPUTS, [(*built[:2], summary)], Policy(ranges)) as engine:
        engine.save(path := folder / "seed.tge")
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    manifest = members.pop("engine.json")
    return [path.read_bytes(), join(b"", manifest, json.dumps(list(members)).encode(), *members.values())]


def check_engine(data, folder):
    whole, manifest, names, *members = split(data, 12)
    names = (
        name.decode("ascii", "replace") for name in dict.fromkeys(re.findall(rb'"([^"\0]{1,99})"', names))
    )
    others = [pair for pair in zip(names, members, strict=False) if pair[0] != "engine.json"]
    (path := folder / "fuzzed.tge").write_bytes(whole or _zipped([("engine.json", manifest), *others]))
    try:
        for built in archive.read(path).built:
            built.summary.format(layers=True).encode()
            json.dumps(built.summary.to_json())
        with load(path, "cpu") as engine:
            return bool(engine.recipe.parsed)
    except tg.FileError as error:
        assert path.name in str(error)
        return False


def calibration_seeds(folder):
    values = mxnet.noise(64, 2)
    statistics = {Origin("x", 1): measure(values, 1, factor=True)}
    small = {Origin("a/b", 0): measure(values[:1, :1], 0)}
    seeds = []
    for each in (statistics, small):
        whole = Calibration("0123456789abcdef", 64, each).to_bytes()
        header, _, body = zlib.decompress(whole.split(b"\n", 2)[2]).partition(b"\n")
        end = 8 + struct.unpack_from("<Q", body)[0]
        seeds += [whole, join(b"", header, body[8:end], body[end:])]
    return seeds


def check_calibration(data, folder):
    whole, header, table, arrays = split(data, 4)
    content = header + b"\n" + struct.pack("<Q", len(table)) + table + arrays
    try:
        found = Calibration.from_bytes(
            whole or b"%s %d\n%d\n" % (MAGIC, VERSION, len(content)) + zlib.compress(content, 1)
        )
    except tg.FileError:
        return False
    # What is accepted can be used.
    for statistics in found.merge(found).statistics.values():
        assert np.isfinite(statistics.mean).all() and np.isfinite(statistics.variance).all()
    for method in ("auto", "mse"):
        try:
            tensorrt.write_cache(folder / "cache", found, method)
        except tg.FileError as error:
            assert "name" in str(error)
    assert Calibration.from_bytes(found.to_bytes()).statistics.keys() == found.statistics.keys()
    return True


def tensorrt_seeds(folder):
    text = "TRT-8600-EntropyCalibration2\nx: 3c010a14\n(Unnamed Layer* 0) [Scale]_output:0: 3f800000\nz: 0\n"
    return [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")]


def check_tensorrt(data, folder):
    (path := folder / "fuzzed.cache").write_bytes(data)
    try:
        scales = tensorrt.read_cache(path)
    except tg.FileError as error:
        assert path.name in str(error) and len(str(error)) < 1000
        return False
    assert all(0 < scale.scale < np.inf for scale in scales.activations.values())
    tensorrt.write_cache(path, scales)
    assert tensorrt.read_cache(path).activations == scales.activations
    return True


def mxnet_seeds(folder):
    nets = [mxnet.classifier() for _ in mxnet.VERSIONS]
    weight = mxnet.noise(2, 2, 1, 1)
    for op, others, attributes in [
        ("Reshape", [], {"shape": (0, -3, -4, 2, -1), "reverse": False}),
        ("SliceChannel", [], {"num_outputs": 2, "axis": 1, "squeeze_axis": True}),
        ("slice", [], {"begin": (None, 0), "end": (None, 1), "step": (1, 1)}),
        ("transpose", [], {"axes": (0, 2, 3, 1)}),
        ("Pad", [], {"mode": "edge", "pad_width": (0, 0, 0, 0, 1, 1, 1, 1)}),
        ("Deconvolution", [weight], {"kernel": (1, 1), "num_filter": 2, "layout": "NCHW"}),
        ("UpSampling", [], {"scale": 2, "sample_type": "nearest"}),
        ("LeakyReLU", [weight[:, 0, 0, 0]], {"act_type": "prelu"}),
        ("Concat", [[0, 0]], {"dim": 1, "num_args": 2}),
        ("mean", [], {"axis": (2, 3), "keepdims": True, "exclude": False}),
    ]:
        nets.append(net := mxnet.Net())
        net.op(op, net.variable(__shape__=(1, 2, 4, 4), __dtype__=0), *others, **attributes)
    versions = [*mxnet.VERSIONS, *["V2"] * len(nets)]
    seeds = [
        join(mxnet.params(net.arrays, version), json.dumps(net.document()).encode())
        for net, version in zip(nets, versions, strict=False)
    ]
    np.save(npy := io.BytesIO(), weight)
    net = mxnet.Net()
    net.op("broadcast_add", net.variable(), net.variable("w"))
    return [*seeds, join(b"", json.dumps(net.document()).encode(), npy.getvalue())]


def check_mxnet(data, folder):
    whole, symbol, npy = split(data, 3)
    (folder / "net-0000.params").write_bytes(whole or _zipped([("w.npy", npy)]))
    (path := folder / "net-symbol.json").write_bytes(symbol)
    try:
        require_inputs(model := checkpoint.read(path))
        clean(model)
    except tg.ModelError:
        return False
    return True


def _mxnet_words():
    """Operators, and every short string in their converters: attributes and their choices."""
    sources = "".join(path.read_text() for path in sorted(Path(operators.__file__).parent.glob("*.py")))
    return sorted({*OPERATORS, *re.findall(r'"([a-z_]{1,24}|N[CDHW]+)"', sources)})


TARGETS = {
    "engine": Target(
        engine_seeds,
        check_engine,
        ["Plan", "HostModel", "Pointer", "TensorMap", "cpu", "sm_90", "engine.json"],
    ),
    "calibration": Target(
        calibration_seeds, check_calibration, ["F32", "F64", "I64", "BF16", "F8_E4M3", "BOOL", "__metadata__"]
    ),
    "tensorrt": Target(tensorrt_seeds, check_tensorrt),
    "mxnet": Target(mxnet_seeds, check_mxnet, _mxnet_words()),
}
