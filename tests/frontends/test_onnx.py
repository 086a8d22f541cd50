import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tensorgraft.errors import ModelError
from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tests import models
from tests.models import to_bytes


def small():
    b = models.Builder()
    return b.model(b.op("Relu", b.conv(b.input("x", (1, 3, 4, 4)), 3, 4, kernel=3), outputs=["y"]))


def assert_reads_as(source, expected):
    feeds = models.feeds(expected)
    np.testing.assert_array_equal(
        models.run(to_bytes(read(source)), feeds)["y"], models.run(expected, feeds)["y"]
    )


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(small(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def test_the_callers_proto_is_left_alone():
    proto = models.resnet(opset=11)
    before = proto.SerializeToString()
    to_bytes(clean(read(proto)))
    assert proto.SerializeToString() == before


def test_nodes_out_of_order_are_sorted():
    proto = small()
    proto.graph.node.reverse()
    assert [node.op_type for node in read(proto).graph] == ["Conv", "Relu"]


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers_become_dense(indices):
    b = models.Builder()
    proto = b.model(b.op("Add", b.input("x", (2, 2)), "w", outputs=["y"]))
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    proto.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), (2, 2))
    )
    np.testing.assert_array_equal(read(proto).graph.initializers["w"].const_value.numpy(), [[0, 5], [7, 0]])


def test_external_data_is_read(external):
    assert_reads_as(external, small())


def test_external_data_linked_into_a_download_cache_is_read(external, tmp_path):
    for file in external.parent.iterdir():
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / file.name).symlink_to(file)
    assert_reads_as(tmp_path / "snapshot" / "model.onnx", small())


@pytest.mark.parametrize("shared", [[], ["weights.bin"], ["weights.bin", "model.onnx"]])
def test_a_model_in_hugging_faces_cache_is_read(external, tmp_path, shared):
    hub = tmp_path / "hub"
    snapshot, blobs = hub / "models--a--b/snapshots/main/onnx", hub / "models--a--b/blobs"
    for folder in (snapshot, blobs, hub / "blobs/0", hub / "blobs/1"):
        folder.mkdir(parents=True)
    (hub / "blobs/.huggingface-shared-blobs").write_text("1")
    for index, name in enumerate(("weights.bin", "model.onnx")):
        (snapshot / name).symlink_to(f"../../../blobs/{index}")
        (external.parent / name).rename(blobs / str(index))
        if name in shared:
            (blobs / str(index)).rename(hub / f"blobs/{index}/hash")
            (blobs / str(index)).symlink_to(f"../../blobs/{index}/hash")
    assert_reads_as(snapshot / "model.onnx", small())
    (snapshot / "weights.bin").resolve().rename(tmp_path / "private")
    (snapshot / "weights.bin").resolve().symlink_to(tmp_path / "private")
    with pytest.raises(ModelError, match="outside the folder"):
        read(snapshot / "model.onnx")


@pytest.mark.parametrize("kind", ["sparse", "string", "list"])
def test_tensors_that_a_library_would_read_from_anywhere_are_refused(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").write_bytes(b"1234")
    proto, tensor = small(), numpy_helper.from_array(np.float32([0]), "w")
    onnx.external_data_helper.set_external_data(tensor, "private")
    tensor.ClearField("raw_data")
    if kind == "sparse":
        indices = numpy_helper.from_array(np.int64([0]))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(tensor, indices, (1,)))
    elif kind == "string":
        tensor.data_type = onnx.TensorProto.STRING
        proto.graph.initializer.append(tensor)
    else:
        proto.graph.node[0].attribute.append(helper.make_attribute("tensors", [tensor]))
    with pytest.raises(ModelError, match="cannot be external data"):
        read(proto)


def test_missing_external_data_is_named(external):
    (external.parent / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"'weights\.bin', which is missing"):
        read(external)


def test_short_external_data_is_named(external):
    (external.parent / "weights.bin").write_bytes(b"\0" * 10)
    with pytest.raises(ModelError, match=r"'weights\.bin', which is truncated: it has 10 bytes"):
        read(external)


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(external, tmp_path, route):
    moved = (external.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (external.parent / "link.bin").symlink_to(moved)
    proto = onnx.load(external, load_external_data=False)
    location = {"relative": "../weights.bin", "absolute": str(moved), "link": "link.bin"}[route]
    proto.graph.initializer[0].external_data[0].value = location
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match="outside the folder"):
        read(external)


def test_a_proto_without_its_external_data_asks_for_the_path(external):
    with pytest.raises(ModelError, match="Give the model's path"):
        read(onnx.load(external, load_external_data=False))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x08\x07", "holds no graph"),
    ],
)
def test_files_that_are_not_models_are_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=rf"bad\.onnx.*{message}"):
        read(tmp_path / "bad.onnx")


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ModelError, match="is a folder"):
        read(tmp_path)


def test_a_file_truncated_anywhere_is_refused(tmp_path):
    data = small().SerializeToString()
    for size in range(len(data)):
        (tmp_path / "cut.onnx").write_bytes(data[:size])
        with pytest.raises(ModelError):
            clean(read(tmp_path / "cut.onnx"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph: graph.node[1].input.__setitem__(0, "ghost"), "reads 'ghost', which nothing writes"),
        (lambda graph: graph.node[0].input.__setitem__(0, "y"), "cycle"),
        (lambda graph: graph.node[0].output.__setitem__(0, "y"), "'y' is written twice"),
        (lambda graph: graph.node.pop(), "nothing writes output 'y'"),
        (lambda graph: graph.output.pop(), "no outputs"),
        (lambda graph: graph.input[0].ClearField("type"), "input 'x' has no type"),
        (lambda graph: graph.initializer[0].dims.append(2), "tensor 'constant0' does not fit"),
        (lambda graph: setattr(graph.node[1], "op_type", "Rleu"), "Rleu node 'relu1' cannot run"),
        (lambda graph: setattr(graph.node[1], "domain", "acme"), "'relu1' is acme::Relu, an operator"),
        (lambda graph: graph.node[1].input.append("x"), "Relu node 'relu1' cannot run"),
    ],
)
def test_invalid_graphs_get_one_message(damage, message, capfd):
    proto = small()
    damage(proto.graph)
    with pytest.raises(ModelError, match=message):
        clean(read(proto))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["model.ort", "renamed.onnx"])
def test_onnx_runtimes_own_format_is_refused_by_name(tmp_path, name):
    (tmp_path / name).write_bytes(b"\x14\0\0\0ORTM" + bytes(40))
    with pytest.raises(ModelError, match=r"own \.ort format"):
        read(tmp_path / name)
