"""Einsum as transposes, reshapes and MatMul, two factors at a time, now that every size has a name."""

from dataclasses import dataclass

import onnx_ir as ir

from tensorgraft.graph.nodes import constant, standard_op
from tensorgraft.graph.shapes import known_shape
from tensorgraft.graph.simplifying.einsum import Labels, parse_equation
from tensorgraft.graph.specialising.rebuilding import Rebuilder
from tensorgraft.shapes.dim import Dim, is_free, product

_FLOATS = ir.DataType.FLOAT, ir.DataType.FLOAT16


@dataclass(frozen=True)
class _Factor:
    value: ir.Value
    labels: Labels


def contract_einsums(start: Rebuilder) -> None:
    """An equation with a diagonal, or with an axis that broadcasts, is left to the general kernel."""
    for node in [node for node in start.model.graph if standard_op(node) == "Einsum"]:
        values = [value for value in node.inputs if value is not None and value.dtype in _FLOATS]
        shapes = [shape for value in values if (shape := known_shape(value)) and 0 not in shape]
        parsed = parse_equation(node.attributes.get_string("equation", ""), list(map(len, shapes)))
        if len(shapes) < len(node.inputs) or parsed is None:
            continue
        given, wanted = parsed
        pairs = {
            pair
            for labels, shape in zip(given, shapes, strict=True)
            for pair in zip(labels, shape, strict=True)
        }
        if len(sizes := dict(pairs)) == len(pairs) and all(
            len(set(labels)) == len(labels) for labels in given
        ):
            _Contraction(start.at(node), sizes).write(list(map(_Factor, values, given)), wanted)


@dataclass(frozen=True)
class _Contraction:
    builder: Rebuilder
    sizes: dict[str | int, Dim]

    def write(self, factors: list[_Factor], wanted: Labels) -> None:
        total, *others = sorted(factors, key=lambda factor: factor.value.const_value is not None)
        while others:
            right = others.pop(0)
            needed = [*wanted, *(label for factor in others for label in factor.labels)]
            left = self._summed(total, needed + right.labels)
            total = self._product(left, self._summed(right, needed + left.labels), needed)
        result = self._arranged(self._summed(total, wanted), wanted)
        self.builder.finish(self.builder.add("Identity", result) if result is factors[0].value else result)

    def _summed(self, x: _Factor, needed: Labels) -> _Factor:
        if not (axes := [axis for axis, label in enumerate(x.labels) if label not in needed]):
            return x
        kept = [label for label in x.labels if label in needed]
        return _Factor(self.builder.add("ReduceSum", x.value, axes, keepdims=0), kept)

    def _product(self, left: _Factor, right: _Factor, needed: Labels) -> _Factor:
        stack = [label for label in left.labels if label in right.labels and label in needed]
        summed = [label for label in left.labels if label in right.labels and label not in needed]
        rows = [label for label in left.labels if label not in right.labels]
        columns = [label for label in right.labels if label not in left.labels]
        # A free batch stays first, as an axis of the stack along which the other factor broadcasts.
        leading = rows[:1] if stack and rows[:1] == left.labels[:1] and is_free(self.sizes[rows[0]]) else []
        rows = rows[len(leading) :]
        outer: list[Labels] = [[label] for label in leading + stack]
        matrices = (
            self._grouped(left, [*outer, rows, summed]),
            self._grouped(right, [*outer[len(leading) :], summed, columns]),
        )
        labels = leading + stack + rows + columns
        result = self.builder.add("MatMul", *matrices)
        return _Factor(self.builder.reshape(result, [self.sizes[label] for label in labels]), labels)

    def _grouped(self, x: _Factor, groups: list[Labels]) -> ir.Value:
        value = self._arranged(x, [label for group in groups for label in group])
        return self.builder.reshape(
            value, [product(self.sizes[label] for label in group) for group in groups]
        )

    def _arranged(self, x: _Factor, labels: Labels) -> ir.Value:
        order = list(map(x.labels.index, labels))
        if labels == x.labels:
            return x.value
        if (array := constant(x.value)) is not None:
            return self.builder.editor.constant(
                f"{self.builder.node.name}/arranged", array.transpose(order).copy()
            )
        return self.builder.add("Transpose", x.value, perm=order)
