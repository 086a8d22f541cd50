import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def memory_cap(megabytes=512):
    """Lets the process grow by only so much."""
    if sys.platform != "linux":
        pytest.skip("caps memory as Linux does")
    import resource

    data = int(Path("/proc/self/statm").read_text().split()[5]) * os.sysconf("SC_PAGE_SIZE")
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (data + (megabytes << 20), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def sparse_file(path, size, start=b""):
    """A file of this size that takes no room on the disk."""
    path.write_bytes(start)
    os.truncate(path, size)
    return path


def claim_size(path, size):
    """Makes a zip archive's last member declare that it expands to this size."""
    data = bytearray(path.read_bytes())
    start = data.rindex(b"PK\x01\x02") + 24
    data[start : start + 4] = size.to_bytes(4, "little")
    path.write_bytes(data)
    return path
