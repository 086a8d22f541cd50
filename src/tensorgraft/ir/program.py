"""A segment as the backends see it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tensorgraft.ir.layer import Attention, Conv, Layer, MatMul, Recurrent
from tensorgraft.ir.tensor import Tensor
from tensorgraft.shapes.dim import Dim, Dims, per_sample, product


@dataclass(frozen=True, eq=False)
class Program:
    """Layers in running order, each writing a tensor of its own.

    Inputs and outputs are ONNX values: they have that value's name, shape, axis order and type. Layers may
    read an output. No tensor is both an input and an output, and none is empty. Tensors may also be
    bool, any integer or float64; what float32 would not hold exactly is read by `Indexed` layers.
    """

    tensors: Mapping[str, Tensor]
    layers: tuple[Layer, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tf32: bool = False  # whether float32 convolutions may round their operands to TF32
    scalars: frozenset[str] = frozenset()  # the inputs and outputs of rank 0, whose tensors have shape (1,)

    def port_shape(self, name: str) -> Dims:
        """The shape of an input or output, as the model has it."""
        return () if name in self.scalars else self.tensors[name].shape

    @cached_property
    def readers(self) -> Mapping[str, list[Layer]]:
        readers: dict[str, list[Layer]] = {name: [] for name in self.tensors}
        for layer in self.layers:
            for name in layer.reads:
                readers[name].append(layer)
        return readers

    @cached_property
    def writer(self) -> Mapping[str, Layer]:
        return {layer.output: layer for layer in self.layers}

    def macs(self, layer: Layer) -> int:
        """The layer's multiply-accumulates at batch 1, with other free sizes as in the example."""
        return per_sample(self.symbolic_macs(layer))

    def symbolic_macs(self, layer: Layer) -> Dim:
        output = self.tensors[layer.output]
        if isinstance(layer, MatMul):
            return product(output.shape) * self.tensors[layer.left].channels
        if isinstance(layer, Attention):
            key = self.tensors[layer.key]
            return output.rows * key.shape[1] * (key.channels * layer.group + output.channels)
        if isinstance(layer, Recurrent):
            return self.tensors[layer.input].rows * layer.weight.size
        if isinstance(layer, Conv):
            return output.rows * layer.weight.size // math.prod(layer.window.spread)
        return 0
