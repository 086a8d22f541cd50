"""Rewrites a specialised model so that NonZero, NMS and what follows them have fixed shapes.

Each of those operators gives a padded result and a count (`counts.py`). The nodes after it run at the upper
bound for as long as `rules.py` knows how. The model's outputs, and the inputs of any other node, are cropped.
"""

from collections.abc import Callable, Collection
from contextlib import suppress

import onnx_ir as ir

from tensorgraft.custom import detection
from tensorgraft.errors import ModelError
from tensorgraft.graph import arithmetic, shape_rules, traits
from tensorgraft.graph.bounding.counts import Counts, NeedsRealSize, int64, require, shape_of
from tensorgraft.graph.bounding.mask_pasting import pasted
from tensorgraft.graph.bounding.rules import RULES
from tensorgraft.graph.bounding.sources import SHORTENS, source_of
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.inference import infer
from tensorgraft.graph.names import same_values
from tensorgraft.graph.nodes import bodies, reads, standard_op, writes
from tensorgraft.graph.opset import OLDEST
from tensorgraft.graph.shapes import held_sizes
from tensorgraft.graph.simplify import sweep
from tensorgraft.graph.simplifying.folding import evaluate
from tensorgraft.graph.traits import Trait
from tensorgraft.shapes.dim import Expr, product, upper, usual

_KEEP_PLACES = traits.operators(Trait.RESHAPES) | {"Expand", "Slice", "Split", "Transpose"}
_MOST_ELEMENTS = 1 << 27  # in a padded value: a table of all pairs of candidates may be vast at its bound
_INLINED = "tensorgraft.inlined"


def bounded(model: ir.Model, kept: Callable[[ir.Node], bool] = lambda node: False) -> ir.Model | None:
    """A copy, or None if nothing has a bound. The `kept` nodes are given their real sizes."""
    if model.opset_imports[""] < OLDEST or not any(map(source_of, model.graph.all_nodes())):
        return None
    branching = {str(node.name) for node in model.graph if kept(node)}
    while True:
        copy = model.clone()
        copy.opset_imports[detection.DOMAIN] = 1
        _inline_guards(copy, branching)
        padding = _Padding(copy, kept)
        padding.run()
        if not padding.unsafe:
            return copy if padding.counts.scope.symbols else None
        branching |= padding.unsafe


def _inline_guards(model: ir.Model, branching: Collection[str]) -> None:
    """Replace `empty if condition else f(x)`, which guards `f` against an empty `x`, by a slice of `f(x)`.

    That is safe only if `f` then runs on padded values, which are never empty.
    """
    editor = Editor(model.graph)
    for node in [n for n in model.graph if standard_op(n) == "If" and n.name not in branching]:
        then, otherwise = (node.attributes[name].as_graph() for name in ("then_branch", "else_branch"))
        if len(node.outputs) != 1 or _is_empty(then) == _is_empty(otherwise):
            continue
        branch, ends = (otherwise, (0, 2**62)) if _is_empty(then) else (then, (2**62, 0))
        if not any(map(source_of, branch)):
            continue
        for inner in branch:
            inner.meta[_INLINED] = node.name
        (result,) = editor.splice(node, branch)
        end = editor.insert(
            node, "Where", editor.insert(node, "Reshape", node.inputs[0], int64(1)), *map(int64, ends)
        )
        _release_bodies(node)
        editor.rewrite(node, "Slice", result, int64(0), end, int64(0))
        node.meta[SHORTENS], node.meta[_INLINED] = True, node.name
    sweep(model, specialising=True)


def _release_bodies(node: ir.Node) -> None:
    """Before the node is rewritten without them, or the values that they read would seem to be in use."""
    for inner in (inner for body in bodies(node) for inner in body.all_nodes()):
        inner.resize_inputs(0)


def _is_empty(branch: ir.Graph) -> bool:
    (output,), producer = branch.outputs, branch.outputs[0].producer()
    tensor = output.const_value
    if producer is not None and standard_op(producer) == "Constant" and "value" in producer.attributes:
        tensor = producer.attributes["value"].as_tensor()
    return tensor is not None and tensor.shape.numpy() == (0,)


class _Padding:
    def __init__(self, model: ir.Model, kept: Callable[[ir.Node], bool]) -> None:
        self._model, self._kept = model, kept
        self.counts = Counts(Editor(model.graph))
        self.unsafe: set[str] = set()  # the `If` nodes whose inlined branch would run on real sizes
        self._affected: set[ir.Value] = set()  # by a count, in their shapes or their values
        self._measuring: list[tuple[ir.Node, list[Expr | int]]] = []

    def run(self) -> None:
        graph, counts = self._model.graph, self.counts
        for node in list(graph):
            counts.node = node
            if source_of(node) or not self._affected.isdisjoint(reads(node)):
                self._affected.update(node.outputs)
                if self._is_padded(node):
                    continue
            if _INLINED in node.meta:
                self.unsafe.add(node.meta[_INLINED])
        for node, sizes in self._measuring:
            counts.node, shape = node, int64(*map(usual, shape_of(node.outputs[0])))
            counts.editor.rewrite(node, "Reshape", counts.vector(sizes), shape)
        for value in filter(counts.is_padded, dict.fromkeys(graph.outputs)):
            self._crop_output(value)
        graph.sort()
        if not self.unsafe:
            sweep(self._model, specialising=True)

    def _is_padded(self, node: ir.Node) -> bool:
        """Rewrite the node for padded values if it can be, and otherwise crop its inputs."""
        with suppress(NeedsRealSize, ModelError):
            self._pad(node)
            return True
        for value in filter(self.counts.is_padded, reads(node)):
            inside = {node, *(inner for body in bodies(node) for inner in body.all_nodes())}
            for reader, index in value.uses():
                if reader in inside:
                    reader.replace_input_with(index, self.counts.cropped(value))
        infer(self._model, node)
        arithmetic.follow(node)
        return False

    def _pad(self, node: ir.Node) -> None:
        counts, op = self.counts, standard_op(node)
        require(not self._kept(node) and (op == "Loop" or not bodies(node)))
        for value in reads(node):  # the inputs' own free sizes have no bound worth padding to
            terms = () if (known := held_sizes(value)) is None else known.flat
            require(all(counts.owns(size) for size in (*shape_of(value), *terms) if isinstance(size, Expr)))
        if source := source_of(node):
            source(counts, node)
            return
        if op == "Loop":
            result, sizes = pasted(self._model, counts, node)
            require(usual(product(sizes)) <= _MOST_ELEMENTS)
            _release_bodies(node)
            counts.give(result, sizes).dtype = ir.DataType.FLOAT
            return
        if node.meta.get(SHORTENS):
            self._shorten(node)
            return
        infer(self._model, node)
        shape_rules.refine(node)
        held = arithmetic.follow(node)
        if (arrays := evaluate(self._model, node) if held is None else [held]) is not None:
            constants = [counts.editor.constant(f"{node.name}/folded", array) for array in arrays]
            self._affected.update(constants)
            counts.editor.replace(node, constants)
            return
        for shape in map(shape_of, writes(node)):
            require(all(0 < upper(size) <= usual(size) for size in shape))
            require(usual(product(shape)) <= _MOST_ELEMENTS)
        if op in ("Shape", "Size"):
            self._measuring.append((node, arithmetic.sizes_in(node.outputs[0]) or []))
        elif any(map(counts.is_padded, (*node.inputs, *node.outputs))):
            require(op in RULES)
            self._apply_rule(node)

    def _apply_rule(self, node: ir.Node) -> None:
        counts, op, given = self.counts, node.op_type, [x for x in node.inputs if self.counts.is_padded(x)]
        moves = op in _KEEP_PLACES or (op == "Gather" and not counts.is_padded(node.inputs[1]))
        places = moves and node.inputs[0] in counts.places
        RULES[op](counts, node)
        if places:
            counts.places.update(node.outputs)
        if op == "ConstantOfShape" or (given and counts.zeroed.issuperset(given)):
            counts.zeroed.update(node.outputs)

    def _shorten(self, node: ir.Node) -> None:
        counts, (data, _, end, _) = self.counts, node.inputs
        size, *others = shape_of(data)
        require(not others)
        count = counts.new(counts.add("Min", counts.vector([size]), end), usual(size))
        assert data is not None
        node.outputs[0].type = data.type
        result = counts.give(data, [count])
        if data in counts.places:
            counts.places.add(result)

    def _crop_output(self, value: ir.Value) -> None:
        """The cropped value takes the output's name."""
        graph, counts, producer = self._model.graph, self.counts, value.producer()
        assert producer is not None
        counts.node = producer
        cropped = counts.cropped(value)
        same_values(value, value)
        value.name, cropped.name = counts.editor.names.fresh(f"{value.name}/padded"), value.name
        for index, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[index] = cropped
