"""One sweep in running order that infers every shape afresh and folds what those shapes allow.

Each node is inferred alone, so weights are never serialised and each fold is seen by the nodes after it.
A value that survives keeps its name and its contents.
"""

import onnx_ir as ir

from tensorgraft.graph import batch_shapes, padding
from tensorgraft.graph.arithmetic import Arithmetic
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.inference import infer
from tensorgraft.graph.nodes import standard_op
from tensorgraft.graph.opset import OLDEST
from tensorgraft.graph.simplifying import broadcasts, contrib, folding
from tensorgraft.graph.simplifying.batchnorm import fold_batchnorm
from tensorgraft.graph.simplifying.einsum import einsum_as_matmul
from tensorgraft.graph.simplifying.wrapping import skip_wrapping


def simplify(model: ir.Model, arithmetic: Arithmetic | None = None) -> None:
    editor, arithmetic = Editor(model.graph), arithmetic or Arithmetic()
    editor.prune()
    rewritable = model.opset_imports[""] >= OLDEST
    pending = list(reversed(model.graph))
    while pending:
        node = pending.pop()
        if rewritable:
            _prepare(model, editor, node)
        if node.graph is not None and not editor.added:
            infer(model, node)
            if rewritable:
                batch_shapes.refine(node, arithmetic)
                _fold(model, editor, arithmetic, node)
        else:  # visit the new nodes first
            pending += [new for new in (node, *reversed(editor.added)) if new.graph is not None]
        editor.added.clear()
    editor.prune()


def _prepare(model: ir.Model, editor: Editor, node: ir.Node) -> None:
    """The rewrites that a node needs before its shapes can be inferred."""
    op = standard_op(node)
    if op == "If":
        folding.inline_taken_branch(editor, node)
    elif op == "Range":
        folding.squeeze_range_bounds(editor, node)
    elif op in padding.WINDOWED:
        padding.resolve_auto_pad(editor, node)
    elif op == "ConvTranspose":
        padding.resolve_transposed_pads(node)
        padding.settle_output_padding(editor, node)
    elif op == "Gather":
        skip_wrapping(node)
        broadcasts.look_up_once(editor, node)
    elif op == "Einsum":
        einsum_as_matmul(editor, node)
    elif op in broadcasts.BROADCASTING:
        broadcasts.read_unexpanded(editor, node)
    else:
        contrib.expand(model, editor, node)


def _fold(model: ir.Model, editor: Editor, arithmetic: Arithmetic, node: ir.Node) -> None:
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
    elif op in padding.POOLS:
        padding.settle_ceil_mode(node)
        if op == "MaxPool":
            padding.fold_pad(editor, node)
    elif op == "BatchNormalization":
        fold_batchnorm(editor, node)
