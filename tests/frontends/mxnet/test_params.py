import io
import struct
import zipfile

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import pytest

from tensorgraft.frontends.mxnet.params import parse_params
from tensorgraft.frontends.mxnet.symbol import Malformed
from tests.frontends.mxnet.files import CODES, MAGICS, VERSIONS, Net, listing, noise, params, record, run

V2, V3 = MAGICS["V2"], MAGICS["V3"]


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("version", VERSIONS)
def test_weights_of_every_version_and_type_give_their_product(tmp_path, version, dtype):
    weight, x = (np.abs(noise(3, 4)) * 3).astype(dtype), noise(2, 4)
    net = Net()
    net.op("FullyConnected", net.variable(), weight, num_hidden=3, no_bias=True)
    (y,) = run(net.save(tmp_path, version=version), data=x)
    np.testing.assert_allclose(y, x @ weight.astype(np.float64).T, atol=1e-5)


@pytest.mark.parametrize("version", VERSIONS)
def test_names_may_have_a_prefix_or_none(version):
    arrays = {"arg:a": noise(2), "aux:b": noise(1, 2), "c:d": noise(0, 3)}
    assert list(parse_params(params(arrays, version))) == ["a", "b", "c:d"]


def test_no_dimensions_end_a_record_except_in_v3_where_they_are_a_scalar():
    empty = [
        struct.pack("<I", 0),
        struct.pack("<Ii", MAGICS["V1"], 0),
        struct.pack("<Iii", V2, 0, 0),
        struct.pack("<Iii", V3, 0, -1),
        struct.pack("<Iii2q", V3, 0, 2, 3, -1),
    ]
    assert parse_params(listing([*empty, record(np.array(7, np.float32), "V3")], "abcdef")) == {"f": 7}


def test_npz_may_be_compressed_column_major_and_big_endian():
    array = np.asfortranarray(noise(2, 3).astype(">f4"))
    np.savez_compressed(file := io.BytesIO(), a=array)
    np.testing.assert_array_equal(parse_params(file.getvalue())["a"], array)


def archive(name, shape, body=b"", descr="<f4"):
    with (
        zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped,
        zipped.open(name, "w") as npy,
    ):
        np.lib.format.write_array_header_1_0(npy, {"descr": descr, "fortran_order": False, "shape": shape})
        npy.write(body)
    return file.getvalue()


BAD = {
    "is empty": lambda: b"",
    "not MXNet's header": lambda: b"<!DOCTYPE html>",
    "arrays do not fit": lambda: struct.pack("<3Q", 0x112, 0, 2**60),
    "needs 4,398,046,511,104 bytes": lambda: listing([struct.pack("<Iiiq3i", V2, 0, 1, 2**40, 1, 0, 0)], "a"),
    r"has shape \(-5,\)": lambda: listing([struct.pack("<Iiiq3i", V2, 0, 1, -5, 1, 0, 0)], "a"),
    "1,000,000 dimensions": lambda: listing([struct.pack("<I", 10**6)], "a"),
    "data type 99": lambda: listing([struct.pack("<Iiiq3i", V2, 0, 1, 1, 1, 0, 99)], "a"),
    "array 1 of 1 is row-sparse": lambda: listing([struct.pack("<Ii", V2, 1)], "a"),
    "is CSR": lambda: listing([struct.pack("<Ii", V3, 2)], "a"),
    "0 names for 1 arrays": lambda: listing([record(noise(2))], ""),
    "two arrays named 'a'": lambda: params({"arg:a": noise(2), "aux:a": noise(3)}),
    "follow its last name": lambda: params({"a": noise(2)}) + b"\n",
    "needs 4,000,000,000,000 bytes": lambda: archive("a.npy", (10**12,)),
    "has type object": lambda: archive("a.npy", (1,), descr="|O"),
    "of a sparse array": lambda: archive("a/format.npy", ()),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_described(message):
    with pytest.raises(Malformed, match=message):
        parse_params(BAD[message]())


@pytest.mark.parametrize("version", VERSIONS)
def test_a_file_cut_anywhere_is_refused(version):
    data = params({"arg:a": noise(2, 3), "aux:b": noise(2)}, version)
    for end in range(8, len(data)):
        with pytest.raises(Malformed, match=r"truncated|damaged"):
            parse_params(data[:end])
