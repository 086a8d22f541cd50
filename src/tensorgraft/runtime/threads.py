"""Thread pools that still work after a fork."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tensorgraft.runtime import fork


class Threads(ThreadPoolExecutor):
    """Starts empty in a forked child, where a plain pool would wait for its parent's threads for ever."""

    def __init__(self, count: int, job: str) -> None:
        self._arguments = count, f"tensorgraft-{job}"
        self._reset()
        fork.reset_in_child(self, Threads._reset)

    def is_current(self) -> bool:
        """Whether the caller is one of these threads."""
        return threading.current_thread() in self._threads

    def _reset(self) -> None:
        super().__init__(*self._arguments)
