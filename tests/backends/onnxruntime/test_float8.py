import numpy as np

from tensorgraft.backends.onnxruntime.simulator import Simulator
from tensorgraft.ir.expression import Load
from tensorgraft.ir.layer import Pointwise
from tensorgraft.ir.tensor import FLOAT8, FLOAT32, Encoding, Tensor
from tests.backends.onnxruntime.programs import Builder, default_session, written


def test_the_simulation_rounds_to_fp8_as_ml_dtypes_does():
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = every_half[~np.isnan(every_half)]
    values = np.concatenate([values, np.nextafter(values, 0), np.nextafter(values, np.inf)])[:, None]
    b = Builder()
    x = b.input((1, 1), FLOAT32)
    b.tensors["y"] = Tensor((1, 1), FLOAT8, None, Encoding(np.float32([1]), np.int32([0])))
    b.layers.append(Pointwise(nodes=(), output="y", epilogue=Load(x)))
    session = default_session(written(b.program("y"), Simulator).SerializeToString())
    (actual,) = session.run(None, {b.inputs[0]: values})
    np.testing.assert_array_equal(actual, values.clip(-448, 448).astype(FLOAT8).astype(np.float32))
