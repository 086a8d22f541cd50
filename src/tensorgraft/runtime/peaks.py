"""A GPU's peak memory bandwidth and MAC throughput, for roofline bounds."""

from dataclasses import dataclass
from typing import Protocol

# MACs per SM per cycle: 8-bit on its tensor cores, and FP32 on its CUDA cores.
_MACS_A_CYCLE = {
    "sm_80": (2048, 64),
    "sm_87": (2048, 128),
    "sm_90": (4096, 128),
    "sm_100": (8192, 128),
    "sm_103": (8192, 128),
}
_OTHER_CARDS = (1024, 128)
_SLOWER_THAN_8_BITS = {"float16": 2, "bfloat16": 2, "tf32": 4}


class Rates(Protocol):
    """What a floor is worked out from, on any device."""

    @property
    def bytes_a_microsecond(self) -> float: ...

    def macs_a_microsecond(self, factors: str) -> float: ...


@dataclass(frozen=True)
class Peaks:
    target: str
    cycles_a_microsecond: float  # summed over all SMs, at the boost clock
    bytes_a_microsecond: float

    def macs_a_microsecond(self, factors: str) -> float:
        tensor, cuda_cores = _MACS_A_CYCLE.get(self.target, _OTHER_CARDS)
        each = cuda_cores if factors == "float32" else tensor / _SLOWER_THAN_8_BITS.get(factors, 1)
        return each * self.cycles_a_microsecond
