"""The IR verifier. It runs between passes, so that a pass which breaks a program fails there, by name."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import assert_never

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import Constant, Expression, Load, Result, walk
from tensorgraft.ir.layer import (
    Attention,
    Composite,
    Concat,
    Conv,
    Copy,
    ExtraOutput,
    Indexed,
    Iota,
    Layer,
    Lookup,
    MatMul,
    Normalise,
    Opaque,
    Pointwise,
    Pool,
    Recurrent,
    Reduce,
    Resample,
    Take,
    kind_of,
)
from tensorgraft.ir.program import Program
from tensorgraft.shapes.dim import Dim, Dims, is_free, product
from tensorgraft.shapes.guards import simplified


class InvalidProgram(AssertionError):
    """A fault of the compiler, never of the model."""


def verified(program: Program, after: str) -> Program:
    """The program, if it is well formed. `after` names the pass that made it."""
    if problem := next(_problems(program), None):
        raise InvalidProgram(f"After {after}: {problem}. This is a fault in tensorgraft.")
    return program


def _problems(program: Program) -> Iterator[str]:
    written = set(program.inputs)
    for layer in program.layers:
        where = f"the {type(layer).__name__} layer that writes '{layer.output}'"
        if layer.output in written:
            yield f"{where} is not its only writer"
        for name in layer.reads:
            if name not in written:
                yield f"{where} reads '{name}' before it is written"
        if undeclared := {layer.output, *layer.reads} - program.tensors.keys():
            yield f"{where} uses '{min(undeclared)}', which is not declared"
        yield from (f"{where} {problem}" for problem in _layer_problems(program, layer))
        written.add(layer.output)
    for name in program.outputs:
        if name not in written or name in program.inputs:
            yield f"no layer writes the output '{name}'"
    for name in written:
        tensor = program.tensors[name]
        if not tensor.shape or 0 in tensor.shape:
            yield f"'{name}' has shape {tensor.shape}"
        if tensor.encoding and tensor.encoding.scale.shape != (tensor.channels,):
            yield f"'{name}' lacks a scale for each channel"


def _layer_problems(program: Program, layer: Layer) -> Iterator[str]:
    shape = program.tensors[layer.output].shape
    yield from _formula_problems(program, layer.epilogue, shape, has_result=not isinstance(layer, Pointwise))
    if not _follows(program, layer, shape):
        shapes = ", ".join(str(program.tensors[name].shape) for name in layer.reads)
        yield f"cannot give shape {shape} from {shapes}"
    if isinstance(layer, Reduce | Normalise | Take):
        domain = layer.shape if isinstance(layer, Reduce) else shape
        yield from _formula_problems(program, layer.formulas[1], domain, has_result=False)
    elif isinstance(layer, Attention) and layer.mask is not None:
        scores = shape[0], layer.heads, shape[1], program.tensors[layer.key].shape[1]
        yield from _formula_problems(program, layer.mask, scores, has_result=False)


def _follows(program: Program, layer: Layer, shape: Dims) -> bool:
    """Whether the output's shape suits those of the inputs."""
    tensors, output = program.tensors, program.tensors[layer.output]
    match known := kind_of(layer):
        case Conv():
            source = tensors[known.input]
            channels = known.weight.shape[3] * known.groups, len(known.weight)
            return (source.channels, output.channels) == channels and known.bias.shape == channels[1:]
        case Pool():
            return _same(tensors[known.input].image[::3], output.image[::3])
        case Copy():
            given = tensors[known.input].shape
            return sorted(known.order) == list(range(len(given))) and _same(
                [product(given)], [product(shape)]
            )
        case Resample():
            given = tensors[known.input].shape
            sizes = zip(known.axes, given, shape, strict=False)
            expected = [
                old if m is None else len(m.index) if isinstance(m, Taps) else new for m, old, new in sizes
            ]
            return len(known.axes) == len(given) and _same(expected, shape)
        case Concat(axis=axis):
            parts = [tensors[name].shape for name in known.inputs]
            joined = sum(part[axis] for part in parts)
            return all(_same((*part[:axis], joined, *part[axis + 1 :]), shape) for part in parts)
        case Reduce():
            return _same(
                [product(n for a, n in enumerate(known.shape) if a not in known.axes)], [product(shape)]
            )
        case MatMul():
            left, right = tensors[known.left].shape, tensors[known.right].shape
            depth, width = right[-2:][:: -1 if known.transposed else 1]
            shared = sum(1 for _ in takewhile(lambda size: size == 1, right[:-2]))
            stacks = _same((*right[shared:-2], width), (*shape[shared:-2], shape[-1]))
            return stacks and _same(left, (*shape[:-1], depth))
        case Attention():
            query, key, value = (tensors[name].shape for name in (known.query, known.key, known.value))
            matched = _same((*key[:2], key[2] * known.group), (query[0], value[1], query[2]))
            return matched and _same(shape, (*query[:2], value[2] * known.group))
        case Recurrent():
            directions, gates, units, _ = known.weight.shape
            given = shape[0], shape[1] - known.states, directions * gates * units
            return _same(tensors[known.input].shape, given) and shape[2] == directions * units
        case Lookup():
            return all(_same(tensors[name].shape, shape[:-1]) for name in known.indices)
        case Take():
            return _same(tensors[known.input].shape[:-1], shape[:-1])
        case Indexed():
            return isinstance(known.epilogue, Result) and _same([axis.size for axis in known.axes], shape)
        case Iota():
            return len(shape) == 1
        case Normalise():
            return not is_free(output.channels)
        case Opaque():
            return isinstance(layer.epilogue, Result)
        case ExtraOutput():
            return isinstance(layer.epilogue, Result) and isinstance(program.writer[known.input], Opaque)
        case Pointwise() | Composite():
            return True
        case _:
            assert_never(known)


def _formula_problems(program: Program, root: Expression, shape: Dims, *, has_result: bool) -> Iterator[str]:
    for node in walk(root):
        if isinstance(node, Result) and not has_result:
            yield "uses a result that it does not have"
        elif isinstance(node, Load):
            sizes = program.tensors[node.tensor].shape
            if not _same(
                [full if size == 1 else size for size, full in zip(sizes, shape, strict=False)], shape
            ) or len(sizes) != len(shape):
                yield f"loads '{node.tensor}' of shape {sizes}, which does not broadcast to {shape}"
        elif isinstance(node, Constant):
            pairs = zip(node.value.shape[::-1], shape[::-1], strict=False)
            if node.value.ndim not in (0, 1, len(shape)) or any(
                n not in (1, d) and not is_free(d) for n, d in pairs
            ):
                yield f"has a constant of shape {node.value.shape}, which does not broadcast to {shape}"


def _same(first: Sequence[Dim], second: Sequence[Dim]) -> bool:
    return len(first) == len(second) and all(
        a == b or simplified(a - b) == 0 for a, b in zip(first, second, strict=True)
    )
