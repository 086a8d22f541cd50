"""The GPUs that kernels can be built for."""

from dataclasses import dataclass
from importlib.util import find_spec

from tensorgraft.errors import DeviceError
from tensorgraft.runtime.plan import INTERPRETER

FIRST_WITH_FP8 = 89


@dataclass(frozen=True)
class Target:
    name: str
    shared_bytes: int  # the shared memory that one block may use
    sm_count: int  # of a typical card, for builds on a machine without one

    @property
    def capability(self) -> int:
        """The compute capability, as 90 for sm_90. The interpreter stands in for that GPU."""
        return 90 if self.name == INTERPRETER else int(self.name.removeprefix("sm_"))

    @property
    def float8(self) -> bool:
        return self.capability >= FIRST_WITH_FP8


_TARGETS = {
    name: Target(name, shared_kib * 1024, sm_count)
    for name, shared_kib, sm_count in [
        ("sm_80", 163, 108),
        ("sm_86", 99, 72),
        ("sm_87", 163, 16),
        ("sm_89", 99, 128),
        ("sm_90", 227, 132),
        ("sm_100", 227, 148),
        ("sm_103", 227, 148),
        ("sm_110", 227, 20),
        ("sm_120", 99, 170),
        ("sm_121", 99, 48),
    ]
}


def find(name: str) -> Target:
    if name == INTERPRETER:
        # The interpreter runs one block at a time, and is fastest with the tiles that suit such a GPU.
        return Target(INTERPRETER, _TARGETS["sm_90"].shared_bytes, 1)
    if name not in _TARGETS:
        raise DeviceError(f"Kernels cannot be built for '{name}'. The targets are {', '.join(_TARGETS)}.")
    return _TARGETS[name]


def require(name: str) -> None:
    """Raise unless kernels can be built for that target here."""
    find(name)
    if find_spec("triton") is None:
        raise DeviceError(
            "Building GPU kernels needs tensorgraft's 'cuda' extra. Install it, or use device='cpu'."
        )
