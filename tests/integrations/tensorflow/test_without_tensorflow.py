import subprocess
import sys

import onnx

import tensorgraft as tg
from tests import networks


def test_the_missing_extra_is_named(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    script = f"""
import sys
sys.modules["tensorflow"] = None
import tensorgraft as tg
for step in (tg.compile, lambda m: tg.calibrate(m, []), lambda m: tg.tensorflow.Converter(m).convert()):
    try:
        step({str(tmp_path)!r})
    except tg.ModelError as error:
        print(error)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).count("'tensorflow' extra") == 3


def test_an_onnx_file_may_end_in_pb(tmp_path):
    onnx.save(networks.segmented(), tmp_path / "model.pb")
    assert tg.compile(tmp_path / "model.pb").summary().segments
