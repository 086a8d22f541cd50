"""Operands that arrive in host memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import InputError
from tensorgraft.runtime import dlpack, foreign


def on_host(name: str, value: Any) -> NDArray[Any] | float:
    """An operand as a NumPy array. The bias and the scales become float32, and a lone scale a number."""
    array = foreign.host_view(value, name)
    if array.dtype not in dlpack.DTYPES or array.dtype.kind == "c":
        raise InputError(f"{name} is a {type(value).__name__} that is not an array of real numbers.")
    if name.endswith("_scale") and not array.ndim:
        return float(array)
    return array.astype(np.float32, copy=False) if name == "bias" or name.endswith("_scale") else array
