import pytest

from tensorgraft.errors import OutOfMemoryError
from tensorgraft.runtime import memory
from tensorgraft.runtime.platform import HostPlatform


class SmallPlatform(HostPlatform):
    def __init__(self):
        super().__init__()
        self.live, self.waits = {}, 0

    def allocate(self, size, pinned):
        if sum(self.live.values()) + size > 1 << 16:
            raise OutOfMemoryError
        address = super().allocate(size, pinned)
        self.live[address] = size
        return address

    def free(self, address, pinned):
        del self.live[address]

    def wait_all(self):
        self.waits += 1


@pytest.fixture
def platform():
    return SmallPlatform()


def test_memory_is_reused_only_once_its_lease_has_ended(platform):
    pool = memory.Pool(platform)
    first, second = pool.lease(1000), pool.lease(1000)
    address = first.memory.address
    assert second.memory.address != address
    del first
    assert pool.lease(900).memory.address == address


def test_lent_memory_is_reused_only_after_waiting_for_the_device(platform):
    pool, waits_when_lent = memory.Pool(platform), {}
    for _ in range(100):
        lease = pool.lease(256)
        assert waits_when_lent.get(lease.memory.address, -1) < platform.waits
        lease.memory.lent, waits_when_lent[lease.memory.address] = True, platform.waits
    assert len(platform.live) < 20
    assert platform.waits < 10


def test_idle_memory_is_freed_to_make_room(platform):
    pool = memory.Pool(platform)
    pool.lease(1 << 15)
    pool.lease(1 << 16)
    assert list(platform.live.values()) == [1 << 16]


def test_idle_memory_is_bounded(platform, monkeypatch):
    monkeypatch.setattr(memory, "_IDLE_LIMIT", 4096)
    pool = memory.Pool(platform)
    leases = [pool.lease(size) for size in (1024,) * 9 + (8192,)]
    leases.clear()
    assert sum(platform.live.values()) <= 4096
