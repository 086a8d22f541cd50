"""What goes wrong around Triton's process."""

import resource
import tempfile

import pytest

from tensorgraft.backends.cuda import compiler, pool, targets
from tensorgraft.backends.cuda.build import build
from tensorgraft.backends.cuda.jobs.options import options
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.errors import DeviceError, FileError
from tests.backends.cuda import programs, test_tma_gemm

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORGRAFT_CACHE", str(tmp_path))
    monkeypatch.setattr(compiler, "_MOST_WORKERS", 1)
    monkeypatch.setattr(pool, "_warm", [])  # a new worker sees what the test has set
    yield
    pool.close_idle()


def small_build():
    return build([programs.make(programs.strided_product, "int8")], target="sm_90", gpu=None)


def test_a_worker_serves_the_next_build_and_ends_once_it_is_idle(monkeypatch):
    with pool.borrowed(1) as idle:
        first = idle.get()
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    with pool.borrowed(1) as idle:
        assert idle.get() is first
    pool._timers[0].join()
    assert not first.close.alive


def test_a_worker_whose_build_failed_is_closed():
    with pytest.raises(KeyboardInterrupt), pool.borrowed(1) as idle:
        raise KeyboardInterrupt
    assert not idle.get().close.alive


def test_a_write_that_fails_in_triton_is_one_clear_error(capfd):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, before[1]))
    try:
        with pytest.raises(FileError, match=r"^Cannot write temporary files in '.*File too large.*TMPDIR.*$"):
            small_build()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert capfd.readouterr() == ("", "")


def test_a_temporary_folder_that_is_gone_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(FileError, match=r"gone.*TMPDIR"):
        small_build()


def test_a_name_that_triton_lacks_costs_only_the_kernels_that_need_it(tmp_path, monkeypatch):
    lacking = "from tensorgraft.backends.cuda.kernels import triton_internals as t\n"
    lacking += "t._PLACES.update(dict.fromkeys(['tma_load', 'parse_ir'], ['triton:absent']))\n"
    (tmp_path / "sitecustomize.py").write_text(lacking)
    monkeypatch.syspath_prepend(tmp_path)
    hopper = targets.find("sm_90")
    jobs = options(Storage(programs.make(test_tma_gemm.product_of_one_step, "float16")), hopper)[1][:2]
    portable, gluon = (job.description(job.tactics(hopper)[0]) for job in jobs)
    assert list(compiler.compile_all([portable, gluon], hopper)) == [portable]
    with pytest.raises(DeviceError, match=r"has no triton\.absent.*Install"):
        compiler.compile_all([gluon.replace('"optional": true', '"optional": false')], hopper)
