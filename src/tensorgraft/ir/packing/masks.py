"""Finds the mask that marks a program's padding, and the attention layers that give padded keys no weight."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tensorgraft.ir import reference, tables
from tensorgraft.ir.expression import (
    Apply,
    Constant,
    Expression,
    Leaf,
    Load,
    constant,
    loads,
    substitute,
    walk,
)
from tensorgraft.ir.layer import Attention, Copy, Pointwise
from tensorgraft.ir.packing.batch import PaddedBatch
from tensorgraft.ir.packing.values import Values
from tensorgraft.ir.passes.reshaping import keeps_order
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program
from tensorgraft.shapes.dim import product, shape_at

_VISIBLE = -1e3  # beside a score with this added, a hidden one still has no weight
_MARKS = (0.0, None), (0.0, 1.0), (1.0, 0.0), (-math.inf, 0.0)  # for padding and for real tokens


class Padding:
    """What a program's tensors and attention masks come to at the padding of one batch."""

    def __init__(self, program: Program, batch: PaddedBatch) -> None:
        self.batch, self._program = batch, program
        self.padded, self._real = (Values(program, batch, real=real) for real in (False, True))
        self._from_data = set(program.inputs)
        for layer in program.layers:
            if not self._from_data.isdisjoint(layer.reads):
                self._from_data.add(layer.output)
        self._static: dict[str, reference.Array] = {}

    def is_hidden_from(self, layer: Attention) -> bool:
        """Whether no real query gives a padded key any weight.

        Each has to see some real key. A query whose keys are all hidden attends to all of them alike.
        """
        keys = self._program.tensors[layer.key].shape[:2]
        if layer.mask is None or keys != (self.batch.sequences, self.batch.length):
            return False
        if not self.padded.at_keys(layer.mask).hides:
            return False
        real = self._real.at_keys(layer.mask)
        return real.exact >= _VISIBLE if real.exact is not None else self._sees_a_key(layer, layer.mask)

    def _sees_a_key(self, layer: Attention, mask: Expression) -> bool:
        """Whether a mask of positions, such as a sliding window, shows a token itself at the usual sizes.

        If the queries are not the tokens, it has to show them the first token.
        """
        queries, keys = shape_at((self._program.tensors[layer.query].shape[1], self.batch.length), {})
        query = np.arange(queries)
        key = query if self._program.tensors[layer.query].shape[1] == self.batch.length else 0 * query

        def seen(leaf: Leaf) -> Expression:
            if isinstance(leaf, Load) and (value := self._real.at_keys(leaf).exact) is not None:
                return constant(value)
            if not isinstance(leaf, Load | Constant):
                return leaf
            array = leaf.value if isinstance(leaf, Constant) else self._computed(leaf.tensor)
            array = tables.fitted(np.array(array, ndmin=4), (1, layer.heads, queries, keys))
            return constant(array[:, :, query % array.shape[2], key % array.shape[3]])

        others = (name for name in loads(mask) if self._real.at_keys(Load(name)).exact is None)
        if not self._from_data.isdisjoint(others):
            return False
        return bool((reference.evaluate(substitute(mask, seen), None, {}) >= _VISIBLE).all())

    def _computed(self, name: str) -> reference.Array:
        """A tensor that depends on sizes alone."""
        if name not in self._static:
            part = replace(self._program, inputs=(), layers=schedule(self._program.writer, [name]))
            self._static[name] = reference.decode(reference.trace(part, [], {})[name], part.tensors[name])
        return self._static[name]


def find_padding(program: Program) -> Padding | None:
    """The padding that the first attention layer to hide any does hide."""
    tried = set[PaddedBatch]()
    for layer in program.layers:
        if isinstance(layer, Attention) and layer.mask is not None:
            for batch in _candidates(program, layer, layer.mask):
                if batch not in tried and (padding := Padding(program, batch)).is_hidden_from(layer):
                    return padding
                tried.add(batch)
    return None


def per_token_outputs(program: Program, padding: Padding) -> set[str]:
    """The outputs that have a value for each token. Their shape cannot tell, as other sizes may be equal."""
    batch, tensors = padding.batch, program.tensors
    keys = [x.key for x in program.layers if isinstance(x, Attention) and padding.is_hidden_from(x)]
    earlier = (layer.output for layer in schedule(program.writer, keys))
    found = {name for name in earlier if batch.token_rows(tensors[name].shape)}
    for layer in program.layers:
        if isinstance(layer, Attention):
            follows = layer.query in found
        else:
            follows = batch.keeps_tokens_apart(layer, tensors) and not found.isdisjoint(layer.reads)
        if follows:
            found.add(layer.output)
    return {x for x in found & {*program.outputs} if tensors[x].shape[:2] == (batch.sequences, batch.length)}


def _candidates(program: Program, layer: Attention, mask: Expression) -> Iterator[PaddedBatch]:
    """The earliest tensors first, as more of the program can be computed from them."""
    sequences, length, _ = program.tensors[layer.key].shape
    for name in loads(mask):
        if program.tensors[name].shape != (sequences, 1, 1, length) or length == 1:
            continue
        chain, formulas = [name], [mask]
        while writer := program.writer.get(chain[-1]):
            copies = isinstance(writer, Pointwise) or (isinstance(writer, Copy) and keeps_order(writer))
            if not copies or [product(program.tensors[x].shape) for x in writer.reads] != [
                sequences * length
            ]:
                break
            chain.append(writer.reads[0])
            formulas.append(writer.epilogue)
        marks = [*_MARKS, *((number, None) for formula in formulas for number in _compared(formula))]
        for source in reversed(chain):
            if program.tensors[source].channels == length and not program.tensors[source].encoding:
                yield from (PaddedBatch(sequences, length, source, *each) for each in marks)


def _compared(formula: Expression) -> Iterator[float]:
    """The numbers that it tests for, such as the number of the padding token."""
    for node in walk(formula):
        if isinstance(node, Apply) and node.operator == "Equal":
            yield from (x.value.item() for x in node.operands if isinstance(x, Constant) and not x.value.ndim)
