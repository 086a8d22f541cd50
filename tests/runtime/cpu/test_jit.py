import ctypes
import mmap

import numpy as np
import pytest

from tensorgraft.runtime.cpu import isa, jit
from tensorgraft.runtime.cpu.builder import F32, Function
from tests.runtime.cpu.jobs import apart

pytestmark = pytest.mark.skipif(not isa.supported(), reason="no code is generated for this processor")


def code_reaches_its_constants_and_libm_from_scattered_pages():
    """The highest free pages, which Linux hands out first, are single ones 4 GiB apart."""
    f, host, libc = Function(1), isa.supported()[0], ctypes.CDLL(None)
    place = f.pointer(f.parameters[0], F32)
    place.store(f.call("sinf", [place.load()], F32) * 1.2345)
    name, source = f.source("sine")
    code, libc.mmap.restype = jit.compiled(source, host), ctypes.c_size_t

    def reserve(size):
        return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, None)

    start = reserve(16 << 30)
    for _ in range(50_000):
        if reserve(mmap.PAGESIZE) < start:
            break
    for hole in (1, 2, 3):
        libc.munmap(ctypes.c_size_t(start + (hole << 32)), mmap.PAGESIZE)
    library, value = jit.Library({name: code}, host), np.float32([0.5])
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address(name))(value.ctypes.data)
    np.testing.assert_allclose(value, np.sin(0.5) * 1.2345, 1e-6)


def test_code_loads_into_a_fragmented_address_space():
    apart(code_reaches_its_constants_and_libm_from_scattered_pages)
