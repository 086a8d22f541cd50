import json

import numpy as np
import pytest
from typer.testing import CliRunner

import tensorgraft as tg
from tensorgraft.cli.main import app
from tensorgraft.frontends.read import read
from tensorgraft.graph.clean import clean
from tensorgraft.graph.signature import signature
from tests.frontends.mxnet.files import Net, classifier, noise, params, run

IMAGES = noise(48, 3, 9, 9)


def inputs_of(path):
    return {spec.name: spec.shape for spec in signature(clean(read(path)))[0]}


@pytest.mark.parametrize(
    "case", ["gluon-resnet18-thumbnail", "mtcnn-det1", "mtcnn-det2", "operator-defaults"]
)
def test_real_files_give_mxnets_answers_and_build_in_int8(shared, case):
    (path,) = (shared / "cases" / "mxnet" / case).glob("*-symbol.json")
    stored = np.load(path.parent / "io.npz")
    x = stored["in:data"]
    for index, y in enumerate(tg.compile(path, x, device="cpu").run({"data": x}).values()):
        np.testing.assert_allclose(y, stored[f"out:{index}"], atol=1e-4)
    data = noise(48, *x.shape[1:]) * x.std()
    engine = tg.compile(path, calibration=data, precision="int8", device="cpu", check=False)
    assert engine.summary().mac_fraction["int8"] > 0.9


def test_a_classifier_is_one_segment_with_a_free_batch_under_mxnets_names(tmp_path):
    path = classifier().save(tmp_path)
    assert inputs_of(path) == {"data": ("batch", 3, "?", "?")}
    engine = tg.compile(path, shapes=(2, 3, 9, 9), device="cpu", fallback=False, build_at_runtime=False)
    summary = engine.summary()
    assert len(summary.segments) == 1 and not summary.fallbacks
    assert {"conv", "fc"} <= {node for layer in summary.layers for node in layer.nodes}
    y = engine.run({"data": IMAGES})["fc_output"]
    np.testing.assert_allclose(y, run(path, data=IMAGES)[0], atol=1e-4)


@pytest.mark.parametrize("shape", [(16,), (1, 4, 4)])
def test_a_dense_network_takes_its_rank_from_the_data_and_keeps_the_batch_free(tmp_path, shape):
    net, weight = Net(), noise(8, 16)
    hidden = net.op("FullyConnected", net.variable(), weight, num_hidden=8, no_bias=True)
    net.op("_plus_scalar", net.op("relu", hidden), scalar=1)
    options = {"device": "cpu", "check": False, "fallback": False, "build_at_runtime": False}
    engine = tg.compile(net.save(tmp_path), calibration=noise(64, *shape), precision="int8", **options)
    x = noise(64, *shape)[:3]
    np.testing.assert_allclose(engine(x), np.maximum(x.reshape(3, 16) @ weight.T, 0) + 1, atol=0.5)


def test_the_command_line_calibrates_from_the_symbol_and_builds_from_the_params(tmp_path, monkeypatch):
    classifier().save(tmp_path)
    monkeypatch.chdir(tmp_path)
    np.save("data.npy", IMAGES)
    for command in (
        "calibrate net-symbol.json --calibration data.npy -o net.tgc",
        "build net-0000.params --calibration net.tgc --example data.npy --device cpu -o net.tge",
    ):
        result = CliRunner().invoke(app, command)
        assert result.exit_code == 0, result.output
    expected = run("net-symbol.json", data=IMAGES)[0]
    np.testing.assert_allclose(tg.load("net.tge", "cpu")(IMAGES), expected, atol=0.05 * expected.max())


def test_the_newest_epoch_is_the_default_and_a_params_path_picks_its_own(tmp_path):
    for epoch in (2, 9999, 10000):
        net = Net()
        net.op("broadcast_add", net.variable(), np.float32([epoch]))
        path = net.save(tmp_path, epoch=epoch)
    (tmp_path / "net-large-20000.params").write_bytes(b"another model's")
    assert run(path, data=np.float32([0]))[0] == 10000
    assert run(tmp_path / "net-0002.params", data=np.float32([0]))[0] == 2


def test_either_file_alone_asks_for_the_other(tmp_path):
    path = classifier().save(tmp_path)
    lone = (tmp_path / "net-0000.params").rename(tmp_path / "other-0003.params")
    with pytest.raises(tg.ModelError, match=r"only the graph.*net-0000\.params"):
        read(path)
    with pytest.raises(tg.ModelError, match=r"only weights.*other-symbol\.json"):
        read(lone)


def test_a_truncated_params_file_is_named(tmp_path):
    path, weights = classifier().save(tmp_path), tmp_path / "net-0000.params"
    weights.write_bytes(weights.read_bytes()[:500])
    with pytest.raises(tg.ModelError, match=r"net-0000\.params.*truncated: array 1 of 8"):
        read(path)


def test_a_missing_weight_is_not_taken_for_an_input(tmp_path):
    net = classifier()
    del net.arrays["arg:conv_1"]
    scaled = net.op("broadcast_mul", [len(net.nodes) - 1, 0], net.variable("scale", __lr_mult__=1))
    net.op("broadcast_add", scaled, net.variable("last_bias"))
    with pytest.raises(tg.ModelError, match="missing the parameters 'conv_1', 'scale', 'last_bias'"):
        read(net.save(tmp_path))


def test_a_weight_of_another_model_is_named(tmp_path):
    net = classifier()
    net.arrays["arg:fc_1"] = noise(7, 8)
    with pytest.raises(
        tg.ModelError, match=r"'fc' needs 'fc_1' to have shape \(5, any\), and it has \(7, 8\)"
    ):
        read(net.save(tmp_path))


def test_labels_and_what_computes_them_are_not_inputs(tmp_path):
    net = Net()
    net.op("SoftmaxOutput", net.variable(__shape__=(32, 0, 5)), net.op("Custom", net.variable("truth")))
    assert inputs_of(net.save(tmp_path)) == {"data": ("batch", "?", 5)}


def test_gluons_inputs_are_in_the_order_of_the_call(tmp_path):
    net = Net()
    net.op("elemwise_sub", net.variable("data1"), net.variable("data0"))
    assert list(inputs_of(net.save(tmp_path))) == ["data0", "data1"]


def test_an_old_batchnorm_finds_its_statistics_and_has_both_kinds_of_attribute(tmp_path):
    net = Net("param")
    net.op("BatchNorm", net.variable(), np.float32([2]), np.float32([1]), name="bn", eps=1)
    net.nodes[-1]["attr"] = {"fix_gamma": "False", "wd_mult": "0"}
    net.arrays |= {"aux:bn_moving_mean": np.float32([4]), "aux:bn_moving_var": np.float32([15])}
    assert run(net.save(tmp_path, version="V0"), data=np.float32([[10]]))[0] == 4


def test_repeated_names_repeated_heads_and_later_references_are_read(tmp_path):
    net = Net()
    last = net.op("_plus_scalar", [2, 0], scalar=1, name="fwd")
    x = net.variable()
    first = net.op("_mul_scalar", x, scalar=3, name="fwd")
    assert run(net.save(tmp_path, last, first, last, x), data=np.float32([2])) == [7, 6, 7, 2]


def test_an_unknown_operator_is_named_and_can_be_cut_off(tmp_path):
    net = classifier()
    net.op("_contrib_box_nms", [len(net.nodes) - 1, 0], name="nms")
    path = net.save(tmp_path)
    with pytest.raises(tg.ModelError, match=r"_contrib_box_nms \(node 'nms'\)"):
        tg.compile(path, device="cpu")
    assert tg.compile(path, IMAGES, outputs="relu_output", device="cpu")(IMAGES).shape == (48, 8, 7, 7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_symbol_saved_on_windows_is_read(tmp_path, encoding):
    path = classifier().save(tmp_path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert list(inputs_of(path)) == ["data"]


def relu_of(reference):
    nodes = [{"op": "null", "name": "data"}, {"op": "relu", "name": "r", "inputs": [reference]}]
    return json.dumps({"nodes": nodes, "heads": [[1, 0]]})


BAD = {
    "not JSON, or is truncated": '{"nodes": [{"op": "nu',
    "not JSON": "[" * 100_000,
    "no list of 'nodes'": '{"architectures": ["Bert"]}',
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1",
    "no outputs": '{"nodes": [], "heads": []}',
    "cycle through node 'r'": relu_of([1, 0]),
    r"node 'r' refers to \[9, 0\]": relu_of([9, 0]),
    r"node 'r' refers to \[-1, 0\]": relu_of([-1, 0]),
    "reads output 3 of null node 'data'": relu_of([0, 3]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_symbol_is_described(tmp_path, message):
    (tmp_path / "net-0000.params").write_bytes(params({}))
    (path := tmp_path / "net-symbol.json").write_text(BAD[message])
    with pytest.raises(tg.ModelError, match=message):
        read(path)
