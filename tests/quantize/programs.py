"""From a small ONNX model to its quantized program, and how far that strays from ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
import onnx

from tensorgraft.frontends.onnx import read
from tensorgraft.graph.clean import clean
from tensorgraft.graph.signature import signature
from tensorgraft.ir import reference
from tensorgraft.ir.layer import Conv
from tensorgraft.ir.lowering import lower
from tensorgraft.ir.passes.fusion import fuse
from tensorgraft.ir.program import Program
from tensorgraft.quantize import convert
from tensorgraft.quantize.precision import Precisions
from tensorgraft.quantize.recording.collect import collect
from tensorgraft.quantize.scheme import GPU, ONNXRUNTIME
from tests import models
from tests.sizes import specialised


def cleaned(proto):
    return clean(read(proto))


def calibrate(proto, data=None):
    return collect(cleaned(proto), [models.feeds(proto, batch=64) if data is None else data])


@dataclass
class Quantized:
    proto: onnx.ModelProto
    program: Program

    def layer(self, node):
        return next(layer for layer in self.program.layers if node in layer.nodes)

    def input_of(self, node):
        return self.program.tensors[self.layer(node).input]

    def output_of(self, node):
        return self.program.tensors[self.layer(node).output]

    def weight_types(self):
        convs = [layer for layer in self.program.layers if isinstance(layer, Conv)]
        assert all(conv.weight.dtype == self.program.tensors[conv.input].dtype for conv in convs)
        return [conv.weight.dtype.name for conv in convs]

    def run(self, data):
        return reference.run(self.program, [data[name] for name in self.program.inputs])

    def error(self, data=None):
        """The largest relative error of an output, on data that calibration has not seen."""
        data = models.feeds(self.proto, batch=8, seed=1) if data is None else data
        expected = models.run(self.proto, data)
        pairs = zip(self.run(data), (expected[name] for name in self.program.outputs), strict=True)
        return max(np.linalg.norm(found - want) / np.linalg.norm(want) for found, want in pairs)


def quantize(proto, scheme=GPU, default="int8", *, overrides=None, data=None, scales=None, method="auto"):
    model = cleaned(proto)
    model = specialised(model, {spec.name: spec.shape for spec in signature(model)[0]})
    graph = model.graph
    program = fuse(
        lower(list(graph), list(graph.inputs), list(graph.outputs)),
        side_inputs=scheme != ONNXRUNTIME,
        composites=scheme != GPU,
    )
    if scales is None and default == "int8":
        scales = calibrate(proto, data)
    precisions = Precisions(default, overrides or {})
    return Quantized(proto, convert.quantize(program, precisions, scales, scheme, method))
