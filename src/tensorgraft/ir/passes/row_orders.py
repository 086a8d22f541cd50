"""Leaves rows in whatever order they come, for as long as every layer treats each row alike.

Attention within windows pads, rolls and cuts an image, then undoes all that for the residual sum. Here each
run of such moves becomes one selection, and the sum stays in the windows' order until the next are cut.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.batch import separate_samples, with_first_axes
from tensorgraft.ir.expression import Result
from tensorgraft.ir.layer import Conv, Copy, Layer, Normalise, Pointwise, Resample, Window
from tensorgraft.ir.passes.reshaping import keeps_order, only_reshapes
from tensorgraft.ir.passes.rewriting import as_pointwise, has_table, redirected
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import Tensor, unused_name
from tensorgraft.shapes.dim import Dims, all_fixed, fixed, is_free, per_sample, quotient

Rows = NDArray[np.int32]  # for each row of one tensor, a row of another, or -1 for zeros
Shape = Dims


def with_rows_left_in_place(program: Program) -> Program:
    """The program itself if it moves rows at most once. Otherwise its new layers are yet to be fused."""
    batch = separate_samples(program)
    if batch and all(quotient(tensor.shape[0], batch) for tensor in program.tensors.values()):
        sample = with_first_axes(program, batch, 1)
        result = with_rows_left_in_place(sample)
        return program if result is sample else with_first_axes(result, 1, batch)
    if any(is_free(*tensor.shape) for tensor in program.tensors.values()):  # the orders are tables of rows
        return program
    moves = {layer: rows for layer in program.layers if (rows := _moved_rows(program, layer)) is not None}
    if sum(not _in_order(rows) for rows in moves.values()) < 2:
        return program
    return _Reordering(program, moves).result()


def moving(program: Program) -> tuple[int, int]:
    """How many layers only move or combine elements, and how many elements they write."""
    layers = (layer for layer in program.layers if isinstance(layer, Copy | Resample | Pointwise))
    written = [program.tensors[x.output] for x in layers if not (isinstance(x, Copy) and only_reshapes(x))]
    return len(written), sum(per_sample(tensor.rows * tensor.channels) for tensor in written)


def _moved_rows(program: Program, layer: Layer) -> Rows | None:
    if not isinstance(layer, Copy | Resample):
        return None
    source, output = program.tensors[layer.input], program.tensors[layer.output]
    if (source.dtype, source.channels) != (output.dtype, output.channels) or len(source.shape) < 2:
        return None
    rows = _numbered(source).reshape(all_fixed(source.shape[:-1]))
    if isinstance(layer, Copy):
        return rows.transpose(layer.order[:-1]).ravel() if layer.order[-1] == rows.ndim else None
    if layer.axes[-1] or not layer.selects or (layer.fills and layer.fill != 0):
        return None
    for axis, taps in enumerate(layer.axes):
        if isinstance(taps, Taps):
            beyond = [(0, int(each == axis)) for each in range(rows.ndim)]
            rows = np.pad(rows, beyond, constant_values=-1).take(taps.index[:, 0], axis)
    return rows.ravel()


def _numbered(tensor: Tensor) -> Rows:
    return np.arange(fixed(tensor.rows), dtype=np.int32)


def _in_order(rows: Rows) -> bool:
    return np.array_equal(rows, np.arange(len(rows)))


def _picked(rows: Rows, by: Rows) -> Rows:
    return np.where(by < 0, by, rows[by])


def _inverse(rows: Rows, tensor: Tensor) -> Rows | None:
    """If these are all the tensor's rows, each once."""
    order = np.argsort(rows).astype(np.int32)
    return order if np.array_equal(rows[order], _numbered(tensor)) else None


@dataclass(frozen=True, eq=False)
class _View:
    """Where the rows of one of the old program's tensors are in the new one."""

    tensor: str
    rows: Rows


class _Reordering:
    def __init__(self, program: Program, moves: dict[Layer, Rows]) -> None:
        self._program, self._moves = program, moves
        self._tensors = dict(program.tensors)
        self._layers: list[Layer] = []
        self._views: dict[str, _View] = {}
        self._selections: dict[tuple[str, bytes], str] = {}
        self._reshapes: dict[tuple[str, Tensor], str] = {}

    def result(self) -> Program:
        for layer in self._program.layers:
            if self._only_moves(layer):
                self._views[layer.output] = self._moved(layer)
            elif layer in self._moves:
                moved = self._declare(layer.output, replace(self._tensors[layer.output], origin=None))
                self._views[moved] = self._moved(layer)
                self._add(as_pointwise(layer, moved))
            else:
                self._add(self._regrouped(layer) if isinstance(layer, Copy) else layer)
        return replace(self._program, tensors=self._tensors, layers=tuple(self._layers))

    def _regrouped(self, copy: Copy) -> Copy:
        """Of a copy that moves rows and joins them, as when patches are merged, only the joining is left."""
        source = self._tensors[copy.input]
        if copy.input not in self._views or keeps_order(copy) or copy.order[-1] != len(copy.order) - 1:
            return copy
        view = self._view(copy.input)
        moved = self._declare(copy.input, replace(source, shape=(1, source.rows, source.channels)))
        rows = view.rows.reshape(all_fixed(source.shape[:-1])).transpose(copy.order[:-1]).ravel()
        self._views[moved] = _View(view.tensor, rows)
        return replace(copy, input=moved, order=(0, 1, 2))

    def _only_moves(self, layer: Layer) -> bool:
        inner = layer.output not in self._program.outputs
        return layer in self._moves and inner and isinstance(layer.epilogue, Result)

    def _view(self, name: str) -> _View:
        return self._views.get(name) or _View(name, _numbered(self._tensors[name]))

    def _moved(self, layer: Layer) -> _View:
        view = self._view(layer.reads[0])
        return _View(view.tensor, _picked(view.rows, self._moves[layer]))

    def _add(self, layer: Layer) -> None:
        name, tensor = layer.output, self._tensors[layer.output]
        if name in self._program.outputs or not self._by_row(layer):
            for old in filter(self._views.__contains__, layer.reads):
                whole = self._tensors[old]
                layer = redirected(layer, old, self._read(old, _numbered(whole), whole.shape[:-1]))
            self._layers.append(layer)
            return
        order, shape = self._order_wanted(layer) or self._order_at_hand(layer)
        for old in layer.reads:
            layer = redirected(layer, old, self._read(old, order, shape))
        output = self._declare(name, replace(tensor, shape=(*shape, tensor.channels)))
        self._views[name] = _View(output, np.argsort(order).astype(np.int32))
        self._layers.append(replace(layer, output=output))

    def _by_row(self, layer: Layer) -> bool:
        if not isinstance(layer, Conv | Normalise | Pointwise) or not layer.reads:
            return False
        shapes = {self._tensors[name].shape[:-1] for name in (layer.output, *layer.reads)}
        return (
            not has_table(layer)
            and len(shapes) == 1
            and (not isinstance(layer, Conv) or layer.window == Window())
        )

    def _order_wanted(self, layer: Layer) -> tuple[Rows, Shape] | None:
        """A normalisation takes the order that its result is moved to, as the next sum will."""
        name, rows = layer.output, _numbered(self._tensors[layer.output])
        while len(readers := self._program.readers[name]) == 1 and self._only_moves(readers[0]):
            name, rows = readers[0].output, _picked(rows, self._moves[readers[0]])
        permuted = name != layer.output and _inverse(rows, self._tensors[layer.output]) is not None
        return (rows, self._tensors[name].shape[:-1]) if permuted and isinstance(layer, Normalise) else None

    def _order_at_hand(self, layer: Layer) -> tuple[Rows, Shape]:
        """The order that takes the fewest new selections."""
        tensor, views = self._tensors[layer.output], [self._view(name) for name in layer.reads]

        def selections(order: Rows) -> int:
            wanted = [_View(view.tensor, view.rows[order]) for view in views]
            return sum(not self._whole(x) and _key(x) not in self._selections for x in wanted)

        held = ((view, self._tensors[view.tensor]) for view in reversed(views))
        choices = [(rows, x.shape[:-1]) for view, x in held if (rows := _inverse(view.rows, x)) is not None]
        own = _numbered(tensor), tensor.shape[:-1]
        order, shape = min([*choices, own], key=lambda choice: selections(choice[0]))
        # In a selection's own shape, a sum can be its epilogue.
        return order, (1, tensor.rows) if selections(order) and isinstance(layer, Pointwise) else shape

    def _whole(self, view: _View) -> bool:
        return len(view.rows) == self._tensors[view.tensor].rows and _in_order(view.rows)

    def _read(self, old: str, order: Rows, shape: Shape) -> str:
        """A tensor of that shape with the rows of an old one in this order."""
        like, view = self._tensors[old], self._view(old)
        view, source = _View(view.tensor, view.rows[order]), self._tensors[view.tensor]
        name = view.tensor
        if not self._whole(view):
            if _key(view) not in self._selections:
                flat = self._reshaped(name, replace(source, shape=(1, source.rows, source.channels)))
                output = self._declare(old, replace(like, shape=(1, len(order), like.channels)))
                axes = None, Taps(view.rows[:, None]), None
                self._layers.append(Resample(nodes=self._nodes(old), input=flat, output=output, axes=axes))
                self._selections[_key(view)] = output
            name = self._selections[_key(view)]
        origin = like.origin or self._tensors[name].origin
        return self._reshaped(name, replace(like, shape=(*shape, like.channels), origin=origin))

    def _nodes(self, name: str) -> tuple[str, ...]:
        """Those of the moves that lead to a tensor."""
        layer = self._program.writer.get(name)
        return (*layer.nodes, *self._nodes(layer.reads[0])) if layer and self._only_moves(layer) else ()

    def _reshaped(self, name: str, tensor: Tensor) -> str:
        if self._tensors[name] == tensor:
            return name
        if (name, tensor) not in self._reshapes:
            output, order = self._declare(name, tensor), tuple(range(len(self._tensors[name].shape)))
            self._layers.append(Copy(nodes=(), input=name, output=output, order=order))
            self._reshapes[name, tensor] = output
        return self._reshapes[name, tensor]

    def _declare(self, stem: str, tensor: Tensor) -> str:
        name = unused_name(f"{stem}@rows{len(self._tensors)}", self._tensors)
        self._tensors[name] = tensor
        return name


def _key(view: _View) -> tuple[str, bytes]:
    return view.tensor, view.rows.tobytes()
