"""Lowers whole test models, and checks the programs against unoptimised ONNX Runtime."""

import math

import numpy as np
import onnx
import onnx_ir as ir

from tensorgraft.backends.registry import backend_for
from tensorgraft.compiler.building.options import Options
from tensorgraft.compiler.building.outline import outline
from tensorgraft.graph.clean import clean
from tensorgraft.graph.shapes import batch_dim
from tensorgraft.ir import reference
from tensorgraft.ir.expression import Constant, Load, Result, walk
from tensorgraft.ir.layer import Concat, Copy, MatMul, Pointwise, Reduce, Resample
from tensorgraft.ir.lowering import lower, refusal
from tensorgraft.ir.passes.fusion import fuse
from tests import models


def started(shape, opset=22, dtype=np.float32):
    b = models.Builder(opset=opset)
    return b, b.input("x", shape, dtype)


def every_value(model, feeds):
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=n) for node in model.graph.node for n in node.output)
    return feeds | models.run(exposed, feeds)


def annotated(model):
    """The graph, with the shapes and types that ONNX Runtime finds at two batch sizes."""
    one, two = (every_value(model, models.feeds(model, batch)) for batch in (1, 2))
    graph = ir.from_proto(model).graph
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        sizes = zip(one[value.name].shape, two[value.name].shape, strict=True)
        value.shape = ir.Shape([small if small == large else batch_dim(small) for small, large in sizes])
        value.dtype = ir.DataType.from_numpy(one[value.name].dtype)
    return graph


def lowered(model):
    graph = annotated(model)
    assert {node.name: reason for node in graph if (reason := refusal(node))} == {}
    return lower(list(graph), list(graph.inputs), list(graph.outputs))


def checked(model, *, side_inputs=True, tolerance=2e-5):
    """The fused program, once it and the unfused one have proved sound."""
    feeds = models.feeds(model, batch=3)
    expected = every_value(model, feeds)
    program = lowered(model)
    fused = fuse(program, side_inputs=side_inputs, composites=not side_inputs)
    for candidate in (program, fused):
        assert_well_formed(candidate)
        stored = reference.trace(candidate, list(feeds.values()))
        for output in model.graph.output:
            assert_close(stored[output.name], expected[output.name], tolerance)
        for name, tensor in candidate.tensors.items():
            if tensor.origin is None:
                continue
            origin = np.moveaxis(expected[tensor.origin.value], tensor.origin.axis, -1)
            assert tensor.origin.axis >= 0
            if stored[name].size == origin.size:  # or tokens that nothing reads were dropped
                assert_close(channel_contents(stored[name]), channel_contents(origin), tolerance)
    return fused


def outlined(model, feeds):
    shapes = {name: array.shape for name, array in feeds.items()}
    return outline(clean(ir.from_proto(model)), Options(), backend_for("sm_90"), shapes)


def whole(model, feeds, tolerance=2e-5):
    """The model as one program, by the compiler's own path, once that has matched ONNX Runtime."""
    cut = outlined(model, feeds)
    assert cut.partition.fallbacks == ()
    ((_, program),) = cut.segments
    assert_well_formed(program)
    stored = reference.trace(program, [feeds[name] for name in program.inputs])
    for name, expected in models.run(model, feeds).items():
        assert_close(stored[name], expected, tolerance)
    return program


def channel_contents(array):
    return np.sort(array.reshape(-1, array.shape[-1]), axis=0)


def assert_close(actual, expected, tolerance):
    size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual * 1, expected * 1, rtol=0, atol=tolerance * size, strict=True)


def assert_well_formed(program):
    """The promises in the docstrings of Program, Tensor, the layers and the expressions."""
    written = set(program.inputs)
    assert written.isdisjoint(program.outputs)
    for layer in program.layers:
        assert set(layer.reads) <= written
        assert layer.output not in written
        written.add(layer.output)
        shape = program.tensors[layer.output].shape
        assert len(shape) >= 1 + program.batched
        assert_fits(program, layer.epilogue, shape, has_result=not isinstance(layer, Pointwise))
        match layer:
            case Copy():
                assert math.prod(program.tensors[layer.input].shape) == math.prod(shape)
                assert layer.order[0] == 0 or not program.batched
            case Resample():
                assert len(layer.axes) == len(shape) == len(program.tensors[layer.input].shape)
                assert layer.axes[0] is None or not program.batched
            case Concat():
                assert isinstance(layer.epilogue, Result)
                assert layer.axis >= program.batched
            case Reduce():
                assert_fits(program, layer.operand, layer.shape, has_result=False)
                over_channels = layer.axes.stop == len(layer.shape)
                assert layer.axes.start >= (len(layer.shape) - 1 if over_channels else program.batched)
                assert shape[-1] == (1 if over_channels else layer.shape[-1])
            case MatMul():
                assert {program.tensors[name].shape[:-2] for name in (layer.left, layer.right)} == {
                    shape[:-2]
                }
    assert written == set(program.tensors) >= set(program.outputs)


def assert_fits(program, expression, shape, has_result):
    for node in walk(expression):
        assert has_result or not isinstance(node, Result)
        if isinstance(node, Load):
            loaded = program.tensors[node.tensor].shape
            assert broadcasts(loaded, shape)
            assert loaded[0] == shape[0] or not program.batched
        if isinstance(node, Constant):
            assert node.value.dtype == np.float32
            assert node.value.shape in ((), shape[-1:]) or broadcasts(node.value.shape, shape)


def broadcasts(small, large):
    return len(small) == len(large) and np.broadcast_shapes(small, large) == large


def kinds(program):
    return [type(layer).__name__ for layer in program.layers]


def real_copies(program):
    """The copies that reorder elements."""
    return [x for x in program.layers if isinstance(x, Copy) and list(x.order) != sorted(x.order)]
