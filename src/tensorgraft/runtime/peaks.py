"""The fastest that a GPU can move bytes and multiply."""

from dataclasses import dataclass

# For one processor in one cycle: 8-bit products on its tensor cores, and float32 ones on its plain units.
_MACS_A_CYCLE = {
    "sm_80": (2048, 64),
    "sm_87": (2048, 128),
    "sm_90": (4096, 128),
    "sm_100": (8192, 128),
    "sm_103": (8192, 128),
}
_OTHER_CARDS = (1024, 128)
_SLOWER_THAN_8_BITS = {"float16": 2, "bfloat16": 2, "tf32": 4}


@dataclass(frozen=True)
class Peaks:
    target: str
    cycles_a_microsecond: float  # of all processors together, at their highest clock
    bytes_a_microsecond: float

    def macs_a_microsecond(self, factors: str) -> float:
        tensor, plain = _MACS_A_CYCLE.get(self.target, _OTHER_CARDS)
        each = plain if factors == "float32" else tensor / _SLOWER_THAN_8_BITS.get(factors, 1)
        return each * self.cycles_a_microsecond
