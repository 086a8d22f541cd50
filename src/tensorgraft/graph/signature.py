"""What a model takes and gives."""

import onnx_ir as ir

from tensorgraft.runtime.variant import UNNAMED, Spec

_NOT_A_TENSOR = "object"


def signature(model: ir.Model) -> tuple[tuple[Spec, ...], tuple[Spec, ...]]:
    """The inputs a caller must give, and the outputs. Types have NumPy's names."""
    inputs = (value for value in model.graph.inputs if not value.is_initializer())
    return tuple(map(spec, inputs)), tuple(map(spec, model.graph.outputs))


def spec(value: ir.Value) -> Spec:
    """Describes a value. Sequences, maps and optionals have no shape and, like strings, the type "object"."""
    assert value.name is not None
    if not isinstance(value.type, ir.TensorType):
        return Spec(value.name, None, _NOT_A_TENSOR)
    shape = None if value.shape is None else tuple(map(_dimension, value.shape))
    return Spec(value.name, shape, value.type.dtype.numpy().name)


def _dimension(dim: int | ir.SymbolicDim) -> int | str:
    if isinstance(dim, int):
        return dim if dim >= 0 else UNNAMED
    return dim.value or UNNAMED
