import tracemalloc
from unittest import mock

import numpy as np
import pytest

from tensorgraft.errors import CalibrationError, FileError
from tensorgraft.quantize.data.batches import batches
from tensorgraft.runtime.variant import Spec

X = np.random.default_rng(0).normal(size=(21, 3, 32, 40)).astype(np.float32)
LABELS = np.arange(21)
ONE = [Spec("x", ("batch", 3, 32, 40), "float32")]
TWO = [*ONE, Spec("mask", ("batch",), "int64")]


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Dataset:
    """Its length is all that says where it ends."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return dict(enumerate(X))[index], 0


def joined(source, inputs=ONE, name="x"):
    return np.concatenate([batch[name] for batch in batches(source, inputs)])


def reusing_a_buffer():
    buffer = np.empty_like(X[:3])
    for piece in np.split(X, 7):
        buffer[:] = piece
        yield buffer


FORMS = {
    "array": lambda: X,
    "float64": lambda: X.astype(np.float64),
    "dict with labels": lambda: {"x": X, "label": LABELS},
    "samples and labels": lambda: (X, LABELS),
    "short last batch": lambda: [X[:16], X[16:]],
    "generator": reusing_a_buffer,
    "loader": lambda: ([X[i : i + 4], LABELS[i : i + 4]] for i in range(0, 21, 4)),
    "dataset": lambda: zip(X, range(21), strict=True),
    "dataset with a length": Dataset,
    "dict and label": lambda: [({"x": X}, LABELS)],
    "dlpack": lambda: [[OnlyDlpack(X), OnlyDlpack(LABELS)]],
    "single samples": lambda: list(X),
    "batches as lists": lambda: [list(X[:10]), list(X[10:])],
    "nested lists": lambda: [X[:2].tolist(), X[2:].tolist()],
    "nested lists and labels": lambda: [[X.tolist(), LABELS.tolist()]],
    "uncollated dicts": lambda: [[{"x": x, "label": 0} for x in part] for part in (X[:2], X[2:])],
    "uncollated pairs": lambda: [list(zip(X, LABELS, strict=True))],
    "dicts of inputs and of labels": lambda: [[{"x": X}, {"label": LABELS}]],
    "stacked batches": lambda: X.reshape(7, 3, *X.shape[1:]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form):
    np.testing.assert_array_equal(joined(FORMS[form]()), X, strict=True)


@pytest.mark.parametrize("source", [(X, LABELS), [(X, LABELS, "extra")], [{"mask": LABELS, "x": X}]])
def test_several_inputs_go_by_position_or_by_name(source):
    np.testing.assert_array_equal(joined(source, TWO, "mask"), LABELS)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npy", lambda path: np.save(path, X)),
        ("a.npy", lambda path: np.save(path, np.asfortranarray(X.astype(">f8")))),
        ("a.npz", lambda path: np.savez(path, X, LABELS)),
        ("a.npz", lambda path: np.savez(path, images=X)),
        ("a.npz", lambda path: np.savez(path, X, target=X + 1)),
        ("a.npz", lambda path: np.savez_compressed(path, labels=LABELS, x=X)),
    ],
)
def test_numpy_files_are_read(tmp_path, name, write):
    write(tmp_path / name)
    np.testing.assert_array_equal(joined(str(tmp_path / name)), X)


def test_arrays_with_no_name_go_to_the_inputs_that_no_name_claims(tmp_path):
    inputs = [Spec(name, ("batch",), "int64") for name in ("ids", "mask")]
    np.savez(tmp_path / "a.npz", LABELS, mask=LABELS % 2)
    np.testing.assert_array_equal(joined(tmp_path / "a.npz", inputs, "ids"), LABELS)


def test_a_column_major_file_is_read_once(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(X))
    with mock.patch("numpy.lib.format.read_array", wraps=np.lib.format.read_array) as read:
        np.testing.assert_array_equal(joined(tmp_path / "a.npy"), X)
    assert read.call_count == 1


def test_a_model_with_no_inputs_refuses_data():
    with pytest.raises(CalibrationError, match="the model has 0"):
        joined(X, [])


def test_a_folder_of_arrays_is_read_in_order_without_its_strays(tmp_path):
    for index, sample in enumerate(X):
        np.save(tmp_path / f"{index:02}.npy", sample)
    for stray in ("notes.txt", "._00.npy", "preview.png"):
        (tmp_path / stray).write_text("stray")
    np.testing.assert_array_equal(joined(tmp_path), X)


def test_a_large_file_is_never_in_memory_at_once(tmp_path):
    np.savez(tmp_path / "a.npz", x=X.repeat(40, 0))
    tracemalloc.start()
    assert sum(len(batch["x"]) for batch in batches(tmp_path / "a.npz", ONE)) == 840
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * X.nbytes


def test_a_fixed_batch_is_filled_with_real_samples():
    found = list(batches([X[:3], X[3:]], [Spec("x", (6, 3, 32, 40), "float32")]))
    assert [len(batch["x"]) for batch in found] == [6] * 4
    np.testing.assert_array_equal(np.vstack([batch["x"] for batch in found]), np.vstack([X, X[18:]]))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "empty"),
        (X[:0], "empty"),
        ([X, X * np.nan], "batch 1: Input 'x' holds NaN"),
        (X + np.inf, "an infinity"),
        ({"image": X}, "no input 'image'"),
        (X.transpose(0, 2, 3, 1), "channels look to be last"),
        (X.astype(np.uint8), "type uint8"),
        ([None], "not an array"),
        (reusing_a_buffer, "Call it"),
        ("no/such/folder", "does not exist"),
    ],
)
def test_bad_data_gets_a_message(source, message):
    with pytest.raises(CalibrationError, match=message):
        joined(source)


def test_a_folder_with_no_data_gets_a_message(tmp_path):
    with pytest.raises(CalibrationError, match="no images"):
        joined(tmp_path)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_a_truncated_file_is_refused(tmp_path, name):
    (np.save if name == "a.npy" else np.savez)(tmp_path / name, X)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    with pytest.raises(FileError, match=f"{name}' is truncated"):
        joined(tmp_path / name)


def test_pickled_objects_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", X[:2].astype(object))
    with pytest.raises(FileError, match="plain numbers"):
        joined(tmp_path / "a.npy")
