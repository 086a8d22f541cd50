import json
import pickle
import zipfile

import pytest

import tensorgraft as tg
from tests.capped import claim_size, memory_cap, sparse_file
from tests.integrations.pytorch.modules import Net, assert_close, images, torch


class Rich(Net):
    def forward(self, x):
        with torch.no_grad():
            scores = super().forward(x)
        left, right = scores.split(2, dim=1)
        return {
            "best": scores.max(1)[0],
            "parts": [left.clamp(max=float("inf")) + torch.tensor([1.0, 2]), -right],
        }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path, batch = tmp_path_factory.mktemp("pt2") / "net.pt2", torch.export.Dim("batch", max=16)
    torch.export.save(torch.export.export(Rich(), (images(2),), dynamic_shapes=({0: batch},)), path)
    return path


def edited(source, path, member, edit):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(member) else old.read(name))
    return path


def test_a_program_gives_the_modules_answers_and_nothing_is_unpickled(saved, monkeypatch):
    for owner, name in ((pickle, "loads"), (pickle, "load"), (torch, "load")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("unpickled"))
    engine = tg.compile(saved, device="cpu")
    assert engine.summary().segments
    for count in (1, 5):
        assert_close(engine(x := images(count)), Rich()(x))
    with pytest.raises(tg.InputError):
        engine(images(17))


def test_a_guard_of_the_file_is_enforced(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, given):
            x = given["Tall"]
            return (x if x.shape[0] > 1.5 * x.shape[1] else -x).exp() * 2 + 1

    free = ({"Tall": (torch.export.Dim.AUTO,) * 2},)
    program = torch.export.export(Model(), ({"Tall": torch.ones(6, 3)},), dynamic_shapes=free)
    torch.export.save(program, tmp_path / "tall.pt2")
    engine = tg.compile(tmp_path / "tall.pt2", device="cpu")
    assert_close(engine(x := torch.randn(9, 4)), Model()({"Tall": x}))
    with pytest.raises(tg.InputError, match="computes something else"):
        engine(torch.ones(6, 4))


def test_a_pickled_weight_is_refused_by_name(saved, tmp_path):
    def pickled(data):
        config = json.loads(data)
        config["config"]["head.bias"]["use_pickle"] = True
        return json.dumps(config)

    with pytest.raises(tg.ModelError, match=r"'head\.bias' is stored as a pickle"):
        tg.compile(edited(saved, tmp_path / "a.pt2", "weights_config.json", pickled))


@pytest.mark.parametrize("target", ["torch.load", "torch.ops.load_library", "torch.ops.unknown.op.default"])
def test_a_call_of_anything_but_an_operator_is_refused(saved, tmp_path, target):
    def calling(data):
        return data.replace(b"torch.ops.aten.linear.default", target.encode())

    with pytest.raises(tg.ModelError, match=f"it calls '{target}'"):
        tg.compile(edited(saved, tmp_path / "a.pt2", "model.json", calling))


def test_a_missing_or_truncated_file_is_named(saved, tmp_path):
    with pytest.raises(tg.ModelError, match=r"absent\.pt2"):
        tg.compile(tmp_path / "absent.pt2")
    (tmp_path / "cut.pt2").write_bytes(saved.read_bytes()[:2000])
    with pytest.raises(tg.ModelError, match="damaged"):
        tg.compile(tmp_path / "cut.pt2")
    with pytest.raises(tg.ModelError, match="damaged"):
        tg.compile(edited(saved, tmp_path / "short.pt2", "weight_0", lambda data: data[:8]))


def widen_input(program):
    program["graph_module"]["graph"]["tensor_values"]["x"]["sizes"][1] = {"as_int": 2**40}


def repeat_weights(config):
    for entry in config["config"].values():
        entry["tensor_meta"] |= {"sizes": [{"as_int": 2**29}], "strides": [{"as_int": 0}]}


def add_nodes(program):
    program["graph_module"]["graph"]["nodes"] += [0] * 1_000_000


def nest(program):
    for _ in range(31):
        body = {"as_graph": {"graph": program["graph_module"]["graph"]}}
        program["graph_module"]["graph"] = {"nodes": [{"inputs": [{"arg": body}]}]}


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("model.json", widen_input, "Input 'x'.*past the limit"),
        ("model.json", add_nodes, "nodes, past the limit"),
        ("model.json", nest, "levels of nesting"),
        ("weights_config.json", repeat_weights, "would expand"),
    ],
)
def test_a_program_past_a_limit_is_refused(saved, tmp_path, member, change, message):
    def edit(data):
        change(document := json.loads(data))
        return json.dumps(document)

    path = edited(saved, tmp_path / "large.pt2", member, edit)
    with pytest.raises(tg.ModelError, match=message), memory_cap():
        tg.compile(path, device="cpu")


def test_a_file_past_a_limit_is_refused(saved, tmp_path):
    packed = claim_size(edited(saved, tmp_path / "packed.pt2", "", bytes), 3 << 30)
    for path in (packed, sparse_file(tmp_path / "large.pt2", 65 << 30)):
        with pytest.raises(tg.ModelError, match="past the limit"), memory_cap():
            tg.compile(path, device="cpu")
