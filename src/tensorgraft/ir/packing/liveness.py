"""A backward analysis of the tensors whose padded tokens no output depends on."""

from dataclasses import dataclass, replace

from tensorgraft.ir.axes import Taps
from tensorgraft.ir.expression import RESULT, Expression, Result, loads, walk
from tensorgraft.ir.layer import (
    Attention,
    Concat,
    Conv,
    Copy,
    InputLayer,
    Layer,
    Normalise,
    Pointwise,
    Reduce,
    Resample,
)
from tensorgraft.ir.packing.masks import Padding
from tensorgraft.ir.passes.rewriting import as_pointwise
from tensorgraft.ir.passes.schedule import schedule
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, Tensor, is_real, unused_name
from tensorgraft.shapes.dim import Dims

_FOLLOWED = Attention, Concat, Conv, Copy, Normalise, Pointwise, Reduce, Resample


@dataclass(frozen=True)
class Liveness:
    # In it, an epilogue that masks its layer's result is a layer of its own.
    program: Program
    dead: frozenset[str]  # tensors that could be packed, and whose padded tokens nothing needs
    first_readers: frozenset[str]  # outputs of the layers that need the first token, real or not


def operands(layer: Layer) -> tuple[str, ...]:
    """The tensors that a layer reads other than through its expressions."""
    match layer:
        case Attention():
            return layer.query, layer.key, layer.value
        case Concat():
            return layer.inputs
    return (layer.input,) if isinstance(layer, InputLayer) else ()


def liveness(program: Program, padding: Padding) -> Liveness:
    analysis = _Analysis(program, padding)
    layers = [part for layer in reversed(program.layers) for part in analysis.visit(layer)]
    split = replace(program, tensors=analysis.tensors, layers=tuple(reversed(layers)))
    return Liveness(split, frozenset(analysis.dead), frozenset(analysis.first_readers))


class _Analysis:
    def __init__(self, program: Program, padding: Padding) -> None:
        self._padding, self._batch = padding, padding.batch
        self.tensors = dict(program.tensors)
        before_mask = (layer.output for layer in schedule(program.writer, [padding.batch.mask]))
        self._live = {*program.outputs, *padding.padded.known, *before_mask}
        self.dead: set[str] = set()
        self.first_readers: set[str] = set()

    def visit(self, layer: Layer) -> list[Layer]:
        """Mark what the layer needs at padded tokens. Returns it, or its two parts with the later first."""
        output, packable = self.tensors[layer.output], self._is_packable(layer)
        if packable and layer.output not in self._live and is_real(output):
            self.dead.add(layer.output)
            self._live.update(self._mixed(layer))
        elif packable and self._masks_its_result(layer):
            name = unused_name(f"{layer.output}@unmasked", self.tensors)
            self.tensors[name] = Tensor(output.shape, FLOAT32, None)
            masking = replace(as_pointwise(layer, name), nodes=())
            return [*self.visit(masking), *self.visit(replace(layer, output=name, epilogue=RESULT))]
        elif isinstance(layer, _FOLLOWED):
            self._live.update(self._needed(layer))
        else:
            self._live.update(layer.reads)
        return [layer]

    def _is_packable(self, layer: Layer) -> bool:
        shapes = [self.tensors[name].shape for name in (layer.output, *operands(layer))]
        if not all(map(self._batch.token_rows, shapes)):
            return False
        if isinstance(layer, Attention):
            return shapes[0][1] == self._batch.length and self._padding.is_hidden_from(layer)
        return self._batch.keeps_tokens_apart(layer, self.tensors)

    def _masks_its_result(self, layer: Layer) -> bool:
        needs = self._padding.padded.over(layer.epilogue, self.tensors[layer.output].shape).needs
        results = {node for node in walk(layer.epilogue) if isinstance(node, Result)}
        return bool(results) and needs.isdisjoint(results)

    def _formulas(self, layer: Layer) -> list[tuple[Expression, Dims]]:
        """The expressions that it evaluates for tokens, each with the shape that it covers."""
        shape = self.tensors[layer.output].shape
        if isinstance(layer, Reduce | Normalise):
            return [(layer.epilogue, shape), (layer.operand, getattr(layer, "shape", shape))]
        return [(layer.epilogue, shape)]

    def _mixed(self, layer: Layer) -> set[str]:
        """What it reads other than token by token."""
        pairs = [(name, shape) for formula, shape in self._formulas(layer) for name in loads(formula)]
        others = set(layer.reads) - {*operands(layer), *(name for name, _ in pairs)}
        if isinstance(layer, Attention) and layer.mask is not None:
            others.update(loads(layer.mask))
        return others | {n for n, shape in pairs if not self._batch.lines_up(self.tensors[n].shape, shape)}

    def _needed(self, layer: Layer) -> set[str]:
        """What a layer that is not packed needs at padded tokens."""
        needed = self._mixed(layer)
        for formula, shape in self._formulas(layer):
            needed.update(x for x in self._padding.padded.over(formula, shape).needs if isinstance(x, str))
        if self._reads_first_token(layer):
            self.first_readers.add(layer.output)
            return needed | ({layer.query} if isinstance(layer, Attention) else set())
        if isinstance(layer, Copy) and self._masks_its_result(layer):  # to a scalar for each token
            return needed | (set() if self._batch.keeps_tokens_apart(layer, self.tensors) else {layer.input})
        return needed | {*operands(layer)}

    def _reads_first_token(self, layer: Layer) -> bool:
        """Whether it selects the first token, or has other queries attend to tokens, which takes one real."""
        match layer:
            case Resample(axes=(None, Taps() as taps, _), selects=True):
                batch = self.tensors[layer.input].shape[:2] == (self._batch.sequences, self._batch.length)
                return batch and not taps.index.any()
            case Attention(causal=False):
                others = self.tensors[layer.query].shape[1] != self._batch.length
                return others and self._padding.is_hidden_from(layer)
        return False
