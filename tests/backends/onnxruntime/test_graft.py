"""Whole models, with quantized programs in the place of their segments."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tensorgraft.backends.onnxruntime.graft import export, graft, simulate, tap
from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tensorgraft.ir import reference
from tensorgraft.ir.lowering import lower
from tensorgraft.ir.passes.fusion import fuse
from tensorgraft.partition.onnx import partition
from tensorgraft.quantize.convert import quantize
from tensorgraft.quantize.precision import Precisions
from tensorgraft.quantize.recording.collect import collect
from tensorgraft.quantize.scheme import GPU, ONNXRUNTIME, TENSORRT
from tests import models
from tests.backends.onnxruntime.programs import default_session, operators
from tests.models import to_bytes
from tests.sizes import specialised


def quantized(proto, scheme, precision="int8", exclude_ops=()):
    model = clean(read(proto))
    data = models.feeds(proto, batch=32)
    calibration = collect(model, [data])
    model = specialised(model, {name: ("batch", *array.shape[1:]) for name, array in data.items()})
    parts = partition(model, min_segment_size=1, exclude_ops=exclude_ops, exclude_nodes=()).parts
    programs = {
        p: fuse(
            lower(p.nodes, p.inputs, p.outputs), side_inputs=scheme != ONNXRUNTIME, composites=scheme != GPU
        )
        for p in parts
        if p.compiled
    }
    return model, [
        (p, quantize(program, Precisions(precision), calibration, scheme)) for p, program in programs.items()
    ]


def run(host_model, inputs):
    return default_session(host_model.onnx).run(host_model.outputs, inputs)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("write", "scheme", "precision"),
    [
        (graft, ONNXRUNTIME, "int8"),
        (simulate, GPU, "int8"),
        (simulate, GPU, "bf16"),
        (export, GPU, "int8"),
        (export, GPU, "fp16"),
        (export, ONNXRUNTIME, "int8"),
        (export, TENSORRT, "int8"),
    ],
)
def test_a_resnet_agrees_with_the_layer_reference(write, scheme, precision):
    proto = models.resnet(width=16)
    model, replaced = quantized(proto, scheme, precision)
    before = to_bytes(model)
    inputs = models.feeds(proto, batch=3)
    (actual,) = run(write(model, replaced), inputs)
    assert error(actual, reference.run(replaced[0][1], [inputs["x"]])[0]) < 0.02
    assert to_bytes(model) == before


def test_a_resnet_runs_on_integer_operators_with_one_change_of_layout():
    found = operators(
        onnx.load_from_string(graft(*quantized(models.resnet(width=16), ONNXRUNTIME)).onnx).graph
    )
    assert not {"Conv", "Add", "Relu", "Max", "MaxPool"} & set(found)
    assert found.count("QLinearAdd") == 3
    assert found.count("Transpose") == 1


def test_float_segments_keep_their_nodes():
    model, replaced = quantized(models.resnet(), ONNXRUNTIME, "fp32")
    assert operators(onnx.load_from_string(graft(model, replaced).onnx).graph) == [
        n.op_type for n in model.graph
    ]


@pytest.mark.parametrize("write", [graft, simulate, export])
def test_host_nodes_and_their_bodies_read_what_segments_write(write):
    b = models.Builder()
    first = b.op("Relu", b.conv(b.input("x", ("batch", 16, 8, 8)), 16, 32, 3))
    kept = onnx.helper.make_tensor_value_info("kept", onnx.TensorProto.FLOAT, None)
    body = onnx.helper.make_graph([onnx.helper.make_node("Neg", [first], ["kept"])], "body", [], [kept])
    chosen = b.op(
        "If", b.op("Less", b.op("ReduceMin", first, keepdims=0), 9.0), then_branch=body, else_branch=body
    )
    proto = b.model(b.conv(b.op("Sin", first), 32, 16, 3), first, chosen)
    inputs = models.feeds(proto)
    outputs = run(write(*quantized(proto, ONNXRUNTIME, exclude_ops=("Sin",))), inputs)
    for actual, expected in zip(outputs, models.run(proto, inputs).values(), strict=True):
        assert error(actual, expected) < 0.05


def test_taps_give_the_real_values_of_inner_tensors():
    proto = models.resnet(width=16)
    model, replaced = quantized(proto, GPU)
    program, inputs = replaced[0][1], models.feeds(proto)
    simulation = simulate(model, replaced, list(program.tensors))
    outputs = dict(zip(simulation.outputs, run(simulation, inputs), strict=True))
    for name, stored in reference.trace(program, [inputs["x"]]).items():
        assert error(outputs[tap(name)], reference.decode(stored, program.tensors[name])) < 0.03


def test_the_symmetric_export_has_the_form_that_tensorrt_requires():
    proto = onnx.load_from_string(export(*quantized(models.resnet(width=16), TENSORRT)).onnx)
    onnx.checker.check_model(proto, full_check=True)
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    writer = {node.output[0]: node.op_type for node in proto.graph.node}
    assert {node.domain for node in proto.graph.node} == {""}
    for node in proto.graph.node:
        if node.op_type == "DequantizeLinear":
            stored, scale, zero = node.input
            assert constants[zero].dtype == np.int8 and not constants[zero].any()
            assert stored in constants or (writer[stored] == "QuantizeLinear" and constants[scale].ndim == 0)
        if node.op_type == "Conv":
            assert [writer[name] for name in node.input[:2]] == ["DequantizeLinear"] * 2
            assert constants[node.input[2]].dtype == np.float32


@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs QEMU on x86"
)
@pytest.mark.parametrize("write", [graft, simulate])
def test_products_do_not_saturate_on_a_processor_without_vnni(write, tmp_path):
    b = models.Builder()
    x = b.input("x", ("batch", 32, 8, 8))
    y = b.op("Conv", b.op("Sigmoid", x), np.ones((32, 32, 3, 3), np.float32))
    proto = b.model(b.op("Conv", y, np.ones((128, 32, 1, 1), np.float32)))
    (tmp_path / "model.onnx").write_bytes(write(*quantized(proto, ONNXRUNTIME)).onnx)
    inputs = models.feeds(proto)
    np.save(tmp_path / "x.npy", inputs["x"])
    script = (
        "import numpy, onnxruntime;"
        "session = onnxruntime.InferenceSession('model.onnx', providers=['CPUExecutionProvider']);"
        "numpy.save('y.npy', session.run(None, {'x': numpy.load('x.npy')})[0])"
    )
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script], cwd=tmp_path, check=True)
    (expected,) = models.run(proto, inputs).values()
    assert error(np.load(tmp_path / "y.npy"), expected) < 0.02
