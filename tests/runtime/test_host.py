import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto

from tensorgraft.errors import InputError, ModelError
from tensorgraft.runtime import host
from tests import models


def test_bfloat16_passes_in_and_out():
    b = models.Builder()
    wide = b.op("Cast", b.input("x", ("n", 2), ml_dtypes.bfloat16), to=TensorProto.FLOAT)
    total = b.op("Add", wide, b.input("y", ("n", 2)))
    session = host.session(b.model(total, b.op("Cast", total, to=TensorProto.BFLOAT16)).SerializeToString())
    x = np.float32([[1, 2], [3, 4]]).T
    results = host.run(session, {"x": x.astype(ml_dtypes.bfloat16), "y": x})
    assert_array_equal(results[0], 2 * x, strict=True)
    assert_array_equal(results[1], (2 * x).astype(ml_dtypes.bfloat16), strict=True)


def test_its_failures_are_ours_and_print_nothing(capfd):
    with pytest.raises(ModelError, match="cannot load"):
        host.session(b"not a model")
    b = models.Builder()
    session = host.session(b.model(b.op("Reshape", b.input("x", ("n",)), [2, 2])).SerializeToString())
    with pytest.raises(InputError, match="Reshape"):
        host.run(session, {"x": np.ones(3, np.float32)})
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
@pytest.mark.parametrize(("setting", "workers"), [("", 0), ("3", 2)])
def test_a_sessions_threads_keep_to_the_affinity_mask(setting, workers, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    model, allowed = models.resnet().SerializeToString(), os.sched_getaffinity(0)
    before = set(Path("/proc/self/task").iterdir())
    os.sched_setaffinity(0, {min(allowed)})
    try:
        session = host.session(model)
    finally:
        os.sched_setaffinity(0, allowed)
    started = set(Path("/proc/self/task").iterdir()) - before
    assert [os.sched_getaffinity(int(task.name)) for task in started] == [{min(allowed)}] * workers
    assert session.native.get_session_options().intra_op_num_threads == workers + 1
