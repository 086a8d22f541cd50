"""Each file here is small on the disk, and would take far more memory than the cap if it were believed."""

import zipfile
import zlib

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensorgraft as tg
from tensorgraft import limits
from tensorgraft.cli.arrays import read_inputs
from tensorgraft.frontends.read import read
from tensorgraft.graph.clean import clean
from tensorgraft.quantize.interchange.tensorrt import read_cache
from tests import models
from tests.capped import claim_size, memory_cap, sparse_file
from tests.frontends.mxnet.files import Net, classifier

GIB = 1 << 30


def refused(message, action, *arguments):
    with pytest.raises(tg.TensorgraftError, match=message), memory_cap():
        action(*arguments)


def relu(shape=(1,)):
    b = models.Builder()
    return b.model(b.op("Relu", b.input("x", shape), outputs=["y"]))


def saved(proto, folder):
    (path := folder / "model.onnx").write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("name", "size", "reader"),
    [
        ("a.onnx", 2 * GIB, read),
        ("a-symbol.json", GIB, read),
        ("a-0000.params", 65 * GIB, read),
        ("a.tge", 65 * GIB, tg.load),
        ("a.calibration", 65 * GIB, tg.Calibration.load),
        ("a.cache", GIB, read_cache),
    ],
)
def test_file_size(tmp_path, name, size, reader):
    refused(f"{name}' has {size:,} bytes, past the limit", reader, sparse_file(tmp_path / name, size))


def test_a_device_is_not_read_without_end():
    refused("not a regular file", read, "/dev/zero")


def test_node_count(tmp_path):
    proto = relu()
    proto.graph.MergeFromString(onnx.GraphProto(node=[{"op_type": "Relu"}]).SerializeToString() * 1_000_000)
    refused("1,000,001 nodes", read, saved(proto, tmp_path))
    (path := tmp_path / "a-symbol.json").write_text('{"nodes": [' + '{"op":"relu"},' * 3_000_000 + "{}]}")
    refused("3,000,000 nodes", read, path)
    path.write_text("TRT-1\n" + "a: 3f800000\n" * 3_000_000)
    refused("3,000,001 lines", read_cache, path)


def calling(levels, calls, last="Neg"):
    """Functions that each call the next so many times."""
    proto = relu()
    proto.graph.node[0].op_type, proto.graph.node[0].domain = "f0", "own"
    proto.opset_import.add(domain="own", version=1)
    for level in range(levels):
        op = f"f{level + 1}" if level + 1 < levels else last
        domain = "" if op == "Neg" else "own"
        nodes = [helper.make_node(op, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(calls)]
        function = helper.make_function("own", f"f{level}", ["v0"], [f"v{calls}"], nodes, proto.opset_import)
        proto.functions.append(function)
    return proto


def test_functions_count_as_they_would_be_inlined():
    assert len(clean(read(calling(limits.NESTING.most, 1))).graph) == 1
    refused("nodes, past the limit", read, calling(12, 10))
    refused("31 levels of nesting", read, calling(31, 1))
    refused("levels of nesting", read, calling(2, 1, last="f0"))


def branching(levels):
    proto = relu()
    proto.graph.input.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, ()))
    node = proto.graph.node[0]
    for level in range(levels):
        node.op_type, node.input[0] = "If", "flag"
        for side in ("else", "then"):
            body = node.attribute.add(name=f"{side}_branch", type=onnx.AttributeProto.GRAPH).g
            body.name = name = f"{side}{level}"
            body.output.add(name=name)
            inner = body.node.add(op_type="Neg", input=["x"], output=[name])
        node = inner
    return proto


def test_nested_branches(tmp_path):
    x = np.float32([3])
    with tg.compile(saved(branching(limits.NESTING.most), tmp_path), device="cpu") as engine:
        assert engine(x, np.array(True)) == -x
    for levels in (31, 200):
        refused("levels of nesting", read, saved(branching(levels), tmp_path))


def test_declared_tensors(tmp_path):
    refused(r"Input 'x', of shape \(1048576, 1048576\)", read, relu(("batch", 2**20, 2**20)))
    proto = relu()
    proto.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[2**62] * 1000)
    refused("Tensor 'w'.*countless bytes", read, proto)

    b = models.Builder()
    proto = b.model(b.op("Add", b.input("x", (1,)), b.op("ConstantOfShape", [2**17, 2**16])))
    refused("Constant .* 34,359,738,368 bytes", lambda: tg.compile(proto, device="cpu"))

    proto, parts = relu(), (np.float32([1]), np.int64([0]))
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(*map(numpy_helper.from_array, parts), [GIB])
    )
    refused("would expand", read, proto)

    net = Net()
    net.op("relu", net.variable(__shape__=(1, 2**20, 2**20)))
    refused("Input 'data'", read, net.save(tmp_path))


@pytest.mark.parametrize(
    ("file_size", "tensor_size", "count", "message"),
    [
        (17 * GIB, 17 * GIB, 1, "Tensor 'w0'.*past the limit"),
        (GIB, GIB, 65, "data of .* past the limit"),
        (1 << 20, 1 << 20, 2000, "would expand"),
    ],
)
def test_external_data(tmp_path, file_size, tensor_size, count, message):
    proto = relu()
    sparse_file(tmp_path / "data", file_size)
    where = {
        "data_location": onnx.TensorProto.EXTERNAL,
        "external_data": [{"key": "location", "value": "data"}],
    }
    for index in range(count):
        proto.graph.initializer.add(
            name=f"w{index}", data_type=onnx.TensorProto.UINT8, dims=[tensor_size], **where
        )
    refused(message, read, saved(proto, tmp_path))


def test_compressed_files(tmp_path):
    classifier().save(tmp_path, version="NPZ")
    refused("would expand", read, claim_size(tmp_path / "net-0000.params", 3 * GIB))
    np.savez_compressed(path := tmp_path / "a.npz", x=np.zeros(3))
    refused("would expand", read_inputs, [str(claim_size(path, 3 * GIB))])
    with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", b"")
    refused("unusual compression", read_inputs, [str(path)])

    packer = zlib.compressobj()
    start, block = (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    for stated, message in ((4 * GIB, "would expand"), (1000, "damaged")):
        data = b"tensorgraft calibration 1\n%d\n" % stated + start + block * 4095
        refused(message, tg.Calibration.from_bytes, data)


@pytest.mark.parametrize(("size", "message"), [(1000, "truncated"), (18 * GIB, "past the limit")])
def test_arrays(tmp_path, size, message):
    with (path := tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "u1", "fortran_order": False, "shape": (1, 17 * GIB)}
        )
    sparse_file(path, size, path.read_bytes())
    refused(message, read_inputs, [str(path)])
    refused(message, tg.calibrate, relu(("batch", "width")), path)


def test_an_engines_members_are_never_paths(tmp_path):
    tg.compile(relu(), device="cpu").save(path := tmp_path / "a.tge")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("../escaped", b"")
    assert tg.load(path, "cpu")(np.float32([-1])) == 0
    assert not (tmp_path.parent / "escaped").exists()
    for size, message in ((GIB // 8, "larger than the file"), (3 * GIB, "would expand")):
        refused(message, tg.load, claim_size(path, size))
