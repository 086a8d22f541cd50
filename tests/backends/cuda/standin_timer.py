"""The timing process on the stand-in driver, with kernels that are quick, slow, faulty or endless."""

import ctypes
import os
import time

import pytest

from tensorgraft.backends.cuda import timer_process
from tests.runtime.cuda.standin import RefusedError, StandIn


class Driver(StandIn):
    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        ctypes.memmove(self.array(to, size, "B").ctypes.data, source, size)

    cuMemcpyDtoDAsync = StandIn.cuMemcpyAsync


def fault(driver, threads):
    raise RefusedError("ILLEGAL_ADDRESS")


driver = Driver()
driver.cards[0].context_error = os.environ.get("CONTEXT_ERROR")
driver.kernels = {
    "quick": (0, lambda driver, threads: None),
    "slow": (0, lambda driver, threads: time.sleep(0.002)),
    "hangs": (0, lambda driver, threads: time.sleep(1000)),
    "faults": (0, fault),
}
driver.install(pytest.MonkeyPatch())
timer_process.main()
