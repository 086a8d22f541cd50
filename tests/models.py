"""Small seeded ONNX models, and unoptimised ONNX Runtime to say what they compute."""

import math
import os

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper


def to_bytes(model):
    """A model of onnx-ir as one message."""
    return ir.serde.serialize_model(model).SerializeToString(deterministic=True)


class Builder:
    """Builds a model a node at a time. Values are passed around by name.

    b = Builder()
    x = b.input("x", ("batch", 3, 8, 8))
    model = b.model(b.op("Relu", b.conv(x, 3, 16, kernel=3)))
    """

    def __init__(self, seed=0, opset=18):
        self.random = np.random.default_rng(seed)
        self.opsets = {"": opset}
        self.inputs, self.nodes, self.initializers = [], [], []

    def input(self, name, shape, dtype=np.float32):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value):
        """An initializer. Python floats become float32, and Python integers int64."""
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, f"constant{len(self.initializers)}"))
        return self.initializers[-1].name

    def weight(self, *shape, scale=1.0, dtype=np.float32):
        return self.constant(np.asarray(self.random.normal(0, scale, shape), dtype))

    def op(self, op_type, *inputs, name=None, outputs=1, domain="", **attributes):
        """Adds a node. An input that is not a name becomes a constant; "" leaves one out.

        `outputs` is a count or a list of names.
        """
        name = f"{op_type.lower()}{len(self.nodes)}" if name is None else name
        if isinstance(outputs, int):
            outputs = [f"{op_type.lower()}{len(self.nodes)}_out{index}" for index in range(outputs)]
        inputs = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.opsets.setdefault(domain, 1)
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0] if len(outputs) == 1 else outputs

    def conv(self, x, channels, filters, kernel=1, stride=1, *, group=1, bias=True, **attributes):
        """A convolution, 2-D unless `kernel` is a tuple. The default padding keeps the size at stride 1."""
        kernel = (kernel, kernel) if isinstance(kernel, int) else kernel
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
        attributes.setdefault("strides", [stride] * len(kernel))
        shape = (filters, channels // group, *kernel)
        weights = [self.weight(*shape, scale=math.sqrt(2 / math.prod(shape[1:])))]
        weights += [self.weight(filters, scale=0.1)] if bias else []
        return self.op("Conv", x, *weights, group=group, kernel_shape=kernel, **attributes)

    def batchnorm(self, x, channels, **attributes):
        gamma, variance = self.random.uniform(0.5, 1.5, (2, channels)).astype(np.float32)
        beta, mean = self.random.normal(0, 0.1, (2, channels)).astype(np.float32)
        return self.op("BatchNormalization", x, gamma, beta, mean, variance, **attributes)

    def gemm(self, x, channels, filters, **attributes):
        weight = self.weight(filters, channels, scale=channels**-0.5)
        return self.op("Gemm", x, weight, self.weight(filters, scale=0.1), transB=1, **attributes)

    def model(self, *outputs):
        """The model. An output whose type cannot be inferred is declared float32."""
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, declared, self.initializers)
        opsets = [helper.make_opsetid(*opset) for opset in self.opsets.items()]
        model = onnx.shape_inference.infer_shapes(
            helper.make_model(graph, opset_imports=opsets, ir_version=10)
        )
        given = {value.name: value.type for value in model.graph.input}
        given |= {t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in self.initializers}
        unknown = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
        for output in model.graph.output:
            if not output.type.WhichOneof("value"):
                output.type.CopyFrom(given.get(output.name, unknown))
        del model.graph.value_info[:]
        return model


def resnet(batch="batch", size=32, width=8, classes=10, seed=0, opset=18):
    """A stem, a max pool, three bottleneck blocks and a classifier, from "x" to "logits"."""
    b = Builder(seed, opset)

    def unit(x, channels, filters, kernel=1, stride=1):
        return b.batchnorm(b.conv(x, channels, filters, kernel, stride, bias=False), filters)

    x = b.op("Relu", unit(b.input("x", (batch, 3, size, size)), 3, width, 7, 2))
    x = b.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = width
    for inner, stride in ((width, 1), (width, 1), (2 * width, 2)):
        y = b.op("Relu", unit(x, channels, inner))
        y = b.op("Relu", unit(y, inner, inner, 3, stride))
        y = unit(y, inner, 4 * inner)
        shortcut = x if channels == 4 * inner else unit(x, channels, 4 * inner, 1, stride)
        x, channels = b.op("Relu", b.op("Add", y, shortcut)), 4 * inner
    x = b.op("Flatten", b.op("GlobalAveragePool", x))
    return b.model(b.gemm(x, channels, classes, outputs=["logits"]))


def feeds(model, batch=2, seed=0, free=8):
    """Normal noise for each input. A free first dimension is `batch`, and any other free one is `free`."""
    random = np.random.default_rng(seed)
    constants = {tensor.name for tensor in model.graph.initializer}
    arrays = {}
    for value in model.graph.input:
        if value.name not in constants:
            tensor = value.type.tensor_type
            sizes = [dim.dim_value for dim in tensor.shape.dim]
            shape = [size if size > 0 else free if axis else batch for axis, size in enumerate(sizes)]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            arrays[value.name] = np.asarray(random.normal(size=shape)).astype(dtype)
    return arrays


def run(model, inputs, log_level=3):
    """The outputs by name, of a ModelProto or its bytes, from ONNX Runtime with every optimisation off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = log_level
    data = model if isinstance(model, bytes) else model.SerializeToString()
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))
