"""Every kind of layer, in every way of writing it, against its reference meaning."""

import numpy as np
import onnx
import pytest

from tensorgraft.backends.onnxruntime.graft import export, graft, simulate
from tensorgraft.ir import reference
from tensorgraft.quantize.scheme import GPU, ONNXRUNTIME, TENSORRT
from tests import models
from tests.backends.onnxruntime.programs import default_session, operators
from tests.backends.onnxruntime.test_graft import quantized
from tests.ir.checks import started
from tests.random_graphs import random_model


def assert_written_rightly(proto, scheme, write):
    model, replaced = quantized(proto, scheme)
    written, values = write(model, replaced), models.feeds(proto, batch=32)
    if write is export:  # from opset 21, ONNX Runtime's optimiser breaks int8 Q/DQ beside a Reshape
        found = models.run(written.onnx, values).values()
    else:
        found = default_session(written.onnx).run(written.outputs, values)
    for _, program in replaced:
        results = reference.run(program, [values[name] for name in program.inputs])
        values |= zip(program.outputs, results, strict=True)
    for name, actual in zip(written.outputs, found, strict=True):
        # A value halfway between two steps may round either way, and a few such reach the output.
        assert np.linalg.norm(actual - values[name]) <= 0.02 * np.linalg.norm(values[name]) + 1e-4
    return onnx.load_from_string(written.onnx).graph


@pytest.mark.parametrize(("scheme", "write"), [(ONNXRUNTIME, graft), (GPU, simulate), (TENSORRT, export)])
@pytest.mark.parametrize("seed", range(1, 40, 2))
def test_a_random_quantized_graph_computes_what_its_program_means(seed, scheme, write):
    assert_written_rightly(random_model(seed), scheme, write)


@pytest.mark.parametrize(
    ("size", "attributes"),
    [(2, {}), (4, {"pads": [1] * 4}), (3, {"pads": [1] * 4, "output_padding": [1, 0]}), (1, {})],
)
def test_a_decoder_stays_in_integers(size, attributes):
    b, x = started(("batch", 4, 6, 6))
    x = b.op("Relu", b.conv(x, 4, 8, 3))
    kept, changed = b.op("Split", x, [4, 4], axis=1, outputs=2)
    x = b.op("Concat", kept, b.conv(changed, 4, 4, 3), x, axis=1)
    x = b.op("Pad", b.op("Resize", x, "", [1.0, 1.0, 2.0, 2.0]), [1, 1], "", [3], mode="reflect")
    x = b.op("ConvTranspose", x, b.weight(16, 8, size, size), b.weight(8), strides=[2, 2], **attributes)
    found = operators(assert_written_rightly(b.model(b.conv(x, 8, 2)), ONNXRUNTIME, graft))
    assert found.count("QuantizeLinear") == 1
    assert not {"Conv", "ConvTranspose", "DequantizeLinear"} & set(found)


def test_softmax_normalisation_and_interpolation_keep_their_own_operators():
    b, x = started(("batch", 4, 6, 6))
    grouped = b.op("Reshape", b.conv(x, 4, 8, 3), [0, 2, -1])
    x = b.op("Reshape", b.op("InstanceNormalization", grouped, b.weight(2), b.weight(2)), [0, 8, 6, 6])
    x = b.op("Resize", b.conv(x, 8, 4), "", [1.0, 1.0, 2.0, 2.0], mode="linear")
    found = operators(assert_written_rightly(b.model(b.op("Softmax", x, axis=1)), ONNXRUNTIME, graft))
    assert {"InstanceNormalization", "Resize", "Softmax"} <= set(found)
    assert found.count("ReduceSum") == 1  # which tests the input for NaN
