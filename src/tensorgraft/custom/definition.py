"""What defines a custom operator."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import ModelError, TensorgraftError
from tensorgraft.shapes.dim import Expr, NotFixed

Attributes = Mapping[str, Any]


@dataclass(frozen=True)
class TensorType:
    """A tensor without its values. A free size is an expression, which takes `+`, `-`, `*` and `//`."""

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Sequence[Any], dtype: Any) -> None:
        sizes = (int(size) if isinstance(size, np.integer) else size for size in shape)
        object.__setattr__(self, "shape", tuple(sizes))
        object.__setattr__(self, "dtype", np.dtype(dtype))

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True, eq=False)
class CustomOp:
    """Each function takes the node's inputs in order, None for one left out, and its attributes by name."""

    domain: str
    name: str
    shapes: Callable[..., Any]
    reference: Callable[..., Any]
    kernel: Any = None
    launch: Callable[..., Any] | None = None

    def __str__(self) -> str:
        return f"{self.domain}::{self.name}" if self.domain else self.name

    def output_types(self, inputs: Sequence[TensorType | None], attributes: Attributes) -> list[TensorType]:
        found = _as_list(self._call("shapes", inputs, attributes))
        if not found or not all(isinstance(each, TensorType) for each in found):
            raise ModelError(
                f"`shapes` of {self} returned {found!r:.80}; return a TensorType for each output."
            )
        return found

    def run(self, arrays: Sequence[NDArray[Any] | None], attributes: Attributes) -> list[NDArray[Any]]:
        """The reference's outputs, held to what `shapes` says."""
        types = self.output_types(list(map(_type_of, arrays)), attributes)
        # Copies, since other nodes read the same arrays.
        given = [None if array is None else array.copy() for array in arrays]
        results = [np.asarray(each) for each in _as_list(self._call("reference", given, attributes))]
        if [each.shape for each in results] != [each.shape for each in types]:
            raise ModelError(
                f"`reference` of {self} returned shapes {[each.shape for each in results]}, and its `shapes` "
                f"says {[each.shape for each in types]}. Make the two agree."
            )
        return [np.asarray(a, kind.dtype, order="C") for a, kind in zip(results, types, strict=True)]

    def launched(self, inputs: Sequence[TensorType | None], attributes: Attributes) -> tuple[Any, Attributes]:
        """The kernel's number of blocks, and its arguments after the pointers."""
        match self._call("launch", inputs, attributes):
            case (int() | Expr() as blocks, Mapping() as arguments):
                return blocks, arguments
            case found:
                raise ModelError(
                    f"`launch` of {self} returned {found!r:.80}; return the number of blocks and a dict of "
                    "the kernel's other arguments."
                )

    def is_constexpr(self, parameter: str) -> bool:
        return "constexpr" in str(self.kernel.fn.__annotations__.get(parameter))

    def _call(self, function: str, inputs: Sequence[Any], attributes: Attributes) -> Any:
        try:
            return getattr(self, function)(*inputs, **attributes)
        except (NotFixed, TensorgraftError):
            raise
        except Exception as error:  # the user's code may raise anything
            given = ", ".join(str(_type_of(item)) for item in inputs)
            raise ModelError(f"`{function}` of {self} failed on inputs ({given}): {error!r}") from error


def _type_of(item: Any) -> TensorType | None:
    return None if item is None else TensorType(item.shape, item.dtype)


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple | list) else [results]
