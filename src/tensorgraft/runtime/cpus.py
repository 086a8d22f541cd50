"""How many CPUs this process may use: its affinity mask, its cgroup's quota and OMP_NUM_THREADS."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")  # of /proc and /sys


def thread_count(*, physical: bool = False) -> int:
    """The number of threads or worker processes for CPU-bound work.

    With `physical`, the hyper-threads of a core count once, since they share its vector units.
    """
    # Ray, Slurm and torchrun give a process its share this way. A list has an entry per nesting level.
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if setting.isdecimal() and int(setting):
        return int(setting)
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    count = len({_core(cpu) for cpu in cpus} if physical else cpus)
    return min([count, *(math.ceil(quota) for quota in _quotas())])


def _core(cpu: int) -> str:
    """A name that the hyper-threads of one core share."""
    return kernel_file(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _quotas() -> Iterator[float]:
    """The CFS bandwidth limit, in CPUs, of each enclosing cgroup that has one."""
    for group in _cgroups():
        v2 = kernel_file(group / "cpu.max").split()
        quota, period = v2 or (
            kernel_file(group / "cpu.cfs_quota_us"),
            kernel_file(group / "cpu.cfs_period_us"),
        )
        if quota.isdecimal():  # unlimited is "max" in v2 and -1 in v1
            yield int(quota) / int(period)


def _cgroups() -> Iterator[PurePosixPath]:
    """The directories of the process's CPU cgroup and of its ancestors, in cgroup v1 and v2."""
    paths: dict[str, PurePosixPath] = {}
    for line in kernel_file("/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(name))  # v2's controller is ""
    for line in kernel_file("/proc/self/mountinfo").splitlines():
        _, _, _, root, mount_point, *_, filesystem, _, options = line.split(" ")
        if filesystem == "cgroup2":
            path = paths.get("")
        elif filesystem == "cgroup" and "cpu" in options.split(","):
            path = paths.get("cpu")
        else:
            continue
        # A container often mounts only its own part of the hierarchy.
        inner = path.relative_to(root) if path and path.is_relative_to(root) else PurePosixPath()
        yield from (mount_point / group for group in (inner, *inner.parents))


def kernel_file(path: str | PurePosixPath) -> str:
    """The text of a kernel file, or nothing where this kernel or sandbox lacks it."""
    try:
        return (_ROOT / str(path).lstrip("/")).read_text(errors="replace").strip()
    except OSError:
        return ""
