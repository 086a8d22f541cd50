"""An arena for the CPU's kernels in which a stray read or write is noticed."""

import ctypes
import mmap
from dataclasses import replace

from tensorgraft.runtime.cpu import steps
from tensorgraft.runtime.cpu.executor import CpuExecutor
from tests.backends.cpu.running import guarded

PAGE = mmap.PAGESIZE


class _Workspace:
    """The arena holds NaN, and ends at a page that faults. Before it are canaries, and then another."""

    def __init__(self, arena_bytes):
        self.arena_bytes, self.lead = arena_bytes, -arena_bytes % PAGE

    def arena(self, size):
        self.memory = guarded(self.lead + size, at_start=True)
        address = self.memory.ctypes.data + self.lead
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + self.arena_bytes), PAGE, 0)
        return address


def install(monkeypatch):
    """It returns a list that gains an item whenever kernels have run."""
    run_steps, runs = CpuExecutor.run_steps, []

    def run_guarded(executor, todo, addresses, _):
        workspace = _Workspace(todo.arena_bytes)
        run_steps(executor, replace(todo, arena_bytes=todo.arena_bytes + PAGE), addresses, workspace)
        assert (workspace.memory[: workspace.lead] == 0xFF).all()
        runs.append(executor.plan.target)

    monkeypatch.setattr(steps, "PAGE", 64)  # so that no slack lies between the arena and its guard page
    monkeypatch.setattr(CpuExecutor, "run_steps", run_guarded)
    return runs
