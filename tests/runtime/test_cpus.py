import os

import pytest

from tensorgraft.runtime import cpus

V1 = "37 36 0:33 {} /sys/fs/cgroup/cpu,cpuacct rw,relatime shared:9 - cgroup cgroup rw,cpu,cpuacct"
V2 = "46 36 0:42 {} /sys/fs/cgroup rw,relatime - cgroup2 cgroup2 rw"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes kernel files for a process that may run on 16 CPUs."""
    monkeypatch.setattr(cpus, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write


def v1(group, quota):
    folder = f"cpu,cpuacct/{group}"
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("cgroup", "mount", "files", "expected"),
    [
        ("0::/", V2.format("/"), {"cpu.max": "200000 100000"}, 2),
        ("0::/", V2.format("/"), {"cpu.max": "25000 100000"}, 1),
        ("0::/", V2.format("/"), {"cpu.max": "max 100000"}, 16),
        ("0::/", V2.format("/"), {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/app", V2.format("/"), {"pod/cpu.max": "125000 50000", "pod/app/cpu.max": "max 50000"}, 3),
        ("1:cpu,cpuacct:/docker/a", V1.format("/docker/a"), v1("", 400000), 4),
        ("2:cpuset:/\n1:cpu,cpuacct:/job\n0::/", V1.format("/"), v1("", -1) | v1("job", 500000), 5),
        ("1:cpu,cpuacct:/", V1.format("/"), v1("", -1) | v1("other", 100000), 16),
    ],
)
def test_the_tightest_enclosing_quota_limits_the_threads(machine, cgroup, mount, files, expected):
    machine({"proc/self/cgroup": cgroup, "proc/self/mountinfo": mount})
    machine({f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert cpus.thread_count() == expected


def test_hyper_threads_count_once_among_physical_cores(machine):
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    machine({siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)})
    assert (cpus.thread_count(), cpus.thread_count(physical=True)) == (16, 8)


@pytest.mark.parametrize(("setting", "expected"), [("3", 3), ("4,2", 4), ("", 16), ("0", 16), ("many", 16)])
def test_omp_num_threads_is_honoured(machine, monkeypatch, setting, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert cpus.thread_count() == expected
