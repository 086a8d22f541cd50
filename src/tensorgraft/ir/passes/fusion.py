"""Merges layers, so that fewer tensors pass through memory.

A layer merges with the writer of a tensor it reads only if nothing else needs that tensor, so no work is
repeated and every output survives. Values inside a merged layer stay in float32 and are no longer rounded.
"""

import operator
from collections import defaultdict
from dataclasses import replace

from tensorgraft.ir.expression import (
    Apply,
    Constant,
    Expression,
    Load,
    Result,
    loads,
    walk,
)
from tensorgraft.ir.layer import (
    Concat,
    Conv,
    Copy,
    ExtraOutput,
    Indexed,
    Iota,
    Layer,
    Lookup,
    Normalise,
    Opaque,
    Pointwise,
    Reduce,
    Resample,
)
from tensorgraft.ir.passes.activations import with_gelu
from tensorgraft.ir.passes.branches import with_branches_summed
from tensorgraft.ir.passes.folding import fold_affine
from tensorgraft.ir.passes.gated import with_gates_split
from tensorgraft.ir.passes.means import with_means_taken_early
from tensorgraft.ir.passes.projections import with_projections_merged, with_scales_gathered
from tensorgraft.ir.passes.reshaping import (
    Reshaping,
    keeps_order,
    only_reshapes,
    with_epilogues_before_reshapes,
)
from tensorgraft.ir.passes.rewriting import (
    as_pointwise,
    composed,
    inlined,
    redirected,
    rejoined,
    standing_for,
    with_load_replaced,
)
from tensorgraft.ir.passes.row_orders import moving, with_rows_left_in_place
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.passes.tokens import with_unread_tokens_dropped
from tensorgraft.ir.passes.upsampling import with_upsampling_last
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16
from tensorgraft.ir.verify import verified

# Beyond these a kernel runs short of registers and is slow to compile.
MAX_EPILOGUE_NODES = 96
MAX_LOADS = 4

_WITH_SIDE_INPUTS = {
    with_epilogues_before_reshapes: "moving epilogues before reshapes",
    with_means_taken_early: "taking means early",
    with_gates_split: "splitting gated products",
    with_upsampling_last: "upsampling last",
}


def fuse(program: Program, *, side_inputs: bool = True, composites: bool = False) -> Program:
    """A floating-point program with its layers merged and put in order, and without dead layers.

    Without `side_inputs` it forms only what integer libraries run as one operator: any function of one
    tensor, of a copy or of a matrix product; or a clamp of a convolution, a pool or one binary operation.
    Composite layers give way to their steps, unless the backend takes `composites`.
    """
    program = verified(program if composites else inlined(program), "lowering")
    program = _fused(with_branches_summed(program, regroup=side_inputs), side_inputs, "summing branches")
    for rewrite, doing in _WITH_SIDE_INPUTS.items() if side_inputs else ():
        if (rewritten := rewrite(program)) is not program:
            program = _fused(rewritten, side_inputs, doing)
    if side_inputs and (reordered := with_rows_left_in_place(program)) is not program:
        reordered = _fused(reordered, side_inputs, "leaving rows in place")
        if all(map(operator.lt, moving(reordered), moving(program))):
            program = reordered
    program = with_projections_merged(program) if side_inputs else program  # a library would copy the slices
    program = verified(with_scales_gathered(program), "merging projections")
    while (narrowed := with_unread_tokens_dropped(program)) is not program:
        program = _fused(narrowed, side_inputs, "dropping unread tokens")
    return program


def _fused(program: Program, side_inputs: bool, after: str) -> Program:
    fusion = _Fusion(verified(program, after), side_inputs)
    for name in list(fusion.writer):
        while name in fusion.writer and fusion.merge_with_a_writer(fusion.writer[name]):
            pass
    layers = schedule(fusion.writer, program.outputs)
    live = (*program.inputs, *(layer.output for layer in layers))
    tensors = {name: fusion.tensors[name] for name in live}
    return verified(replace(program, layers=layers, tensors=tensors), "fusion")


class _Fusion:
    """The layers as they stand. A merged layer takes the output of the later of its two parts."""

    def __init__(self, program: Program, side_inputs: bool) -> None:
        self.tensors, self.outputs, self.side_inputs = dict(program.tensors), program.outputs, side_inputs
        self.writer: dict[str, Layer] = {}
        self.readers: defaultdict[str, set[Layer]] = defaultdict(set)
        self.depth: defaultdict[str, int] = defaultdict(int)  # convolutions on the longest path to a tensor
        for layer in schedule(program.writer, program.outputs):
            self._add(fold_affine(layer))
            self.depth[layer.output] = isinstance(layer, Conv) + max(
                (self.depth[n] for n in layer.reads), default=0
            )

    def merge_with_a_writer(self, layer: Layer) -> bool:
        if isinstance(layer, Concat) and self._join_parts(layer):
            return True
        writers = [self.writer[n] for n in layer.reads if n in self.writer and n not in self.outputs]
        for first in sorted(writers, key=self._preference, reverse=True):
            merged = self._merged(first, layer)
            if merged is not None and self._allowed(merged) and not self._loses_a_cast(first, layer):
                self._remove(first)
                self._remove(layer)
                self._add(self._tidied(replace(merged, output=layer.output)))
                for reader in list(self.readers[first.output]):
                    self._remove(reader)
                    self._add(redirected(reader, first.output, layer.output))
                return True
        return False

    def _join_parts(self, concat: Concat) -> bool:
        """Parts of one tensor put together again, as in a roll or a rotary embedding, are one selection."""
        private = [
            name for name in concat.inputs if self.readers[name] == {concat} and name not in self.outputs
        ]
        parts = [self.writer[name] for name in private if name in self.writer]
        joined = rejoined(concat, parts) if len(parts) == len(concat.inputs) else None
        names = () if joined is None else (joined.input, *concat.inputs)
        if (
            joined is None
            or len({self.tensors[name].dtype for name in names}) > 1
            or not self._allowed(joined)
        ):
            return False
        for layer in dict.fromkeys((concat, *parts)):
            self._remove(layer)
        self._add(joined)
        return True

    def _tidied(self, layer: Layer) -> Layer:
        """A merged layer in its plainest form."""
        output = self.tensors[layer.output]
        idle = (
            isinstance(layer, Copy) and self.tensors[layer.input].shape == output.shape and keeps_order(layer)
        )
        if idle and not isinstance(layer.epilogue, Result):
            layer = as_pointwise(layer, layer.reads[0])
        return replace(layer, epilogue=with_gelu(layer.epilogue, output.dtype))

    def _preference(self, writer: Layer) -> tuple[bool, bool, int]:
        """Pointwise writers first, which closes diamonds; then the main branch before a shortcut."""
        return isinstance(writer, Pointwise), isinstance(writer, Conv), self.depth[writer.output]

    def _merged(self, first: Layer, second: Layer) -> Layer | None:
        """One layer that does the work of both."""
        middle, output = self.tensors[first.output], self.tensors[second.output]
        renames = isinstance(second, Copy) and only_reshapes(second) and middle.shape == output.shape
        if renames and middle.dtype == output.dtype:
            if output.origin is None:
                self.tensors[second.output] = middle
            return standing_for(first, second)  # whatever else reads the tensor can read it by its new name
        if self.readers[first.output] != {second} or isinstance(first, Indexed | Opaque | ExtraOutput):
            return None
        if isinstance(second, Pointwise) and middle.shape == output.shape and not isinstance(first, Concat):
            epilogue = with_load_replaced(second.epilogue, first.output, first.epilogue)
            return fold_affine(replace(standing_for(first, second), epilogue=epilogue))
        if first.output in loads(second.epilogue):
            return _summed(first, second) if middle.shape == output.shape else None
        match first, second:
            case _, Copy():
                return Reshaping(self.tensors, self.writer).merged(first, second)
            case Pointwise(), Reduce() if middle.shape == second.shape and first.reads and self.side_inputs:
                operand = with_load_replaced(second.operand, first.output, first.epilogue)
                return replace(standing_for(second, first), operand=operand)
            case Pointwise(), Normalise() if middle.shape == output.shape and self.side_inputs:
                operand = with_load_replaced(second.operand, first.output, first.epilogue)
                return replace(standing_for(second, first), operand=operand)
            case Resample(), Resample() if both := composed(first, second):
                return standing_for(both, first)
        return None

    def _allowed(self, layer: Layer) -> bool:
        formulas = (
            [layer.epilogue, layer.operand] if isinstance(layer, Reduce | Normalise) else [layer.epilogue]
        )
        small = all(
            len(loads(f)) <= MAX_LOADS and sum(1 for _ in walk(f)) <= MAX_EPILOGUE_NODES for f in formulas
        )
        return small and (self.side_inputs or _is_one_operator(layer))

    def _loses_a_cast(self, first: Layer, second: Layer) -> bool:
        """Whether the model narrows a type on purpose, and nothing would round to it after the merge."""
        middle = self.tensors[first.output].dtype
        narrows = middle in (FLOAT16, BFLOAT16) and any(
            self.tensors[name].dtype != middle for name in first.reads
        )
        return narrows and self.tensors[second.output].dtype != middle

    def _add(self, layer: Layer) -> None:
        self.writer[layer.output] = layer
        for name in layer.reads:
            self.readers[name].add(layer)

    def _remove(self, layer: Layer) -> None:
        del self.writer[layer.output]
        for name in layer.reads:
            self.readers[name].remove(layer)


def _summed(first: Layer, second: Layer) -> Lookup | None:
    """One look-up for both, if the second only adds the first."""
    match first, second, second.epilogue:
        case Lookup(epilogue=Result()), Lookup(), Apply("Add", (Result(), Load()) | (Load(), Result())):
            indices, tables = first.indices + second.indices, first.tables + second.tables
            in_range = first.in_range and second.in_range
            return replace(standing_for(first, second), indices=indices, tables=tables, in_range=in_range)
    return None


def _is_one_operator(layer: Layer) -> bool:
    core = _unclamped(layer.epilogue)
    if isinstance(layer, Pointwise):
        return len(layer.reads) <= 1 or (
            isinstance(core, Apply) and all(isinstance(o, Load) for o in core.operands)
        )
    is_product = isinstance(layer, Conv) and layer.is_product
    if isinstance(layer, Iota | Lookup):
        return True
    return not loads(core) if is_product or isinstance(layer, Copy | Normalise) else isinstance(core, Result)


def _unclamped(expression: Expression) -> Expression:
    match expression:
        case Apply("Max" | "Min", (inner, Constant(bound))) if bound.ndim <= 1:
            return _unclamped(inner)
    return expression
