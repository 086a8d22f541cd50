"""One sweep in running order that infers every shape afresh and folds what those shapes allow.

Each node is inferred alone, so weights are never serialised and each fold is seen by the nodes after it.
A value that survives keeps its name and its contents.
"""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from tensorgraft.graph import arithmetic, expansion, padding, shape_rules, traits
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.inference import infer
from tensorgraft.graph.nodes import standard_op
from tensorgraft.graph.opset import OLDEST
from tensorgraft.graph.shapes import FreeDim, hold_sizes, to_shape
from tensorgraft.graph.simplifying import broadcasts, contrib, folding
from tensorgraft.graph.simplifying.batchnorm import fold_batchnorm
from tensorgraft.graph.simplifying.einsum import einsum_as_matmul
from tensorgraft.graph.simplifying.wrapping import skip_wrapping
from tensorgraft.graph.traits import Trait
from tensorgraft.shapes.dim import BATCH, Scope


def simplify(model: ir.Model) -> None:
    """For a model that is to take any shapes: it follows the batch, and adds no guard."""
    graph, batch = model.graph, Scope(guarding=False).symbol(BATCH, low=0)
    for value in graph.inputs:
        if value.shape is not None:
            value.shape = to_shape(batch if dim == BATCH else dim for dim in value.shape)
    sweep(model, specialising=False)
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        hold_sizes(value, None)
        if value.shape is not None:
            value.shape = ir.Shape([dim.value if isinstance(dim, FreeDim) else dim for dim in value.shape])


def sweep(model: ir.Model, *, specialising: bool, expanding: Collection[str] = ()) -> None:
    """The nodes named in `expanding` give way to their bodies, where `expansion.py` can do that."""
    editor = Editor(model.graph)
    editor.prune()
    rewritable = model.opset_imports[""] >= OLDEST

    def visit(nodes: Sequence[ir.Node]) -> None:
        pending = list(reversed(nodes))
        while pending:
            node = pending.pop()
            editor.added.clear()
            if rewritable and specialising and standard_op(node) == "Concat":
                folding.drop_empty_parts(editor, node)
            elif rewritable:
                _prepare(model, editor, node)
            if node.graph is not None and not editor.added and node.name in expanding:
                expansion.expand(model, editor, node, visit)
            if node.graph is not None and not editor.added:
                infer(model, node)
                if rewritable:
                    shape_rules.refine(node)
                    _fold(model, editor, node)
            else:  # visit the new nodes first
                pending += [new for new in (node, *reversed(editor.added)) if new.graph is not None]
        editor.added.clear()

    visit(list(model.graph))
    editor.prune()


def _prepare(model: ir.Model, editor: Editor, node: ir.Node) -> None:
    """The rewrites that a node needs before its shapes can be inferred."""
    op = standard_op(node)
    if op == "If":
        folding.inline_taken_branch(editor, node)
    elif op == "Range":
        folding.squeeze_range_bounds(editor, node)
    elif traits.has(node, Trait.WINDOWED):
        padding.resolve_auto_pad(editor, node)
    elif op == "ConvTranspose":
        padding.resolve_transposed_pads(node)
        padding.settle_output_padding(editor, node)
    elif op == "Gather":
        skip_wrapping(node)
        broadcasts.look_up_once(editor, node)
    elif op == "TopK" and not node.attributes.get_int("sorted", 1):
        del node.attributes["sorted"]  # any order will do, and the host must give the one that a GPU does
    elif op == "Einsum":
        einsum_as_matmul(editor, node)
    elif traits.has(node, Trait.ELEMENTWISE):
        broadcasts.read_unexpanded(editor, node)
    else:
        contrib.expand(model, editor, node)


def _fold(model: ir.Model, editor: Editor, node: ir.Node) -> None:
    op = standard_op(node)
    if folding.changes_nothing(node):
        editor.replace(node, [value for value in node.inputs[:1] if value is not None])
        return
    result = arithmetic.follow(node)
    results = folding.evaluate(model, node) if result is None else [result]
    if results is not None:
        pairs = zip(node.outputs, results, strict=True)
        editor.replace(node, [editor.constant(f"{value.name}/folded", array) for value, array in pairs])
    elif op == "Reshape":
        folding.fix_reshape_target(editor, node)
        folding.skip_flattening(node)
    elif op == "Expand":
        folding.fix_expand_target(editor, node)
    elif op == "Resize":
        folding.fix_resize_target(editor, node)
    elif op == "Conv":
        padding.fold_pad(editor, node)
    elif traits.has(node, Trait.POOLS):
        padding.settle_ceil_mode(node)
        if op == "MaxPool":
            padding.fold_pad(editor, node)
    elif op == "BatchNormalization":
        fold_batchnorm(editor, node)
