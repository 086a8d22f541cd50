"""Where a program must test for NaN and infinity, and where it must put NaN back.

Rounding to 8 bits turns a non-finite value into a plausible number. So a `Check` tests the values that are
about to be rounded, wherever they come from a float input through float tensors alone. A sample that fails
gets NaN in the last layers that depend on them, as it would in float. A -inf attention mask, or a NaN that
the model itself replaces, never reaches such a rounding.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tensorgraft.ir.batch import separate_samples
from tensorgraft.ir.expression import Apply, Constant, Expression, Load, Result, constant, walk
from tensorgraft.ir.layer import (
    Composite,
    Concat,
    Conv,
    Copy,
    ExtraOutput,
    Indexed,
    Layer,
    MatMul,
    Opaque,
    Pointwise,
    Recurrent,
    Reduce,
    Resample,
)
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import Tensor, is_real
from tensorgraft.shapes.dim import Dim, Dims, all_fixed, is_free, product, quotient

_COMPARISONS = "Less", "LessOrEqual", "Equal"


@dataclass(frozen=True, eq=False)
class Check:
    tested: tuple[str, ...]  # tensors whose values are tested before they are rounded
    # The input that the one tested tensor is a rescaled copy of, if it is: a fault can be looked up there.
    source: str | None
    dependents: frozenset[str]  # the tested tensors and all that is computed from them
    # For a sample that fails, these tensors' layers take NaN for their result and the dependents they load.
    poisoned: frozenset[str]
    samples: Dim  # the first axis of every dependent splits into so many independent parts


def find_checks(program: Program) -> list[Check]:
    """Tested tensors that poison the same layers share a check, unless they have a `source`."""
    groups: dict[tuple[str | None, str | None, frozenset[str]], list[str]] = {}
    tails = {name: _poisonable(program, name) for name in program.outputs}
    for name in _tested(program):
        dependents, source = _dependents(program, [name]), _source(program, program.writer[name])
        poisoned = frozenset().union(*tails.values()) & dependents - {name}
        if poisoned:
            groups.setdefault((source, source and name, poisoned), []).append(name)
    checks = []
    for (source, _, poisoned), tested in groups.items():
        dependents = _dependents(program, tested)
        checks.append(
            Check(tuple(tested), source, dependents, poisoned, _samples(program, dependents, source))
        )
    return checks


def with_flags(program: Program, flags: Mapping[Check, str], cleared: Iterable[Check]) -> Program:
    """The program with a tensor of a flag a sample for each check, and first the layers that clear some."""
    tensors = {name: Tensor((check.samples, 1), np.dtype(np.int32), None) for check, name in flags.items()}
    clearing = (Pointwise(nodes=(), output=flags[check], epilogue=constant(0)) for check in cleared)
    return replace(program, tensors={**program.tensors, **tensors}, layers=(*clearing, *program.layers))


def _tested(program: Program) -> list[str]:
    tensors, tested = program.tensors, []
    before_8_bits = {name for name, tensor in tensors.items() if tensor.encoding}
    for layer in reversed(program.layers):
        if layer.output in before_8_bits:
            before_8_bits.update(layer.reads)
    exposed = {name for name in program.inputs if is_real(tensors[name]) and not tensors[name].encoding}
    for layer in program.layers:
        name = layer.output
        if name not in before_8_bits or not is_real(tensors[name]) or exposed.isdisjoint(layer.reads):
            continue
        # A float convolution would pass the fault on, and its input is cheaper to test than its output.
        convolved = name not in program.outputs and all(
            isinstance(reader, Conv) and reader.input == name for reader in program.readers[name]
        )
        if tensors[name].encoding or (convolved and _source(program, layer)):
            tested.append(name)
        else:
            exposed.add(name)
    return tested


def _source(program: Program, layer: Layer) -> str | None:
    """The input whose elements the layer only reorders, scales and shifts, if it does no more."""
    if (
        not isinstance(layer, Copy | Pointwise)
        or len(layer.reads) != 1
        or layer.reads[0] not in program.inputs
    ):
        return None
    sizes = {product(program.tensors[name].shape) for name in (*layer.reads, layer.output)}
    leaf = _under_affine(layer.epilogue)
    return (
        layer.reads[0]
        if len(sizes) == 1 and isinstance(leaf, Result if isinstance(layer, Copy) else Load)
        else None
    )


def _under_affine(node: Expression) -> Expression:
    match node:
        case Apply("Add" | "Sub" | "Mul" | "Div", (inner, Constant())):
            return _under_affine(inner)
        case Apply("Add" | "Sub" | "Mul", (Constant(), inner)):
            return _under_affine(inner)
    return node


def _dependents(program: Program, names: Iterable[str]) -> frozenset[str]:
    found = set(names)
    for layer in program.layers:
        if not found.isdisjoint(layer.reads):
            found.add(layer.output)
    return frozenset(found)


def _poisonable(program: Program, output: str) -> set[str]:
    """The layers to poison for one output.

    That is its own, unless its float tail compares values or makes integers, as IsNaN and ArgMax do. Then
    the NaN goes in where the tail starts, and the model treats it as it would in float.
    """
    tensors, tail, starts, pending = program.tensors, set(), set(), [output]
    while pending:
        if (name := pending.pop()) in tail or name not in program.writer:
            continue
        tail.add(name)
        layer = program.writer[name]
        passes_on = isinstance(
            layer,
            Pointwise
            | Copy
            | Resample
            | Concat
            | Recurrent
            | Reduce
            | Composite
            | Indexed
            | Opaque
            | ExtraOutput,
        )
        if not passes_on or any(tensors[read].encoding for read in layer.reads):
            starts.add(name)
        pending += [read for read in (layer.reads if passes_on else ()) if not tensors[read].encoding]
    nodes = (node for name in tail for node in walk(program.writer[name].epilogue))
    compares = any(isinstance(node, Apply) and node.operator in _COMPARISONS for node in nodes)
    compares |= any(
        isinstance(program.writer[name], Indexed | Opaque) for name in tail
    )  # which have no epilogue
    return starts if compares or not all(is_real(tensors[name]) for name in tail) else {output}


def _samples(program: Program, dependents: Iterable[str], source: str | None) -> Dim:
    """A free batch, or the most parts of the first axis that no layer mixes."""
    shapes = [program.tensors[name].shape for name in (*dependents, *filter(None, [source]))]
    if any(len(shape) < 2 for shape in shapes):
        return 1
    if is_free(*(shape[0] for shape in shapes)):
        batch = separate_samples(program)
        return batch if batch and all(quotient(shape[0], batch) for shape in shapes) else 1
    if any(_mixes_first_axis(program.writer[name], program.tensors[name].shape) for name in dependents):
        return 1
    return math.gcd(*all_fixed(shape[0] for shape in shapes))


def _mixes_first_axis(layer: Layer, shape: Dims) -> bool:
    match layer:
        case Copy(order=order) | Composite(order=order) if order[0] != 0:
            return True
        case Composite(steps=steps):
            return any(_mixes_first_axis(step, steps.tensors[step.output].shape) for step in steps.layers)
        case Opaque():
            return True
        case Resample(axes=axes):
            return axes[0] is not None
        case Concat(axis=axis):
            return axis == 0
        case Reduce(axes=axes):
            return axes.start == 0
        case MatMul():
            return len(shape) == 2
        case Indexed():
            return True
    return False
