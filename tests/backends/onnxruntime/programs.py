"""Hand-made programs, and ways to run them as ONNX."""

import numpy as np
import onnx
import onnx_ir as ir

from tensorgraft.backends.onnxruntime.integer import IntegerWriter
from tensorgraft.backends.onnxruntime.nodes import Nodes
from tensorgraft.backends.onnxruntime.qdq import QdqWriter
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.opset import CONTRIB
from tensorgraft.graph.shapes import to_shape
from tensorgraft.ir import reference
from tensorgraft.ir.batch import with_first_axes
from tensorgraft.ir.expression import RESULT, Load
from tensorgraft.ir.layer import Conv, Pointwise, Pool, Window
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, INT8, Encoding, Origin, Tensor
from tensorgraft.shapes.dim import BATCH, Scope
from tests.sizes import at_batch

POINT = Window()


def encoding(channels, kind, scale=0.03, zero=-20):
    """`kind` says what varies with the channel: "nothing", "scale" or "both"."""
    wave = np.sin(np.arange(channels) * 2.1)
    scales = scale * (1 + 0.4 * wave * (kind != "nothing"))
    zeros = zero + np.rint(30 * wave) * (kind == "both")
    return Encoding(scales.astype(np.float32), zeros.astype(np.int32))


class Builder:
    """Builds a batched program. A `kind` is one of `encoding`'s, or a float type."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.tensors, self.layers, self.inputs = {}, [], []

    def tensor(self, shape, kind, **options):
        name = f"t{len(self.tensors)}"
        coded = encoding(shape[-1], kind, **options) if isinstance(kind, str) else None
        self.tensors[name] = Tensor(
            tuple(shape), INT8 if coded else kind, Origin(name, len(shape) - 1), coded
        )
        return name

    def layer(self, cls, shape, stored_as, fields, **options):
        output = self.tensor(shape, stored_as, **options)
        self.layers.append(cls(nodes=(output,), output=output, **fields))
        return output

    def input(self, shape, kind, **options):
        self.inputs.append(self.tensor(shape, FLOAT32))
        return self.pointwise(Load(self.inputs[-1]), shape, kind, **options)

    def pointwise(self, epilogue, shape, kind, **options):
        return self.layer(Pointwise, shape, kind, {"epilogue": epilogue}, **options)

    def conv(self, x, filters, kind, window=POINT, groups=1, epilogue=RESULT, bias=0.3, **options):
        source = self.tensors[x]
        shape = (filters, *window.size, source.channels // groups)
        gain = np.prod(shape[1:]) ** -0.5
        if source.encoding:
            weight = self.random.integers(-127, 128, shape, np.int8)
            scale = (self.random.uniform(0.5, 1, filters) * gain * 0.03 / 64).astype(np.float32)
        else:
            weight, scale = self.random.normal(0, gain, shape).astype(source.dtype), None
        biases = self.random.normal(0, bias, filters).astype(np.float32)
        fields = {"input": x, "weight": weight, "scale": scale, "bias": biases, "groups": groups}
        fields |= {"window": window, "epilogue": epilogue}
        return self.layer(Conv, (*self._steps(x, window), filters), kind, fields, **options)

    def pool(self, x, pooling, kind, window, ceil=False, count_padding=False, **options):
        shape = (*self._steps(x, window, ceil), self.tensors[x].channels)
        fields = {"input": x, "kind": pooling, "window": window, "count_padding": count_padding}
        return self.layer(Pool, shape, kind, fields, **options)

    def _steps(self, x, w, ceil=False):
        source = self.tensors[x]
        extent = (np.array(w.size) - 1) * w.dilation + 1
        room = (np.array(source.image[1:3]) + w.before + w.after - extent) / w.stride
        height, width = (int(steps) + 1 for steps in (np.ceil if ceil else np.floor)(room))
        return (source.shape[0], *(height, width)[4 - len(source.shape) :])

    def program(self, last):
        """The program, whose output is `last` in float32."""
        output = self.pointwise(Load(last), self.tensors[last].shape, FLOAT32)
        batch = Scope().symbol(
            BATCH, source=(self.inputs[0] if self.tensors[self.inputs[0]].shape[0] == 1 else "samples", 0)
        )
        return with_first_axes(
            Program(self.tensors, tuple(self.layers), tuple(self.inputs), (output,)), 1, batch
        )


def written(program, flavour):
    opsets = {"": 13 if flavour is not IntegerWriter else 21, CONTRIB: 1}
    inputs = {
        name: ir.val(name, ir.DataType.FLOAT, to_shape(program.tensors[name].shape))
        for name in program.inputs
    }
    idle = ir.node(
        "Identity", [inputs[program.inputs[0]]], outputs=[ir.val("idle")]
    )  # sizes go before a node
    samples = ir.val("samples", ir.DataType.FLOAT, ["batch"])
    graph = ir.Graph(
        [*inputs.values(), *[samples] * _has_several_rows(program)],
        [],
        nodes=[idle],
        opset_imports=opsets,
        name="test",
    )
    emit = Nodes(Editor(graph), opsets[""], contrib=flavour is not QdqWriter)
    graph.outputs.extend(flavour(emit, program, inputs).write().values())
    graph.extend(emit.nodes)
    for value in emit.initializers:
        graph.register_initializer(value)
    return ir.to_proto(ir.Model(graph, ir_version=10))


def _has_several_rows(program):
    """Whether the first input has several rows for each sample, so that another has to tell the batch."""
    return at_batch(program.tensors[program.inputs[0]].shape)[0] > 1


def feeding(program, inputs, batch):
    samples = {"samples": np.zeros(batch, np.float32)} if _has_several_rows(program) else {}
    return dict(zip(program.inputs, inputs, strict=True)) | samples


def default_session(data):
    import onnxruntime  # only after tensorgraft, which turns its telemetry off

    return onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])


def operators(graph: onnx.GraphProto):
    found = [node.op_type for node in graph.node]
    return found + [
        op for node in graph.node for a in node.attribute if a.name == "then_branch" for op in operators(a.g)
    ]


def assert_matches_reference(program, flavour, batch=3):
    """The last tensor is within a step of the reference's, and mostly equal to it."""
    random = np.random.default_rng(1)
    shapes = (program.tensors[name].shape for name in program.inputs)
    inputs = [random.normal(size=at_batch(shape, batch)).astype(np.float32) for shape in shapes]
    session = default_session(written(program, flavour).SerializeToString())
    (actual,) = session.run(None, feeding(program, inputs, batch))
    (expected,) = reference.run(program, inputs)
    assert actual.shape == expected.shape
    last = program.tensors[program.layers[-2].output]
    if last.encoding is None:
        tolerance = {4: 1e-4, 2: 2**-7}[last.dtype.itemsize]
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-4)
    else:
        steps = abs(actual - expected) / last.encoding.scale
        assert steps.max() < 1.01
        assert steps.mean() < 0.2
