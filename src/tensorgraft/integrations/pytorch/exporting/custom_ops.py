"""PyTorch operators that `tensorgraft.custom_op` has defined, as ONNX nodes of the same names."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from tensorgraft.custom import registry
from tensorgraft.custom.definition import CustomOp, TensorType
from tensorgraft.integrations.pytorch import internals
from tensorgraft.runtime.foreign import dtype_of


def operator_of(node: fx.Node) -> CustomOp | None:
    if not isinstance(node.target, internals.OpOverload):
        return None
    namespace, _, name = node.target.name().partition("::")
    return registry.find(namespace, name)


def onnx_call(
    node: fx.Node, operator: CustomOp
) -> tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]:
    """A function that is exported as the operator's node, and the node's arguments for it."""
    named, tensors = internals.named_arguments(node), internals.tensor_parameters(node)
    several = not isinstance(node.meta["val"], torch.Tensor)

    def custom_op(*inputs: torch.Tensor | None, **given: Any) -> Any:
        attributes = {name: item for name, item in given.items() if item is not None}
        types = operator.output_types(
            [None if x is None else TensorType(x.shape, dtype_of(x)) for x in inputs], attributes
        )
        results = torch.onnx.ops.symbolic_multi_out(
            str(operator),
            inputs,
            attributes,
            dtypes=[getattr(torch, each.dtype.name) for each in types],
            shapes=[each.shape for each in types],
            version=1,
        )
        return results if several else results[0]

    return custom_op, [named.pop(name) for name in tensors], named
