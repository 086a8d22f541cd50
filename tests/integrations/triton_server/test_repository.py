from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorgraft as tg
from tests import models, networks
from tests.cli.test_commands import tensorgraft


@pytest.fixture(autouse=True)
def engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tg.compile(networks.chain(depth=2), device="cpu").save("net.tge")


def test_a_second_export_is_a_new_version_and_keeps_an_edited_configuration():
    line = "export net.tge --format triton -o models"
    assert "batches up to 128" in tensorgraft(line).stdout
    config = Path("models/net/config.pbtxt")
    config.write_text(edited := config.read_text() + "response_cache { enable: true }\n")
    assert tensorgraft(line).exit_code == 0
    assert "another name" in tensorgraft(f"{line} --max-batch-size 4").stderr
    assert config.read_text() == edited
    assert sorted(path.name for path in Path("models").glob("**/*") if path.is_dir()) == ["1", "2", "net"]
    assert Path("models/net/2/model.tge").read_bytes() == Path("net.tge").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model.onnx -o models", "Build one first"),
        ("net.tge -o models --name ../up", "cannot be named"),
        ("net.tge -o net.tge", "Cannot write"),
        ("net.tge -o models --symmetric", "symmetric"),
        ("strings.tge -o models", "plain numbers"),
    ],
)
def test_what_cannot_be_served_is_refused(arguments, cause):
    onnx.save(networks.chain(depth=2), "model.onnx")
    b = models.Builder()
    tg.compile(b.model(b.op("Identity", b.input("x", (1,), np.object_))), device="cpu").save("strings.tge")
    assert cause in tensorgraft(f"export {arguments} --format triton").stderr
    assert not list(Path().glob("models/*"))
