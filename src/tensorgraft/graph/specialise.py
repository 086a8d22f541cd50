"""Fixing a clean model's input shapes."""

from collections.abc import Mapping

import onnx_ir as ir

from tensorgraft.errors import InputError, ModelError
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.names import require_known
from tensorgraft.graph.opset import OLDEST
from tensorgraft.graph.simplify import simplify
from tensorgraft.graph.specialising.batch_first import keep_batch_first
from tensorgraft.graph.specialising.doubles import narrow_doubles
from tensorgraft.graph.specialising.duplicates import merge_masks
from tensorgraft.graph.specialising.indices import settle_indices
from tensorgraft.graph.specialising.picking import pick_by_summing
from tensorgraft.graph.specialising.repeats import settle_repeats


def specialise(model: ir.Model, shapes: Mapping[str, tuple[int | str, ...]]) -> ir.Model:
    """A copy, sharing the weights, for inputs of these shapes, whose first dimensions may be BATCH."""
    model = with_input_shapes(model, shapes)
    try:
        simplify(model)
    except ModelError as error:
        raise InputError(f"The model cannot take input shapes {dict(shapes)}. {error}") from error
    if model.opset_imports[""] >= OLDEST:
        editor = Editor(model.graph)
        narrow_doubles(editor)
        pick_by_summing(model, editor)
        settle_indices(model, editor)
        keep_batch_first(model, editor)
        settle_repeats(model, editor)
        merge_masks(editor)
        editor.prune()
    return model


def with_input_shapes(model: ir.Model, shapes: Mapping[str, tuple[int | str, ...]]) -> ir.Model:
    """A copy, sharing the weights, in which nothing else has changed yet."""
    model = model.clone()
    require_known(shapes, [value.name or "" for value in model.graph.inputs], "input")
    for value in model.graph.inputs:
        if value.name and value.name in shapes and isinstance(value.type, ir.TensorType):
            value.shape = ir.Shape(shapes[value.name])
        elif value.shape is not None:  # the file's name for a dimension must not pass for the batch
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])
    return model
