"""Keeping Dynamo from breaking a graph where it need not.

A break inside a loop over a model's layers makes each layer a graph of its own, with a launch of its own.
"""

import functools
from typing import Any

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
