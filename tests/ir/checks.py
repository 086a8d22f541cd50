"""Lowers whole test models, and checks the programs against unoptimised ONNX Runtime."""

import numpy as np
import onnx
import onnx_ir as ir

from tensorgraft.backends.registry import backend_for
from tensorgraft.compiler.building.options import Options
from tensorgraft.compiler.building.outline import outline
from tensorgraft.graph.clean import clean
from tensorgraft.graph.shapes import to_shape
from tensorgraft.ir import reference
from tensorgraft.ir.layer import Copy
from tensorgraft.ir.lowering import lower, refusal
from tensorgraft.ir.passes.fusion import fuse
from tensorgraft.ir.verify import verified
from tests import models
from tests.sizes import free_batch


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
    graph, batch = ir.from_proto(model).graph, free_batch()
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        sizes = zip(one[value.name].shape, two[value.name].shape, strict=True)
        value.shape = to_shape([small if small == large else small * batch for small, large in sizes])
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


def outlined(model, feeds, **options):
    shapes = {name: array.shape for name, array in feeds.items()}
    return outline(clean(ir.from_proto(model)), Options(**options), backend_for("sm_90"), shapes)


def whole(model, feeds, tolerance=2e-5, **options):
    """The model as one program, by the compiler's own path, once that has matched ONNX Runtime."""
    cut = outlined(model, feeds, **options)
    assert cut.partition.fallbacks == ()
    ((_, program),) = cut.segments
    sizes = cut.inputs.served().symbols({name: array.shape for name, array in feeds.items()})
    assert_well_formed(program)
    stored = reference.trace(program, [feeds[name] for name in program.inputs], sizes)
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
    verified(program, "the test")
    assert {*program.inputs, *program.writer} == set(program.tensors)


def kinds(program):
    return [type(layer).__name__ for layer in program.layers]


def real_copies(program):
    """The copies that reorder elements."""
    return [x for x in program.layers if isinstance(x, Copy) and list(x.order) != sorted(x.order)]
