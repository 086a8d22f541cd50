"""Turns `y[mask] = f(x[mask])` into `where(mask, f(x), y)`, if `f` treats each row on its own.

No size then depends on the data, so the nodes compile with free input sizes too. Every node between the
`NonZero` and the scatter has to be shown to be such an `f`; products are not, since they would cost more.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from tensorgraft.errors import ModelError
from tensorgraft.graph import arithmetic, shape_rules, traits
from tensorgraft.graph.bounding.counts import NeedsRealSize, require, shape_of
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.inference import infer
from tensorgraft.graph.nodes import bodies, constant, operand, reads, standard_op
from tensorgraft.graph.shapes import known_shape, to_shape
from tensorgraft.graph.size_nodes import SizeNodes
from tensorgraft.graph.traits import Trait
from tensorgraft.shapes.dim import Dim, Scope, product, symbols_of

# The operators that work along one axis, with its default.
_ALONG_AN_AXIS = {"Concat": 0, "Gather": 0, "GatherElements": 0, "LogSoftmax": -1, "Softmax": -1, "Split": 0}


def with_masks_applied_last(model: ir.Model) -> ir.Model | None:
    """A copy of a specialised model, which is yet to be specialised again, or None if nothing changes."""
    masks = [node.inputs[0] for node in model.graph if standard_op(node) == "NonZero"]
    regions = {}
    for name in dict.fromkeys(
        str(x.name) for x in masks if x and x.dtype == ir.DataType.BOOL and known_shape(x)
    ):
        with suppress(NeedsRealSize, ModelError):
            regions[name] = _Selection(model.clone(), name).nodes_to_rewrite()
    if not regions:
        return None
    model = model.clone()
    editor, values = Editor(model.graph), ir.convenience.create_value_mapping(model.graph)
    sizes = SizeNodes(editor)
    for name, ranks in regions.items():
        for output, rank in ranks.items():
            node = values[output].producer()
            assert node is not None
            _take_every_row(editor, sizes, node, values[name], rank)
    return model


def _take_every_row(editor: Editor, sizes: SizeNodes, node: ir.Node, mask: ir.Value, rank: int) -> None:
    leading, data = shape_of(mask), node.inputs[0]

    def reshaped(value: ir.Value | None, shape: Sequence[Dim]) -> ir.Value:
        return editor.insert(node, "Reshape", value, sizes.vector(shape))

    if node.op_type == "NonZero":  # only its shape is still read
        zero = ir.tensor(np.zeros(1, np.int64))
        editor.rewrite(node, "ConstantOfShape", sizes.vector([len(leading), product(leading)]), value=zero)
    elif node.op_type == "GatherND":
        editor.rewrite(
            node, "Reshape", data, sizes.vector([product(leading), *shape_of(data)[len(leading) :]])
        )
    elif node.op_type == "ScatterND":
        shape = shape_of(data)
        chosen = reshaped(mask, [*leading, *[1] * (len(shape) - len(leading))])
        editor.rewrite(node, "Where", chosen, reshaped(node.inputs[2], shape), data)
    else:  # a GatherElements, whose indices may be out of range in the other rows
        indices = node.inputs[1]
        assert indices is not None and indices.dtype is not None
        chosen = reshaped(mask, [product(leading), *[1] * (rank - 1)])
        node.replace_input_with(
            1, editor.insert(node, "Where", chosen, indices, np.zeros((), indices.dtype.numpy()))
        )


class _Selection:
    """Follows the rows that a mask selects. A node that mixes or counts them raises `NeedsRealSize`."""

    def __init__(self, model: ir.Model, mask: str) -> None:
        self._model, self._mask = model, ir.convenience.create_value_mapping(model.graph)[mask]
        self._count = Scope(guarding=False).symbol("selected#rows", low=0)
        self._columns: set[ir.Value] = set()  # the results of NonZero
        self._places: set[ir.Value] = set()  # those transposed
        self._sizes: set[ir.Value] = set()  # shape arithmetic on the count
        self._rows: set[ir.Value] = set()  # values with a row for each selected element
        # Of those, the ones that hold nothing but: the row's number; the same in every row; an index of both.
        self._numbers: set[ir.Value] = set()
        self._uniform: set[ir.Value] = set()
        self._indices: set[ir.Value] = set()

    def nodes_to_rewrite(self) -> dict[str, int]:
        """The name and the rank of each one's output."""
        found, affected = {}, set[ir.Value]()
        for node in self._model.graph:
            op = standard_op(node)
            if op == "NonZero" and node.inputs[0] is self._mask:
                node.outputs[0].shape = to_shape([len(shape_of(self._mask)), self._count])
                self._columns.add(node.outputs[0])
            elif affected.isdisjoint(reads(node)):
                continue
            elif self._ends(node):
                found[str(node.outputs[0].name)] = len(shape_of(node.outputs[0]))
                continue
            else:
                self._follow(node)
            if op in ("NonZero", "GatherND", "GatherElements"):
                found[str(node.outputs[0].name)] = len(shape_of(node.outputs[0]))
            affected.update(node.outputs)
        require(affected.isdisjoint(self._model.graph.outputs))
        return found

    def _ends(self, node: ir.Node) -> bool:
        """Whether it scatters the rows back to where they were taken from."""
        if standard_op(node) != "ScatterND" or node.inputs[1] not in self._places:
            return False
        data, _, updates = node.inputs
        require(
            updates in self._rows - self._numbers - self._indices and shape_of(updates) == self._taken(data)
        )
        require(node.attributes.get_string("reduction", "none") == "none")
        require(node.outputs[0].dtype != ir.DataType.BOOL)  # ONNX Runtime has no such Where
        return True

    def _taken(self, data: ir.Value | None) -> tuple[Dim, ...]:
        """The shape of the selected rows of a value."""
        leading = shape_of(self._mask)
        require(shape_of(data)[: len(leading)] == leading and not self._counts(shape_of(data)))
        return self._count, *shape_of(data)[len(leading) :]

    def _counts(self, sizes: Sequence[Dim]) -> bool:
        return symbols_of(self._count) <= symbols_of(*sizes)

    def _follow(self, node: ir.Node) -> None:
        op, first, output = standard_op(node), operand(node, 0), node.outputs[0]
        require(not bodies(node))
        infer(self._model, node)
        if op == "GatherND":
            require(node.inputs[1] in self._places and not node.attributes.get_int("batch_dims", 0))
            output.shape = to_shape(self._taken(first))
            self._rows.add(output)
            return
        shape_rules.refine(node)
        if (held := arithmetic.follow(node)) is not None:
            output.const_value = ir.tensor(held)
        elif (sizes := arithmetic.sizes_in(output)) is not None:
            self._sizes.update([output] * self._counts(sizes))
        elif op == "Transpose" and first in self._columns:
            require(node.attributes.get_ints("perm", (1, 0))[0] == 1)
            self._places.add(output)
        else:
            require((self._columns | self._places).isdisjoint(node.inputs))
            require(self._sizes.isdisjoint(traits.data_inputs(node)))
            for shape in map(shape_of, node.outputs):
                require(shape[:1] == (self._count,) and not self._counts(shape[1:]))
            self._by_rows(node)
            self._rows.update(node.outputs)

    def _by_rows(self, node: ir.Node) -> None:
        op, first, output = standard_op(node) or "", operand(node, 0), node.outputs[0]
        rank, special = len(shape_of(output)), self._numbers | self._indices
        if op == "Range":
            require(constant(first) == 0 and constant(node.inputs[2]) == 1)
            self._numbers.add(output)
        elif op == "ConstantOfShape" or (op == "Expand" and first not in self._rows):
            self._uniform.add(output)
        elif op == "Expand" or traits.has(node, Trait.RESHAPES):
            require(first in self._rows and first not in self._indices)
            for kind in (kind for kind in (self._numbers, self._uniform) if first in kind):
                kind.add(output)
        elif op == "Concat" and first in self._numbers:
            require(node.attributes.get_int("axis", 0) % rank == rank - 1 and shape_of(first)[-1] == 1)
            require(self._uniform.issuperset(node.inputs[1:]))
            self._indices.add(output)
        elif op == "ScatterND":
            require(node.inputs[1] in self._indices and self._rows.issuperset(node.inputs))
            require(special.isdisjoint(node.inputs[::2]))
        elif not special.isdisjoint(node.inputs):  # exporters broadcast indices to learn their common shape
            require(all(reader.op_type == "Shape" for x in node.outputs for reader in x.consumers()))
        elif traits.has(node, Trait.ELEMENTWISE):
            require(op not in ("Div", "Mod") or (output.dtype and output.dtype.is_floating_point()))
            for x in filter(None, node.inputs):
                shape = shape_of(x)
                require(len(shape) == rank if x in self._rows else len(shape) < rank or shape[0] == 1)
        else:
            require(
                first in self._rows and 0 not in [axis % len(shape_of(first)) for axis in self._axes(node)]
            )

    def _axes(self, node: ir.Node) -> Sequence[int]:
        """Those along which the node moves or combines elements."""

        def given(index: int) -> list[int]:
            if (array := constant(operand(node, index))) is None:
                raise NeedsRealSize
            return list(array.ravel())

        op = standard_op(node) or ""
        if op in _ALONG_AN_AXIS:
            require(op != "Gather" or given(1))
            return [node.attributes.get_int("axis", _ALONG_AN_AXIS[op])]
        if op == "Slice":  # one that keeps the count of rows, and does not reverse them, takes them all
            require(not operand(node, 4) or min(given(4)) > 0)
            require(self._sizes.isdisjoint(node.inputs) or given(3) == [0])
            return []
        if op == "Pad":
            require(not operand(node, 3))
            return list(np.flatnonzero(np.reshape(given(1), (2, -1)).any(axis=0)))
        require(op == "CumSum" or op.startswith("Reduce"))
        return node.attributes.get_ints("axes", ()) or given(1)
