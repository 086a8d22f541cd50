"""Whether a program computes each sample of a free batch on its own, so that a batch can run in slices."""

from dataclasses import replace

from tensorgraft.ir import terms
from tensorgraft.ir.axes import Strided
from tensorgraft.ir.expression import Constant, Count, walk
from tensorgraft.ir.layer import (
    Composite,
    Concat,
    Copy,
    Indexed,
    Iota,
    Layer,
    MatMul,
    Opaque,
    Reduce,
    Resample,
    Take,
)
from tensorgraft.ir.program import Program
from tensorgraft.shapes.dim import BATCH, Dim, Expr, content, is_free, quotient, symbols_of


def separate_samples(program: Program) -> Expr | None:
    """The batch, if it leads every tensor that has it and no layer mixes values along it."""
    shapes = [tensor.shape for tensor in program.tensors.values()]
    symbol = next((s for s in symbols_of(*(shape[0] for shape in shapes)) if s.name == BATCH), None)
    if symbol is None:
        return None
    batch = symbol.dim

    def uses(*dims: Dim) -> bool:
        return symbol in symbols_of(*dims)

    def keeps_apart(layer: Layer) -> bool:
        shape = program.tensors[layer.output].shape
        reads = [program.tensors[name].shape for name in layer.reads]
        leaves = [leaf for formula in layer.formulas for leaf in walk(formula)]
        if any(isinstance(leaf, Count) and uses(leaf.size) for leaf in leaves):
            return False
        if isinstance(layer, Indexed) and uses(*terms.sizes_used(layer.body)):
            return False
        if not uses(shape[0]):
            return not any(uses(each[0]) for each in reads)
        tables = (leaf.value.shape for leaf in leaves if isinstance(leaf, Constant))
        if any(len(table) >= len(shape) and content(shape[0]) % table[0] for table in tables):
            return False
        match layer:
            case Copy(order=(first, *_)):
                return first == 0
            case Resample(axes=(first_axis, *_)):
                return first_axis is None or (isinstance(first_axis, Strided) and reads[0][0] == 1)
            case Concat(axis=0) | Iota() | Opaque() | Reduce(axes=range(start=0)):
                return False
            case MatMul():
                return len(shape) > 2 or not uses(program.tensors[layer.right].shape[0])
            case Indexed():
                return reads_own_sample(program, layer)
            case Take():
                return len(shape) > 1
            case Composite():
                return separate_samples(layer.steps) is not None
        return True

    for first, *others in shapes:
        each = quotient(first, batch) if uses(first) else first
        if each is None or uses(each, *others):
            return None
    return batch if all(map(keeps_apart, program.layers)) else None


def reads_own_sample(program: Program, layer: Indexed) -> bool:
    """Whether its first position serves only to index first axes of the same size, and nothing else does."""
    first = layer.axes[0]
    for node in terms.walk(layer.body):
        others = node.operands
        if isinstance(node, terms.Read) and isinstance(node.source, str):
            size = program.tensors[node.source].shape[0]
            if (node.index[0] is first) != (size == first.size) or (size != first.size and is_free(size)):
                return False
            others = node.index[1:] if size == first.size else others
        if first in others:
            return False
    return layer.body is not first


def with_first_axes(program: Program, old: Dim, new: Dim) -> Program:
    """The program for `new` samples in place of `old`. Every tensor must have them."""

    def scaled(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
        return shape[0] // old * new, *shape[1:]

    tensors = {name: replace(tensor, shape=scaled(tensor.shape)) for name, tensor in program.tensors.items()}
    layers = (replace(x, shape=scaled(x.shape)) if isinstance(x, Reduce) else x for x in program.layers)
    return replace(program, tensors=tensors, layers=tuple(layers))
