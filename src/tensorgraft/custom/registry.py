"""The custom operators of this process."""

from collections.abc import Callable, Collection
from typing import Any

from tensorgraft.custom import detection
from tensorgraft.custom.definition import CustomOp
from tensorgraft.errors import InputError

_TAKEN_DOMAINS = "", "ai.onnx", "ai.onnx.ml", "com.microsoft", "aten", "prims", detection.DOMAIN
_OPERATORS = {(op.domain, op.name): op for op in detection.OPERATORS}


def custom_op(
    name: str,
    *,
    shapes: Callable[..., Any],
    reference: Callable[..., Any],
    kernel: Any = None,
    launch: Callable[..., Any] | None = None,
) -> None:
    """Add an operator for this process: `"domain::OpType"` in ONNX, or `"namespace::name"` in PyTorch.

    Each function takes the operator's input tensors in order, and its attributes as keywords.

    `shapes` takes `TensorType`s, and returns one for each output. `reference` computes the outputs from NumPy
    arrays. `kernel` is a `triton.jit` function whose first parameters point to the inputs and then the
    outputs, all contiguous. `launch` takes `TensorType`s, and returns the number of blocks in the kernel's
    1-D grid and a dict of its remaining arguments, with `num_warps` and `num_stages` if wanted.
    """
    domain, _, op_type = name.rpartition("::") if isinstance(name, str) else ("", "", "")
    if domain in _TAKEN_DOMAINS or not op_type:
        raise InputError(f"A custom operator is named {name!r}; use 'domain::name', in a domain of your own.")
    if not callable(shapes) or not callable(reference):
        raise InputError(f"`shapes` and `reference` of {name} must be functions.")
    if (kernel is None) != (launch is None):
        raise InputError(f"{name} has only one of `kernel` and `launch`. Give both, or neither.")
    if kernel is not None and (
        hasattr(kernel, "configs") or not hasattr(getattr(kernel, "fn", None), "__code__")
    ):
        raise InputError(
            f"The kernel of {name} is a {type(kernel).__name__}; give a function with @triton.jit alone. "
            "Choose its block sizes in `launch`."
        )
    _OPERATORS[domain, op_type] = CustomOp(domain, op_type, shapes, reference, kernel, launch)


def find(domain: str, name: str) -> CustomOp | None:
    return _OPERATORS.get((domain, name))


def registered() -> Collection[CustomOp]:
    return list(_OPERATORS.values())
