"""Lifetimes under stream capture: a caller's graph keeps what it uses, and nothing is freed meanwhile."""

import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tensorgraft.runtime import fork
from tensorgraft.runtime.cuda.driver import Gpu, check, cu, entry_point

_NO_SYNC = int(cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
_MOVE = int(cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)


def _python_api(name: str, result: Any, *arguments: Any) -> Callable[..., Any]:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


# A user object's destructor runs on a driver thread, which must neither wait for the GIL nor call CUDA.
# So the destructor is the C function that releases a lock, and `collect` looks for released locks.
_allocate_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_acquire_lock = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = _python_api("PyThread_free_lock", None, ctypes.c_void_p)
_RELEASE_LOCK = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value

_retained: dict[int, object] = {}  # by the lock that the graph holds
_collecting = fork.safe(threading.Lock())
_deferred: list[tuple[Gpu, Callable[[], object]]] = []


def is_capturing(stream: int) -> bool:
    """The caller makes the GPU current, here and in `retain`."""
    return bool(check(cu.cuStreamIsCapturing(stream)))


def retain(stream: int, owner: object) -> None:
    """Keep `owner` alive until the graph that the stream is capturing, and its instances, are destroyed."""
    status, graph = ctypes.c_int(), ctypes.c_void_p()
    capture_info = entry_point("cuStreamGetCaptureInfo", 6)
    check((capture_info(stream, ctypes.byref(status), None, ctypes.byref(graph), None, None),))
    lock = _allocate_lock()
    _acquire_lock(lock, 0)
    user_object = check(cu.cuUserObjectCreate(lock, cu.CUhostFn(_RELEASE_LOCK), 1, _NO_SYNC))
    _retained[lock] = owner
    check(cu.cuGraphRetainUserObject(graph.value, user_object, 1, _MOVE))


def release(gpu: Gpu, free: Callable[[], object]) -> None:
    """Call `free` once all queued work has ended, or defer that to `collect` if this thread is capturing.

    The garbage collector may call this at any time, and synchronising would invalidate the capture.
    """
    with gpu.current():
        if _framework_is_capturing(gpu):
            _deferred.append((gpu, free))
        else:
            check(cu.cuCtxSynchronize())
            free()


def _framework_is_capturing(gpu: Gpu) -> bool:
    torch_cuda, cupy = sys.modules.get("torch.cuda"), sys.modules.get("cupy")
    with suppress(AttributeError):  # it is still being imported
        if torch_cuda and torch_cuda.is_initialized() and torch_cuda.is_current_stream_capturing():
            return True
        return bool(cupy and is_capturing(cupy.cuda.get_current_stream(gpu.index).ptr))
    return False


def collect() -> None:
    """Free what was deferred, and what only destroyed graphs were keeping."""
    with _collecting:
        for _ in range(len(_deferred)):
            release(*_deferred.pop(0))
        for lock in list(_retained):
            if _acquire_lock(lock, 0):
                del _retained[lock]
                _free_lock(lock)
