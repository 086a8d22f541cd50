"""The instruction sets that kernels are generated for, as data, and the choice among them."""

import ctypes
import functools
import os
import platform
import sys
from dataclasses import dataclass, replace

from tensorgraft.errors import DeviceError

VARIABLE = "TENSORGRAFT_ISA"
NONE = "none"  # as its value: generate no code, and leave everything to ONNX Runtime

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_V3 = frozenset({"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
_PACKS_256 = "llvm.x86.avx2.packssdw", "llvm.x86.avx2.packsswb"
_PACKS_512 = "llvm.x86.avx512.packssdw.512", "llvm.x86.avx512.packsswb.512"
_AT_HWCAP, _HWCAP_BITS = 16, {"neon": 1, "dotprod": 20}  # Linux's, for AArch64


@dataclass(frozen=True, kw_only=True)
class Isa:
    name: str
    triple: str
    cpu: str  # LLVM's name for the baseline, so that code runs on every processor with the `features`
    features: frozenset[str]
    lanes: int  # of 32 bits in a vector register
    registers: int
    # The intrinsics that sum integer products into each 32-bit lane: four of 8 bits, or two of 16.
    dot8: str | None = None
    dot16: str | None = None
    unsigned: bool = False  # whether `dot8` takes its first factor as unsigned
    dot_bf16: str | None = None  # that sums two products of bfloat16 into each float32 lane
    # x86's byte product without VNNI. It saturates, and `backends.cpu.saturation` makes it exact.
    pairs: str | None = None
    packs: tuple[str, str] | None = None  # that narrow with saturation, to 16 bits and then to 8
    scale: str | None = None  # that multiplies by a power of two

    @property
    def depth(self) -> int:
        """The exact integer products in a lane of one instruction."""
        return 4 if self.dot8 else 2

    @property
    def is_x86(self) -> bool:
        return self.triple == _X86


_AVX512_VNNI = Isa(
    name="avx512_vnni", triple=_X86, cpu="x86-64-v4", features=_V4 | {"avx512vnni"}, lanes=16, registers=32,
    dot8="llvm.x86.avx512.vpdpbusd.512", dot16="llvm.x86.avx512.vpdpwssd.512", unsigned=True,
    packs=_PACKS_512, scale="llvm.x86.avx512.mask.scalef.ps.512",
)  # fmt: skip

# The fastest first.
ALL = (
    replace(
        _AVX512_VNNI, name="avx512_bf16", features=_AVX512_VNNI.features | {"avx512bf16"},
        dot_bf16="llvm.x86.avx512bf16.dpbf16ps.512",
    ),
    _AVX512_VNNI,
    Isa(
        name="avx_vnni", triple=_X86, cpu="x86-64-v3", features=_V3 | {"avxvnni"}, lanes=8, registers=16,
        dot8="llvm.x86.avx512.vpdpbusd.256", dot16="llvm.x86.avx512.vpdpwssd.256", unsigned=True,
        packs=_PACKS_256,
    ),
    Isa(
        name="avx512", triple=_X86, cpu="x86-64-v4", features=_V4, lanes=16, registers=32,
        dot16="llvm.x86.avx512.pmaddw.d.512", pairs="llvm.x86.avx512.pmaddubs.w.512", packs=_PACKS_512,
        scale="llvm.x86.avx512.mask.scalef.ps.512",
    ),
    Isa(
        name="avx2", triple=_X86, cpu="x86-64-v3", features=_V3, lanes=8, registers=16,
        dot16="llvm.x86.avx2.pmadd.wd", pairs="llvm.x86.avx2.pmadd.ub.sw", packs=_PACKS_256,
    ),
    Isa(
        name="neon_dot", triple=_ARM, cpu="generic", features=frozenset({"neon", "dotprod"}), lanes=4,
        registers=32, dot8="llvm.aarch64.neon.sdot.v4i32.v16i8",
    ),
)  # fmt: skip


@functools.cache
def supported() -> tuple[Isa, ...]:
    """Those that this machine can run. The thread pool needs Linux's futex."""
    if sys.platform != "linux":
        return ()
    present = _features()
    return tuple(isa for isa in ALL if isa.triple.startswith(platform.machine()) and isa.features <= present)


def _features() -> set[str]:
    if platform.machine() == "aarch64":  # LLVM does not look for the dot product there
        capabilities = ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))
        return {name for name, bit in _HWCAP_BITS.items() if capabilities >> bit & 1}
    import llvmlite.binding as llvm

    return {name for name, has in llvm.get_host_cpu_features().items() if has}


def chosen() -> Isa | None:
    """The fastest, unless the environment names another. None if no code can be generated here."""
    if not (name := os.environ.get(VARIABLE)):
        return next(iter(supported()), None)
    choices = {isa.name: isa for isa in supported()} | {NONE: None}
    if name not in choices:
        raise DeviceError(f"{VARIABLE} is {name!r}, and this machine can run only: {', '.join(choices)}.")
    return choices[name]


def is_chosen(name: str) -> bool:
    isa = chosen()
    return isa is not None and isa.name == name
