"""Stream capture: keeping what a caller's CUDA graph uses alive for as long as that graph exists."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

from tensorgraft.runtime import fork
from tensorgraft.runtime.cuda.driver import check, cu, entry_point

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


def collect() -> None:
    """Drop what only destroyed graphs were keeping. Freeing synchronises, so not during a capture."""
    with _collecting:
        for lock in list(_retained):
            if _acquire_lock(lock, 0):
                del _retained[lock]
                _free_lock(lock)
