"""Giving a clean model's inputs their shapes, in numbers and symbols."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from tensorgraft.errors import InputError, ModelError
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.names import require_known
from tensorgraft.graph.opset import OLDEST
from tensorgraft.graph.shapes import resimplify, to_shape
from tensorgraft.graph.simplify import sweep
from tensorgraft.graph.size_nodes import SizeNodes
from tensorgraft.graph.specialising.batch_first import keep_batch_first
from tensorgraft.graph.specialising.constants import fold_large_constants, multiply_untiled
from tensorgraft.graph.specialising.contractions import contract_einsums
from tensorgraft.graph.specialising.doubles import narrow_doubles
from tensorgraft.graph.specialising.duplicates import merge_masks
from tensorgraft.graph.specialising.indices import settle_indices
from tensorgraft.graph.specialising.picking import pick_by_summing
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.graph.specialising.shape_sources import measure_only_inputs
from tensorgraft.graph.specialising.tabulating import tabulate_positions
from tensorgraft.graph.specialising.transposed_weights import put_weights_first
from tensorgraft.graph.specialising.triangles import spell_out_triangles
from tensorgraft.shapes.dim import Dim, Expr, usual

_PASSES = (
    contract_einsums, fold_large_constants, multiply_untiled, spell_out_triangles, pick_by_summing,
    put_weights_first, settle_indices, tabulate_positions, keep_batch_first, measure_only_inputs,
)  # fmt: skip


def specialise(
    model: ir.Model, shapes: Mapping[str, Sequence[Dim]], expanding: Collection[str] = ()
) -> ir.Model:
    """A copy, sharing the weights, for inputs of these shapes. It adds its guards to their symbols' scope.

    The nodes named in `expanding` give way to their bodies.
    """
    scopes = {dim.scope for shape in shapes.values() for dim in shape if isinstance(dim, Expr)}

    def solved() -> list[int]:
        return [len(scope.replacements) + sum(s.low == s.high for s in scope.symbols) for scope in scopes]

    # A guard that equates or fixes sizes may let the nodes before it fold, so the work starts again.
    while True:
        before = solved()
        try:
            copy = _specialised(model, shapes, expanding)
        except ModelError as error:
            sizes = {name: tuple(map(usual, shape)) for name, shape in shapes.items()}
            raise InputError(f"The model cannot take input shapes {sizes}. {error}") from error
        if solved() == before:
            return copy


def _specialised(
    model: ir.Model, shapes: Mapping[str, Sequence[Dim]], expanding: Collection[str]
) -> ir.Model:
    model = model.clone()
    graph = model.graph
    require_known(shapes, [value.name or "" for value in graph.inputs], "input")
    for value in graph.inputs:
        if value.name and value.name in shapes and isinstance(value.type, ir.TensorType):
            value.shape = to_shape(shapes[value.name])
        elif value.shape is not None:  # the file's name for a dimension must not pass for a symbol's
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])
    sweep(model, specialising=True, expanding=expanding)
    _resimplify(graph)
    if model.opset_imports[""] >= OLDEST and len(graph):
        editor = Editor(graph)
        narrow_doubles(editor)
        start = Rebuilder(model, editor, SizeNodes(editor), graph[0])
        for rewrite in _PASSES:
            rewrite(start)
        graph.sort()
        merge_masks(editor)
        editor.prune()
        _resimplify(graph)
    return model


def _resimplify(graph: ir.Graph) -> None:
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        resimplify(value)
