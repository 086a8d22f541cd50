import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tensorgraft.errors import InputError
from tensorgraft.runtime.inputs import host_inputs
from tensorgraft.runtime.variant import Spec

SPECS = Spec("image", ("batch", 3, 4, "width"), "float32"), Spec("ids", ("batch",), "int32")
IMAGE, IDS = np.ones((2, 3, 4, 5), np.float32), np.int32([1, 2])


def test_inputs_come_back_by_name_in_the_models_order_without_a_copy():
    values = host_inputs({"ids": IDS, "image": IMAGE}, SPECS)
    assert list(values) == ["image", "ids"]
    assert values["image"] is IMAGE


def test_values_convert_within_their_kind():
    values = host_inputs((np.full(IMAGE.shape, -np.inf), [1, 2]), SPECS)
    assert_array_equal(values["image"], IMAGE * -np.inf, strict=True)
    assert_array_equal(values["ids"], IDS, strict=True)


def test_strings_and_sequences_pass_to_the_host():
    specs = Spec("words", ("n",), "object"), Spec("sequence", None, "object")
    values = host_inputs((["a", "bc"], [IDS, IMAGE]), specs)
    assert_array_equal(values["words"], np.array(["a", "bc"], object), strict=True)
    assert values["sequence"][1] is IMAGE


def test_unnamed_first_dimensions_may_differ():
    host_inputs((IDS, IDS[:1]), (Spec("a", ("?",), "int32"), Spec("b", ("?",), "int32")))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"img": IMAGE, "ids": IDS}, "no input 'img'. The model's inputs are: 'image', 'ids'"),
        ({"image": IMAGE}, "No array was given for input 'ids'"),
        (IMAGE, "Got 1 input array; the model has 2"),
        ((IMAGE[0], IDS), r"shape \(3, 4, 5\); the model expects \(batch, 3, 4, width\).\nThe batch axis"),
        ((IMAGE.transpose(0, 2, 3, 1), IDS), r"channels look to be last: transpose with \(0, 3, 1, 2\)"),
        ((IMAGE, IDS[:1]), "'ids' has a batch of 1 and input 'image' a batch of 2"),
        ((IMAGE.astype(np.uint8), IDS), "'image' has type uint8; the model expects float32"),
        ((IMAGE, [1.5, 2]), "'ids' has type float64; the model expects int32"),
        ((IMAGE, [1, 2**40]), "int64 values that do not fit the model's int32"),
        ((np.full(IMAGE.shape, 1e300), IDS), "float64 values that do not fit"),
        ((None, IDS), "'image' is a NoneType"),
        ((IMAGE, [[1], [2, 3]]), "'ids' is not an array"),
    ],
)
def test_a_bad_batch_is_refused_with_its_cause(batch, message):
    with pytest.raises(InputError, match=message):
        host_inputs(batch, SPECS)
