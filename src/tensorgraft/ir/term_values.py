"""What terms mean, in plain NumPy."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.terms import Call, Fold, Function, Number, Position, Read, Size, Term, walk
from tensorgraft.shapes import dim
from tensorgraft.shapes.dim import Values

Array = NDArray[Any]


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_FUNCTIONS: Mapping[Function, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Max": np.maximum,
    "Min": np.minimum, "Neg": np.negative, "Round": np.rint, "Cast": np.asarray,
    "And": np.bitwise_and, "Or": np.bitwise_or, "Xor": np.bitwise_xor,
    "ShiftLeft": np.left_shift, "ShiftRight": np.right_shift, "LessOrEqual": np.less_equal,
    "Erf": np.vectorize(math.erf, otypes=[np.float64]),
}  # fmt: skip


def tabulate(body: Term, axes: Sequence[Position], tensors: Mapping[str, Array], sizes: Values) -> Array:
    """The body's value at each position along the axes."""

    def evaluate(root: Term, positions: Mapping[Term, Array]) -> Array:
        @functools.cache
        def value(node: Term) -> Array:
            return np.asarray(computed(node)).astype(node.dtype)

        def computed(node: Term) -> Any:
            match node:
                case Number():
                    return node.value
                case Size():
                    return dim.evaluate(node.size, sizes)
                case Read():
                    array = tensors[node.source] if isinstance(node.source, str) else node.source
                    places = zip(map(value, node.index), array.shape, strict=True)
                    return array[tuple(np.clip(place.astype(np.int64), 0, n - 1) for place, n in places)]
                case Call(function="Bits"):
                    return value(node.arguments[0]).view(node.dtype)
                case Call():
                    function = _FUNCTIONS.get(node.function) or getattr(np, node.function.lower())
                    return function(*map(value, node.arguments))
                case Fold():
                    steps = range(dim.evaluate(node.step.size, sizes))
                    steps = steps if node.count is None else steps[: value(node.count).max(initial=1)]
                    values = (evaluate(node.body, {**positions, node.step: np.array(i)}) for i in steps)
                    return functools.reduce(_FUNCTIONS[node.combiner], values)
            return positions[node]

        if not any(isinstance(node, Fold) for node in walk(root)):  # so that no chain is too deep to recurse
            list(map(value, walk(root)))
        return value(root)

    shape = [dim.evaluate(axis.size, sizes) for axis in axes]
    return np.broadcast_to(
        evaluate(body, dict(zip(axes, np.indices(shape, sparse=True), strict=True))), shape
    )
