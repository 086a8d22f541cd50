import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tensorgraft.backends.cuda import cache
from tensorgraft.cli.main import app
from tensorgraft.errors import InputError

pytest.importorskip("triton")

OTHERS = ("notes.txt", "a" * 64, "model.tensorgraft", f".tensorgraft-{'b' * 32}.partial")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORGRAFT_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "damage", [lambda data, other: b"", lambda data, other: data[:-1], lambda data, other: other]
)
def test_a_damaged_or_misplaced_entry_is_missing_until_it_is_put_again(folder, damage):
    cache.put("a", b"first")
    (path,) = folder.iterdir()
    cache.put("b", b"second")
    (other,) = set(folder.iterdir()) - {path}
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    assert cache.get("a") is None
    cache.put("a", b"first")
    assert cache.get("a") == b"first"


def test_another_release_of_triton_does_not_see_an_entry(monkeypatch):
    cache.put("a", b"first")
    monkeypatch.setattr(cache, "version", lambda name: "99")
    monkeypatch.setattr(cache, "_compiler_version", cache._compiler_version.__wrapped__)
    assert cache.get("a") is None


def test_a_folder_that_cannot_be_made_only_means_no_cache(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("TENSORGRAFT_CACHE", str(folder / "file" / "cache"))
    cache.put("a", b"first")
    assert cache.get("a") is None


def test_the_least_recently_used_entries_go_to_keep_the_limit(folder, monkeypatch):
    monkeypatch.setenv("TENSORGRAFT_CACHE_MB", "1")
    (folder / "large").write_bytes(bytes(2_000_000))
    for index in range(40):
        cache.put(str(index), bytes(50_000))
        for path in folder.iterdir():  # a second passes
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert cache.get("0")
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 3_000_000
    assert [cache.get(key) is not None for key in ("1", "25", "39")] == [False, True, True]
    assert (folder / "large").exists()


def test_a_limit_that_is_no_number_is_named(monkeypatch):
    monkeypatch.setenv("TENSORGRAFT_CACHE_MB", "2G")
    with pytest.raises(InputError, match="TENSORGRAFT_CACHE_MB is '2G'"):
        cache.put("a", b"")


def test_clearing_deletes_only_entries_and_abandoned_writes(folder):
    for name in OTHERS:
        (folder / name).touch()
    (inner := folder / f"{'c' * 64}.tensorgraft").mkdir()
    (abandoned := folder / f".tensorgraft-{'d' * 32}.partial").touch()
    os.utime(abandoned, (0, 0))
    cache.put("a", bytes(300_000))
    assert "2 entries, 0.3 MB" in CliRunner().invoke(app, ["cache"]).stdout
    assert "Deleted 2 entries" in CliRunner().invoke(app, ["cache", "--clear"]).stdout
    assert {path.name for path in folder.iterdir()} == {*OTHERS, inner.name}


def test_two_processes_write_read_and_evict_the_same_entries(monkeypatch):
    monkeypatch.setenv("TENSORGRAFT_CACHE_MB", "1")
    script = (
        "import logging, sys; from tensorgraft.backends.cuda import cache\n"
        "logging.basicConfig(level=logging.INFO); print(flush=True); sys.stdin.read()\n"
        "for turn in range(150):\n"
        "    cache.put(str(key := turn % 15), bytes([key]) * 100_000)\n"
        "    for key in range(15): assert cache.get(str(key)) in (None, bytes([key]) * 100_000)\n"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    both = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    for process in both:
        process.stdout.readline()
    for process in both:
        process.stdin.close()
    for process in both:
        with process:
            assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert cache.get("14") == bytes([14]) * 100_000
