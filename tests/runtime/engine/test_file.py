import contextlib
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.errors import FileError, InputError
from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tensorgraft.graph.signature import signature
from tensorgraft.runtime.device import CPU, resolve
from tensorgraft.runtime.engine import archive
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.engine.file import load, summaries
from tests import models
from tests.runtime.engine import toy


@pytest.fixture
def path(tmp_path, toy_interpreter):
    steps = toy.plan("interpreter", 5, "x", "a"), toy.multiply(1, "a", "y")
    engine = toy.engine(toy_interpreter, *steps, ranges={"x": ((1, 4), (8, 6))}, cache_size=3, fallback=False)
    engine.prepare({"x": (1, 4)})
    engine.save(tmp_path / "toy.tge")
    return tmp_path / "toy.tge"


def rewrite(path, change=lambda manifest: None, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    manifest = json.loads(members["engine.json"])
    change(manifest)
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, data in (members | {"engine.json": json.dumps(manifest)}).items():
            new.writestr(name, data)


def test_a_loaded_engine_needs_its_file_no_more_and_saves_the_same_bytes(path):
    saved, engine = path.read_bytes(), load(path, "interpreter")
    path.write_bytes(b"overwritten in place")
    for width in (4, 5):
        assert_array_equal(engine(toy.batch(3, width)), 6 * toy.batch(3, width))
    engine.save(path)
    assert path.read_bytes() == saved


def test_equal_weights_are_stored_once(path):
    with zipfile.ZipFile(path) as file:
        assert sum(name.startswith("weights/") for name in file.namelist()) == 1


def test_options_are_as_saved_unless_they_are_given(path):
    with pytest.raises(InputError, match="neither build nor fall back"):
        load(path, "interpreter", build_at_runtime=False)(toy.batch(3, 9))


def test_an_engine_for_another_machine_is_saved_and_described_without_a_build(tmp_path):
    built = toy.built("sm_90", 5)
    Engine(toy.Recipe(), CPU, toy.INPUTS, toy.OUTPUTS, [built]).save(tmp_path / "far.tge")
    assert summaries(tmp_path / "far.tge") == [built[2]] == [load(tmp_path / "far.tge", "cpu").summary()]
    assert archive.read(tmp_path / "far.tge").built == (built,)


@pytest.mark.parametrize("name", ["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_file_rebuilds_for_another_device_and_shape(tmp_path, name):
    b = models.Builder()
    x = b.op("Relu", b.conv(b.input("x", ("batch", 3, "height", 4)), 3, 4, 3))
    proto = b.model(b.op("Add", x, 1.0))
    model = clean(read(proto))
    engine = Engine(Recipe(model), CPU, *signature(model))
    engine.prepare({"x": (1, 3, 4, 4)})
    engine.save(tmp_path / "model.tge")
    feeds = models.feeds(proto, free=5)
    results = load(tmp_path / "model.tge", name, fallback=False).run(feeds)
    for output, expected in models.run(proto, feeds).items():
        assert_allclose(results[output], expected, atol=2e-2 if name == "cuda" else 1e-5)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileError, match=r"Cannot read '.*absent.tge': No such file"):
        load(tmp_path / "absent.tge", "cpu")


def test_other_files_are_refused_as_not_engines(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=1)
    (tmp_path / "model.onnx").write_bytes(toy.multiply(1).onnx)
    (tmp_path / "empty").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(FileError, match=f"{path.name}' is not an engine file"):
            load(path, "cpu")


def test_a_newer_format_is_refused(path):
    rewrite(path, lambda manifest: manifest.update(version=99, built="unknown"))
    with pytest.raises(FileError, match=r"format 99.*Upgrade"):
        load(path, "cpu")


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.pop("inputs"),
        lambda manifest: manifest["inputs"][0].update(shape=[1.5]),
        lambda manifest: manifest["built"][0]["variant"]["steps"][0].update(weights="weights/absent"),
        lambda manifest: manifest["built"][0]["variant"]["steps"][0].update(type="Other"),
    ],
)
def test_a_malformed_manifest_is_refused(path, change):
    rewrite(path, change)
    with pytest.raises(FileError, match="damaged"):
        load(path, "cpu")


def test_a_recompressed_file_is_read_unless_its_growth_has_no_bound(path):
    contents = archive.read(path)
    rewrite(path, compression=zipfile.ZIP_DEFLATED)
    assert archive.read(path) == contents
    rewrite(path, compression=zipfile.ZIP_BZIP2)
    with pytest.raises(FileError, match="unusual compression"):
        load(path, "cpu")


def test_a_truncated_file_is_refused(path):
    saved = path.read_bytes()
    for length in range(4, len(saved), 97):
        path.write_bytes(saved[:length])
        with pytest.raises(FileError, match=r"toy.tge' is a damaged or truncated"):
            archive.read(path)


def test_a_changed_byte_is_refused_or_changes_nothing(path):
    saved, contents = path.read_bytes(), archive.read(path)
    for position in [*range(0, len(saved), 61), *range(len(saved) - 150, len(saved))]:
        path.write_bytes(saved[:position] + bytes([saved[position] ^ 0x41]) + saved[position + 1 :])
        with contextlib.suppress(FileError):
            assert archive.read(path) == contents


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_loading_and_answering_imports_no_compiler(tmp_path, name):
    toy.engine(resolve(name)).save(tmp_path / "toy.tge")
    script = (
        "import sys, numpy, tensorgraft\n"
        "assert tensorgraft.load(*sys.argv[1:])(numpy.ones((2, 5), 'f')).sum() == 60\n"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, tmp_path / "toy.tge", name]
    imported = set(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split())
    assert not imported & {"onnx", "onnx_ir", "onnxscript", "triton", "torch", "sympy", "rich", "PIL"}
    assert ("onnxruntime" in imported) == (name == "cpu")
