import tracemalloc
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from tensorgraft.errors import DeviceError, InputError, OutOfMemoryError
from tensorgraft.transfer import TransferManager, copier

MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
COMPLEX = np.complex64([1 + 2j, 3 - 4j])


def noise(size):
    return np.random.default_rng(size).random(size, np.float32)


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(np.array(42, np.uint32), id="scalar"),
        pytest.param(noise(1 << 20), id="2^20"),
        pytest.param(np.arange(4001, dtype=np.uint8)[1:].view(np.int32), id="misaligned"),
        pytest.param(np.frombuffer(b"read only", np.uint8), id="bytes"),
        pytest.param(MATRIX, id="matrix"),
        pytest.param(np.asfortranarray(MATRIX), id="column-major"),
        pytest.param(MATRIX[::-1, ::2], id="strided"),
        pytest.param(np.broadcast_to(MATRIX, (4, 2, 3)), id="broadcast"),
        pytest.param(COMPLEX, id="complex"),
        pytest.param(MATRIX > 2, id="bool"),
        pytest.param(MATRIX.astype(ml_dtypes.bfloat16), id="bfloat16"),
    ],
)
def test_an_array_survives_the_round_trip(manager, array):
    assert_array_equal(manager.from_device(manager.to_device(array)), array, strict=True)


def test_vectors_of_every_short_length_survive_the_round_trip(manager):
    values = noise(2048)
    for length in range(2048):
        assert np.array_equal(manager.from_device(manager.to_device(values[:length])), values[:length])


@pytest.mark.parametrize(
    "nested",
    [
        (),
        None,
        (MATRIX, noise(3)),
        (COMPLEX, None, np.int32([1, 2])),
        (noise(1), ((MATRIX, ()), [noise(2)]), {"a": {"b": noise(4)}}),
        namedtuple("Pair", "left right")(MATRIX, COMPLEX),
    ],
)
def test_nested_arrays_survive_the_round_trip(manager, nested):
    buffers = manager.allocate(nested)
    assert manager.to_device(nested, buffers) is buffers
    returned = manager.from_device(buffers)
    assert type(returned) is type(nested)
    assert_equal(returned, nested)


@pytest.mark.parametrize("size", [255, 256, 257, 10_001])  # around one chunk, and many for each thread
def test_chunks_are_shared_among_threads_without_gaps(manager, monkeypatch, size):
    monkeypatch.setattr(copier, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(copier, "THREADS", 4)
    padded = np.full(size + 2, -1, np.float32)
    manager.from_device(manager.to_device(noise(size)), padded[1:-1])
    assert_array_equal(padded, [-1, *noise(size), -1])


def test_pinned_arrays_are_sources_and_destinations(manager):
    source, destination = manager.pinned((1000,), np.float32), manager.pinned((1001,), np.float32)
    source[:] = noise(1000)
    manager.from_device(manager.to_device(source), destination[1:])
    assert_array_equal(destination[1:], noise(1000))


@pytest.mark.gpu
def test_the_gpu_tells_pinned_memory_from_pageable():
    manager = TransferManager("cuda")
    arrays = manager.pinned((8,), np.float32), noise(8)
    assert [manager.device.platform.is_pinned(array.ctypes.data + 4) for array in arrays] == [True, False]


def test_reading_into_the_callers_array_allocates_no_other(manager):
    buffer, out = manager.to_device(noise(1 << 18)), np.empty(1 << 18, np.float32)
    tracemalloc.start()
    try:
        assert manager.from_device(buffer, out) is out
        assert tracemalloc.get_traced_memory()[1] < out.nbytes // 10
    finally:
        tracemalloc.stop()
    assert_array_equal(out, noise(1 << 18))


def test_a_destination_may_have_another_layout(manager):
    out = np.empty((2, 3), np.float32, order="F")
    assert_array_equal(manager.from_device(manager.to_device(MATRIX), out), MATRIX)


def test_byte_size_counts_the_data_of_every_array():
    assert TransferManager.byte_size((MATRIX, {"c": COMPLEX}, None, ())) == 24 + 16


def test_an_array_at_a_known_address_must_fit_its_buffer(manager):
    buffer = manager.to_device(np.zeros(8, np.float32))
    manager.to_device(MATRIX, manager.array_at(buffer.address + 4, 28, (2, 3), np.float32))
    assert_array_equal(manager.from_device(buffer), [0, 0, 1, 2, 3, 4, 5, 0])
    with pytest.raises(InputError, match="needs 24 bytes; there are 20"):
        manager.array_at(buffer.address, 20, (2, 3), np.float32)


def test_a_buffer_holds_any_shape_within_its_bound(manager):
    bound = manager.empty((4, 4), np.float32)
    assert_array_equal(manager.from_device(manager.to_device(MATRIX, bound.view((2, 3)))), MATRIX)
    with pytest.raises(InputError, match="does not fit"):
        bound.view((5, 4))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ((MATRIX.T,), r"destination\[1\] is float32\[2, 3\]; it must be float32\[3, 2\]"),
        ((MATRIX.astype(np.int32),), "it must be int32"),
        ((np.array(["text"]),), "cannot hold type"),
        ((MATRIX.astype(">f4"),), "byte order"),
        (({"a": MATRIX},), r"source\[1\] is a dict of 'a', but its destination is an array"),
        ((), "a sequence of 1, but its destination is a sequence of 2"),
    ],
)
def test_a_mismatch_is_refused_before_any_byte_moves(manager, second, message):
    buffers = manager.to_device((0 * MATRIX, 0 * MATRIX))
    with pytest.raises(InputError, match=message):
        manager.to_device((MATRIX, *second), buffers)
    assert not np.any(manager.from_device(buffers))


def test_the_manager_works_after_running_out_of_memory(manager):
    with pytest.raises(OutOfMemoryError, match="out of memory"):
        manager.empty((1 << 50,), np.uint8)
    assert_array_equal(manager.from_device(manager.to_device(MATRIX)), MATRIX)


def test_a_closed_manager_refuses_copies(manager):
    manager.close()
    with pytest.raises(DeviceError, match="closed"):
        manager.to_device(MATRIX)
