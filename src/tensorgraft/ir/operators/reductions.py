"""Operators that reduce axes. Axes that lie apart in a tensor are reduced in turn."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from tensorgraft.ir.expression import RESULT, Expression, Load, apply, compact, count
from tensorgraft.ir.layer import Reduce, Reduction
from tensorgraft.ir.operators.matcher import is_float
from tensorgraft.ir.operators.program_builder import Order, ProgramBuilder, channels_last, natural
from tensorgraft.ir.operators.selection import require_exact, select, strided
from tensorgraft.ir.operators.table import Unsupported, axis_of, dims, integers, lowers, operand
from tensorgraft.ir.operators.windows import add_global_pool
from tensorgraft.shapes.dim import Dim, is_free, product, upper, usual
from tensorgraft.shapes.guards import limit

Step = Callable[[Expression], Expression]

_EXACT_INDICES = 2**24  # in float32
_LONGEST_RUNNING_SUM = 1024  # each result is summed on its own
_FINITE = float(np.finfo(np.float32).max)


def _same(x: Expression) -> Expression:
    return x


def square(x: Expression) -> Expression:
    return apply("Mul", x, x)


# What is done to each element, the reduction, and what is done to its result.
_RECIPES: Mapping[str, tuple[Step, Reduction, Step]] = {
    "ReduceSum": (_same, "sum", _same),
    "ReduceMean": (_same, "sum", _same),
    "ReduceProd": (_same, "prod", _same),
    "ReduceMax": (_same, "max", _same),
    "ReduceMin": (_same, "min", _same),
    "ReduceL1": (lambda x: apply("Abs", x), "sum", _same),
    "ReduceL2": (square, "sum", lambda x: apply("Sqrt", x)),
    "ReduceSumSquare": (square, "sum", _same),
    "ReduceLogSum": (_same, "sum", lambda x: apply("Log", x)),
}


class Reducer:
    """Adds the layers that reduce expressions over one tensor's shape, along some axes of that tensor."""

    def __init__(
        self, builder: ProgramBuilder, node: ir.Node, shape: Sequence[Dim], axes: Collection[int]
    ) -> None:
        self._builder, self._node, self._shape, self._axes = builder, node, tuple(shape), axes
        self.count = product(shape[axis] for axis in axes)

    def __call__(self, kind: Reduction, x: Expression, epilogue: Expression = RESULT) -> Load:
        """The result, in a scratch tensor of the same rank."""
        shape, runs = self._shape, self._runs()
        for run in runs:
            left = tuple(1 if axis in run else size for axis, size in enumerate(shape))
            output = self._builder.scratch(self._node, left)
            layer = Reduce(
                nodes=(str(self._node.name),), output=output, operand=x, shape=shape, axes=run, kind=kind
            )
            self._builder.add(replace(layer, epilogue=epilogue) if run is runs[-1] else layer)
            x, shape = Load(output), left
        return Load(output)

    def mean(self, x: Expression, then: Step = _same) -> Load:
        return self("sum", x, then(apply("Div", RESULT, count(self.count))))

    def _runs(self) -> list[range]:
        """Adjacent axes go together, and the channels alone."""
        runs: list[range] = []
        for axis in sorted(axis for axis in self._axes if self._shape[axis] != 1) or [max(self._axes)]:
            if runs and axis < len(self._shape) - 1 and product(self._shape[runs[-1].stop : axis]) == 1:
                runs[-1] = range(runs[-1].start, axis + 1)
            else:
                runs.append(range(axis, axis + 1))
        return runs


@lowers(*_RECIPES, "ReduceLogSumExp")
def reduce(builder: ProgramBuilder, node: ir.Node) -> None:
    """Constant axes; the result may not be a scalar."""
    source = operand(node, 0)
    rank = len(dims(source))
    axes = {axis % rank for axis in integers(node, 1, "axes")}
    if not axes and node.attributes.get_int("noop_with_empty_axes"):
        raise Unsupported("a reduction over no axes")
    axes = axes or set(range(rank))
    kept = [axis for axis in range(rank) if axis not in axes]
    pools = node.op_type in ("ReduceMax", "ReduceMean") and is_float(source)
    pools = pools and len(kept) == 2 and kept[0] == 0 and not is_free(dims(source)[kept[1]])
    if pools and channels_last(rank, kept[1]) in builder.orders(source):
        add_global_pool(builder, node, kept[1])
        return
    if source in builder.expanded and rank - 1 not in axes:
        order, x, reducer = (
            natural(rank),
            builder.leaf(source, natural(rank)),
            Reducer(builder, node, dims(source), axes),
        )
    else:
        order, x, reducer = along(builder, node, source, axes)
    if node.op_type == "ReduceLogSumExp":
        # An infinite maximum would turn the difference into NaN.
        top = reducer("max", x, apply("Min", apply("Max", RESULT, -_FINITE), _FINITE))
        result = reducer("sum", apply("Exp", apply("Sub", x, top)), apply("Add", apply("Log", RESULT), top))
    else:
        before, kind, after = _RECIPES[node.op_type]
        result = reducer.mean(x) if node.op_type == "ReduceMean" else reducer(kind, before(x), after(RESULT))
    _write(builder, node, result, order, axes)


@lowers("ArgMax", "ArgMin")
def place_of_extreme(builder: ProgramBuilder, node: ir.Node) -> None:
    source, axis = operand(node, 0), axis_of(node, 0)
    size = dims(source)[axis]
    if upper(size) > _EXACT_INDICES:
        require_exact(node, size)
    if last := node.attributes.get_int("select_last_index", 0):
        forwards, source = source, builder.step(source, dims(source))
        select(builder, node, forwards, source, {axis: strided(size - 1, -1, size, size)})
    order, x, reducer = along(builder, node, source, [axis])
    kind: Reduction = "argmax" if node.op_type == "ArgMax" else "argmin"
    _write(
        builder,
        node,
        reducer(kind, x, apply("Sub", count(size - 1), RESULT) if last else RESULT),
        order,
        [axis],
    )


@lowers("CumSum")
def running_sum(builder: ProgramBuilder, node: ir.Node) -> None:
    """Of integers, along a constant axis of up to 1,024 elements."""
    source, output = operand(node, 0), node.outputs[0]
    shape = dims(source)
    axis = integers(node, 1, "axis")[0] % len(shape)
    if is_float(source) or not limit(
        shape[axis], _LONGEST_RUNNING_SUM, f"CumSum node '{node.name}' adds along it"
    ):
        raise Unsupported(
            "a running sum of floats" if is_float(source) else f"an axis of {usual(shape[axis]):,} elements"
        )
    order, length = channels_last(len(shape), axis), shape[axis]
    rows = builder.shape(tensor := builder.read(source, order))[:-1]
    terms = builder.scratch(node, (*rows, 1, length))
    builder.copy((), tensor, natural(len(shape)), terms)
    places = np.arange(upper(length)) * (-1 if node.attributes.get_int("reverse", 0) else 1)
    term, total = (compact(places.reshape(*[1] * len(rows), *sizes)) for sizes in ((1, -1), (-1, 1)))
    counts = apply("Less" if node.attributes.get_int("exclusive", 0) else "LessOrEqual", term, total)
    sums = Reducer(builder, node, (*rows, length, length), [len(shape)])(
        "sum", apply("Mul", counts, Load(terms))
    )
    builder.copy((), sums.tensor, natural(len(shape) + 1), builder.write(output, order))


def along(
    builder: ProgramBuilder, node: ir.Node, source: ir.Value, axes: Collection[int]
) -> tuple[Order, Load, Reducer]:
    """The order that a value is read in, its elements, and the means to reduce these axes of it."""
    order = builder.cheapest_order([source], len(dims(source)))
    tensor = builder.read(source, order)
    return (
        order,
        Load(tensor),
        Reducer(builder, node, builder.shape(tensor), [order.index(axis) for axis in axes]),
    )


def _write(builder: ProgramBuilder, node: ir.Node, result: Load, order: Order, axes: Collection[int]) -> None:
    output, rank = node.outputs[0], len(order)
    if len(dims(output)) < rank:
        kept = sorted(set(order) - set(axes))
        order = tuple(kept.index(axis) for axis in order if axis in kept)
    builder.copy((), result.tensor, natural(rank), builder.write(output, order))
