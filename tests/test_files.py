import os
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager

import pytest

import tensorgraft as tg
from tensorgraft import files, limits
from tensorgraft.cli.arrays import write_outputs
from tests import models

resource = pytest.importorskip("resource")


@contextmanager
def full_disk():
    """The system refuses every write past a file's hundredth byte."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(scope="module")
def writers():
    proto = models.resnet(size=8)
    data = models.feeds(proto, batch=64)
    calibration = tg.calibrate(proto, data)
    engine = tg.compile(proto, calibration=calibration, precision="int8", device="cpu", check=False)
    return {
        "model.tge": engine.save,
        "model.calibration": calibration.save,
        "model.onnx": lambda path: tg.export(engine, path),
        "model.cache": lambda path: tg.export(engine, path, format="tensorrt-cache"),
        "out.npy": lambda path: write_outputs(path, data),
        "out.npz": lambda path: write_outputs(path, data),
    }


def test_a_full_disk_leaves_each_kind_of_file_as_it_was(writers, tmp_path):
    for name, write in writers.items():
        (tmp_path / name).write_bytes(b"old")
        with pytest.raises(tg.FileError, match=f"Cannot write .*{name}': (?!None)"), full_disk():
            write(tmp_path / name)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == dict.fromkeys(writers, b"old")


def test_a_kill_in_mid_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    script = (
        "import os, sys; from tensorgraft.files import replacing\n"
        "with replacing(sys.argv[1]) as file: file.write(bytes(1 << 20)); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"


def test_a_private_file_stays_private_and_a_link_stays_a_link(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    with files.replacing(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "file").read_bytes() == b"new"
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o600


def test_a_pipe_is_written_into_and_is_not_waited_on_for_reading(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with files.replacing(pipe) as file:
            file.write(b"new")
        assert reader.read() == b"new"
    with pytest.raises(tg.FileError, match="not a regular file"):
        files.read(pipe, limits.FILE)


@pytest.mark.parametrize(("name", "opening"), [("model.onnx", tg.compile), ("model.tge", tg.load)])
def test_a_git_lfs_pointer_is_named_as_one(tmp_path, name, opening):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(tg.TensorgraftError, match="git lfs pull"):
        opening(tmp_path / name)
