import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorgraft.runtime import dlpack
from tensorgraft.runtime.array import DeviceArray
from tensorgraft.runtime.device import CPU


def shared(array):
    return DeviceArray(array.ctypes.data, array.shape, array.dtype, CPU, array)


@pytest.mark.parametrize("dtype", list("?bhilBHILefdFD"))
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_numpy_reads_what_we_export(dtype, shape):
    array = np.ones(shape, dtype)
    assert_array_equal(np.from_dlpack(shared(array)), array, strict=True)


def test_bfloat16_has_the_code_that_dlpack_gives_it():
    array = np.ones(3, ml_dtypes.bfloat16)
    assert dlpack.DTYPES[array.dtype] == (4, 16)
    assert dlpack.read(shared(array)).dtype == array.dtype


def test_an_export_keeps_its_owner_alive_for_exactly_as_long_as_it_is_used():
    array = np.ones(3)
    alive, imported = weakref.ref(array), np.from_dlpack(shared(array))
    del array
    assert alive() is not None
    del imported
    assert alive() is None


@pytest.mark.parametrize(
    ("index", "dense"),
    [(np.s_[1:], True), (np.s_[:1, :2], True), (np.s_[:, :2], False), (np.s_[::-1], False)],
)
def test_we_read_what_numpy_exports(index, dense):
    array = np.arange(12).reshape(3, 4)[index]
    found = dlpack.read(array)
    assert (found.strides is None) == dense
    assert_array_equal(dlpack.view(found.address, found.shape, found.dtype, found, found.strides), array)
