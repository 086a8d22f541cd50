"""A timm ResNet with bottleneck blocks as ONNX, so that the demo needs no PyTorch to export it."""

from collections.abc import Mapping
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper


def to_onnx(weights: Mapping[str, NDArray[Any]]) -> onnx.ModelProto:
    nodes = []

    def node(op: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(x: str, name: str, norm: str, stride: int = 1, *, relu: bool = False) -> str:
        padding = weights[f"{name}.weight"].shape[-1] // 2
        x = node("Conv", name, x, f"{name}.weight", strides=[stride] * 2, pads=[padding] * 4)
        parts = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        x = node("BatchNormalization", norm, x, *parts)
        return node("Relu", f"{norm}.relu", x) if relu else x

    def bottleneck(x: str, name: str, stride: int) -> str:
        y = conv(x, f"{name}.conv1", f"{name}.bn1", relu=True)
        y = conv(y, f"{name}.conv2", f"{name}.bn2", stride, relu=True)
        y = conv(y, f"{name}.conv3", f"{name}.bn3")
        if f"{name}.downsample.0.weight" in weights:
            x = conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return node("Relu", name, node("Add", f"{name}.add", x, y))

    x = conv("images", "conv1", "bn1", 2, relu=True)
    x = node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        block = 0
        while f"layer{stage}.{block}.conv1.weight" in weights:
            x = bottleneck(x, f"layer{stage}.{block}", stride=2 if stage > 1 and block == 0 else 1)
            block += 1
    x = node("Flatten", "features", node("GlobalAveragePool", "pool", x))
    node("Gemm", "logits", x, "fc.weight", "fc.bias", transB=1)

    read = {name for each in nodes for name in each.input}
    graph = helper.make_graph(
        nodes,
        "resnet",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", len(weights["fc.bias"])])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in read],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
