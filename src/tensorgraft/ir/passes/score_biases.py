"""Adds up the selections that bias an attention's scores in a layer of their own.

DeBERTa gathers one bias along the queries and one along the keys. Attention would load those an element at a
time, and spill registers. A pointwise kernel reads both in order, and leaves a tensor that loads as vectors.
"""

from dataclasses import replace

from tensorgraft.ir.expression import Apply, Constant, Expression, Load, fold, loads, walk
from tensorgraft.ir.layer import Attention, Copy, Layer, Pointwise, Resample
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16, unused_name
from tensorgraft.ir.verify import verified


def with_score_biases_summed(program: Program) -> Program:
    tensors, layers = dict(program.tensors), list[Layer]()
    for layer in program.layers:
        if isinstance(layer, Attention) and layer.mask and (total := _summed_selections(program, layer.mask)):
            name = unused_name(f"{layer.output}@bias", tensors)
            tensors[name] = replace(tensors[loads(total)[0]], origin=None)
            layers.append(Pointwise(nodes=(), output=name, epilogue=total))
            layers.append(replace(layer, mask=_replaced(layer.mask, total, Load(name))))
        else:
            layers.append(layer)
    if len(layers) == len(program.layers):
        return program
    return verified(replace(program, tensors=tensors, layers=tuple(layers)), "summing score biases")


def _summed_selections(program: Program, mask: Expression) -> Expression | None:
    """The first sum of two 16-bit selections of one shape, each scaled down so that it cannot overflow."""

    def selection(term: Expression) -> object:
        match term:
            case Apply("Mul", (Load(name), Constant(factor))) if not factor.ndim and abs(factor) <= 0.5:
                tensor = program.tensors[name]
                narrow = tensor.dtype in (FLOAT16, BFLOAT16)
                return narrow and _is_selected(program, name) and (tensor.shape, tensor.dtype)
        return None

    for node in walk(mask):
        match node:
            case Apply("Add", (first, second)) if (kind := selection(first)) and kind == selection(second):
                return node
    return None


def _is_selected(program: Program, name: str) -> bool:
    writer = program.writer.get(name)
    return _is_selected(program, writer.input) if isinstance(writer, Copy) else isinstance(writer, Resample)


def _replaced(root: Expression, old: Expression, new: Expression) -> Expression:
    def visit(node: Expression, operands: list[Expression]) -> Expression:
        return (
            new if node is old else Apply(node.operator, tuple(operands)) if isinstance(node, Apply) else node
        )

    return fold(root, visit)
