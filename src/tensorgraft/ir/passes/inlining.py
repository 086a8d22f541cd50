"""Merges `Indexed` layers, so that a chain of index arithmetic is one kernel.

A merged layer stands for no single ONNX node, so this is only for backends that generate code.
"""

from dataclasses import replace

from tensorgraft.ir import terms
from tensorgraft.ir.layer import Indexed, Layer
from tensorgraft.ir.passes.index_checks import unchecked
from tensorgraft.ir.passes.rewriting import standing_for
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program
from tensorgraft.ir.terms import INT32, Position, Read, Term
from tensorgraft.ir.verify import verified
from tensorgraft.shapes.dim import at_most

_MOST_TERMS = 256  # beyond them a kernel is slow to compile


def with_indexed_inlined(program: Program) -> Program:
    """A layer with no loop moves into its only reader, unless that would repeat it in a loop."""
    if not any(isinstance(layer, Indexed) for layer in program.layers):
        return program
    bare = (replace(x, result=None, operands=()) if isinstance(x, Indexed) else x for x in program.layers)
    program = replace(program, layers=tuple(bare))
    writer: dict[str, Layer] = {}
    kept = {*program.outputs, *(name for layer in program.layers for name, _ in unchecked(layer))}
    for layer in program.layers:
        for name in layer.reads:
            private = len(program.readers[name]) == 1 and name not in kept
            if private and isinstance(layer, Indexed) and isinstance(first := writer.get(name), Indexed):
                layer = _merged(program, first, layer) or layer
        writer[layer.output] = layer
    layers = schedule(writer, program.outputs)
    tensors = {name: program.tensors[name] for name in (*program.inputs, *(x.output for x in layers))}
    return verified(replace(program, layers=layers, tensors=tensors), "inlining indexed layers")


def _merged(program: Program, first: Indexed, second: Indexed) -> Indexed | None:
    if terms.loop_steps(first.body) != 1 or terms.loop_steps(second.body) != 1:
        return None

    def element(read: Term) -> Term:
        if not (isinstance(read, Read) and isinstance(read.source, str) and read.source == first.output):
            return read
        places: dict[Term, Term] = {
            x: _within(place, x) for x, place in zip(first.axes, read.index, strict=True)
        }
        value = terms.rewritten(first.body, lambda x: places.get(x, x))
        return value.to(program.tensors[first.output].dtype).to(read.dtype)

    body = terms.rewritten(second.body, element)
    small = sum(1 for _ in terms.walk(body)) <= _MOST_TERMS
    checks = tuple(dict.fromkeys(first.unchecked + second.unchecked))
    return replace(standing_for(second, first), body=body, unchecked=checks) if small else None


def _within(place: Term, axis: Position) -> Term:
    if isinstance(place, Position) and at_most(place.size, axis.size):
        return place
    return terms.clip(place.to(terms.INT64), 0, axis.size - 1).to(INT32)
