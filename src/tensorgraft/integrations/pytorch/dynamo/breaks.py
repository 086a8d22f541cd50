"""Keeping Dynamo from breaking a graph where it need not.

A break inside a loop over a model's layers makes each layer a graph of its own, with a launch of its own.
"""

import functools
from contextlib import nullcontext
from typing import Any

import torch

from tensorgraft.integrations.pytorch import internals


def trace_tensor_fill_values() -> None:
    """Have Dynamo trace `x.new_full(size, tensor)` as it does `torch.full(size, tensor)`: with a `fill_`.

    It would break at the read of the tensor's value. A backend has no hook that comes before tracing, so this
    holds for the whole process. It changes no result.
    """
    if (variable := internals.TensorVariable) is None:
        return
    original = variable.call_method

    @functools.wraps(original)
    def call_method(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        plain = name == "new_full" and len(args) == 2 and kwargs.keys() <= {"dtype", "device"}
        if plain and isinstance(args[1], variable) and args[1].ndim == 0 and not args[1].requires_grad:
            return self.call_method(tx, "new_empty", args[:1], kwargs).call_method(tx, "fill_", args[1:], {})
        return original(self, tx, name, args, kwargs)

    variable.call_method = call_method


def trace_recurrent_modules(backend: object) -> None:
    """Have Dynamo trace `nn.LSTM`, `nn.GRU` and `nn.RNN` for this backend alone.

    It would leave to PyTorch the whole function that calls one.
    """
    if not hasattr(builder := internals.VariableBuilder, "wrap_module"):
        return
    original = builder.wrap_module

    @functools.wraps(original)
    def wrap_module(self: Any, value: Any) -> Any:
        ours = isinstance(value, torch.nn.RNNBase) and internals.backend_of(self) is backend
        with internals.dynamo_config.patch(allow_rnn=True) if ours else nullcontext():
            return original(self, value)

    builder.wrap_module = wrap_module
