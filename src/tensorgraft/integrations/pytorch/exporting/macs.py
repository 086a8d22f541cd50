"""Multiply-accumulates of the operations that stay in PyTorch, whether or not they have an ONNX form."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import FlopCounterMode

from tensorgraft.compiler.building.describe import precision_name
from tensorgraft.integrations.pytorch import internals
from tensorgraft.integrations.pytorch.tracing.sizes import Sizes, expression
from tensorgraft.integrations.pytorch.tracing.trace import aten, value

_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_relu.input, aten.rnn_tanh.input)
_META = torch.device("meta")


def count_macs(nodes: Iterable[fx.Node], sizes: Sizes) -> Counter[str]:
    """By precision, at these sizes. A size that depends on the data counts as 1."""

    def on_meta(item: Any) -> Any:
        if isinstance(item, fx.Node):
            return fx.node.map_aggregate(value(item), on_meta)
        if isinstance(item, torch.Tensor):
            return torch.empty(list(map(on_meta, item.shape)), dtype=item.dtype, device=_META)
        if isinstance(item, torch.SymInt):
            size = expression(item)
            return int(size.subs({symbol: sizes.get(symbol, 1) for symbol in size.free_symbols}))
        return _META if isinstance(item, torch.device) else item

    macs: Counter[str] = Counter()
    for node in nodes:
        operands = [item for item in map(value, node.all_input_nodes) if isinstance(item, torch.Tensor)]
        if len(operands) > 1:
            precision = precision_name(str(operands[0].dtype).removeprefix("torch."))
            with suppress(Exception):  # an operator without a meta kernel counts as none
                macs[precision] += _count(node, *fx.node.map_aggregate((node.args, node.kwargs), on_meta))
    return macs


def _count(node: fx.Node, args: Any, kwargs: Any) -> int:
    if node.target in _RECURRENT:  # in closed form, as the meta kernel loops over the steps in Python
        weights = map(value, internals.named_arguments(node)["params"])
        return args[0].shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.ndim == 2)
    with FlopCounterMode(display=False) as counter:
        node.target(*args, **kwargs)
    return counter.get_total_flops() // 2
