"""The Platform of an NVIDIA GPU."""

from tensorgraft.runtime.cuda import capture
from tensorgraft.runtime.cuda.driver import Gpu, check, cu

_MEMORY_TYPE = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
_HOST_MEMORY = int(cu.CUmemorytype.CU_MEMORYTYPE_HOST)
_NON_BLOCKING = int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
_UNTIMED = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)


class CudaPlatform:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.current = gpu, gpu.current

    def allocate(self, size: int, pinned: bool) -> int:
        with self.current():
            if pinned:
                return int(check(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE)))
            return int(check(cu.cuMemAlloc(size)))

    def free(self, address: int, pinned: bool) -> None:
        free = cu.cuMemFreeHost if pinned else cu.cuMemFree
        capture.release(self._gpu, lambda: check(free(address)))

    def create_stream(self) -> int:
        with self.current():
            return int(check(cu.cuStreamCreate(_NON_BLOCKING)))

    def destroy_stream(self, stream: int) -> None:
        with self.current():
            check(cu.cuStreamDestroy(stream))

    def wait(self, stream: int) -> None:
        with self.current():
            check(cu.cuStreamSynchronize(stream))

    def wait_all(self) -> None:
        with self.current():
            check(cu.cuCtxSynchronize())

    def order(self, first: int, then: int) -> None:
        with self.current():
            event = check(cu.cuEventCreate(_UNTIMED))
            try:
                check(cu.cuEventRecord(event, first))
                check(cu.cuStreamWaitEvent(then, event, 0))
            finally:
                cu.cuEventDestroy(event)

    def is_pinned(self, address: int) -> bool:
        # Unlike cuPointerGetAttribute, this does not count pageable memory as an error.
        with self.current():
            (memory_type,) = check(cu.cuPointerGetAttributes(1, [_MEMORY_TYPE], address))
        return int(memory_type) == _HOST_MEMORY

    def is_capturing(self, stream: int) -> bool:
        if not stream:  # the default stream cannot be captured
            return False
        with self.current():
            return capture.is_capturing(stream)

    def collect(self) -> None:
        capture.collect()

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        check(cu.cuMemcpyAsync(destination, source, size, stream))
