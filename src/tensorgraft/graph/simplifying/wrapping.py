"""Keras adds a table's length to negative indices before it looks them up. Gather does that itself."""

import onnx_ir as ir

from tensorgraft.graph.nodes import constant, written_by


def skip_wrapping(node: ir.Node) -> None:
    """For a Gather by `where(i < 0, i + length, i)`."""
    table, indices = node.inputs
    match _operands(indices, "Where"):
        case [condition, shifted, plain] if table and table.shape and plain:
            length = table.shape[node.attributes.get_int("axis", 0) % len(table.shape)]
            match _operands(condition, "Less"), _operands(shifted, "Add"):
                case [tested, zero], [added, step] if added is plain and plain in (
                    tested,
                    _unfloated(tested),
                ):
                    if _is_scalar(zero, 0) and _is_scalar(step, length):
                        node.replace_input_with(1, plain)


def _operands(value: ir.Value | None, op: str) -> list[ir.Value | None]:
    return list(node.inputs) if (node := written_by(value, op)) else []


def _unfloated(value: ir.Value | None) -> ir.Value | None:
    return next(iter(_operands(value, "Cast")), None) if value and value.dtype == ir.DataType.FLOAT else None


def _is_scalar(value: ir.Value | None, number: object) -> bool:
    return (array := constant(value)) is not None and not array.ndim and array.item() == number
