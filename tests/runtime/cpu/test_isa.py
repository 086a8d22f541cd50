import ctypes
import sys
from types import SimpleNamespace

import pytest

from tensorgraft.errors import DeviceError
from tensorgraft.runtime.cpu import isa

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="code is generated only on Linux")
HASWELL = "avx2 fma f16c bmi bmi2 lzcnt movbe"
SKYLAKE_X = f"{HASWELL} avx512f avx512bw avx512cd avx512dq avx512vl"


@pytest.mark.parametrize(
    ("features", "expected"),
    [
        ("sse4.2 avx f16c", []),
        (HASWELL, ["avx2"]),
        (f"{HASWELL} avx512f avx512cd", ["avx2"]),  # Xeon Phi
        (f"{HASWELL} avxvnni", ["avx_vnni", "avx2"]),
        (SKYLAKE_X, ["avx512", "avx2"]),
        (f"{SKYLAKE_X} avx512vnni", ["avx512_vnni", "avx512", "avx2"]),
        (f"{SKYLAKE_X} avx512vnni avx512bf16", ["avx512_bf16", "avx512_vnni", "avx512", "avx2"]),
    ],
)
def test_an_x86_processor_supports_the_sets_whose_every_feature_it_has(features, expected, monkeypatch):
    found = {"avx512vnni": False} | dict.fromkeys(features.split(), True)
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: found)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert [each.name for each in isa.supported.__wrapped__()] == expected


@pytest.mark.parametrize(
    ("capabilities", "expected"), [(0x887, []), (0x10119FFF, ["neon_dot"])], ids=["Cortex-A72", "Neoverse N1"]
)
def test_an_arm_processor_needs_the_dot_product(capabilities, expected, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(getauxval=lambda _: capabilities))
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert [each.name for each in isa.supported.__wrapped__()] == expected


def test_the_environment_may_name_only_a_set_that_can_run(monkeypatch):
    _, vnni, _, _, avx2, _ = isa.ALL
    monkeypatch.setattr(isa, "supported", lambda: (vnni, avx2))
    for name, expected in (("", vnni), ("avx2", avx2), ("none", None)):
        monkeypatch.setenv(isa.VARIABLE, name)
        assert isa.chosen() is expected
    monkeypatch.setenv(isa.VARIABLE, "neon_dot")
    with pytest.raises(DeviceError, match="can run only: avx512_vnni, avx2, none"):
        isa.chosen()
