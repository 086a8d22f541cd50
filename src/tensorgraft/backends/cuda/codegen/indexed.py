"""Generating the Triton function of an `Indexed` layer. Every value in it is a tile, or broadcasts to one."""

from collections.abc import Collection

import numpy as np

from tensorgraft.backends.cuda.arguments import Output, Packed, Stored
from tensorgraft.backends.cuda.codegen import places
from tensorgraft.backends.cuda.codegen.epilogue import element, stored_as
from tensorgraft.backends.cuda.codegen.function import FormulaWriter, strides_of
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.ir import terms
from tensorgraft.ir.layer import Indexed
from tensorgraft.ir.tensor import BFLOAT16, FLOAT32
from tensorgraft.ir.terms import BOOL, Call, DType, Fold, Number, Position, Read, Size, Term
from tensorgraft.shapes.dim import Dim, at_most

_SHORT_BODY, _UNROLL = 16, 16

# Any other function is libdevice's of the same name.
_TEMPLATES = {
    "Add": "{} + {}", "Sub": "{} - {}", "Mul": "{} * {}", "Div": "{} / {}", "Neg": "{} * -1.0",
    "Max": "maximum({}, {})", "Min": "minimum({}, {})", "Abs": "tl.abs({})", "Erf": "tl.erf({})",
    "And": "{} & {}", "Or": "{} | {}", "Xor": "{} ^ {}", "ShiftLeft": "{} << {}", "ShiftRight": "{} >> {}",
    "Less": "{} < {}", "LessOrEqual": "{} <= {}", "Equal": "{} == {}", "Where": "tl.where({}, {}, {})",
    "Round": "libdevice.rint({})", "Pow": "libdevice.pow(*tl.broadcast({}, {}))",
    "Fmod": "libdevice.fmod(*tl.broadcast({}, {}))",
}  # fmt: skip
_FLOAT32 = _TEMPLATES | {"Div": "tl.div_rn(*tl.broadcast({}, {}))"}
_INTEGER = _TEMPLATES | {
    "Div": "quotient({}, {})", "Fmod": "remainder({}, {})", "Neg": "({0} - {0}) - {0}",
    "Max": "tl.maximum({}, {})", "Min": "tl.minimum({}, {})",
}  # fmt: skip


def output(storage: Storage, layer: Indexed) -> Output:
    tensor = storage.program.tensors[layer.output]
    f = FormulaWriter(storage, tensor.shape, len(tensor.shape) - 1, exact=True)
    value = _Translator(f, layer).value(layer.body.to(terms.computed_in(tensor.dtype)))
    return stored_as(f, layer.output, value)


def _type(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}"


class _Translator:
    def __init__(self, f: FormulaWriter, layer: Indexed) -> None:
        self._f, self._axes = f, layer.axes
        self._values: dict[Term, str] = {}
        self._tables: dict[int, Packed] = {}
        self._steps: set[Position] = set(layer.axes)

    def value(self, root: Term) -> str:
        """Code for the term. Of a loop's body, what does not change from step to step goes before it."""
        for node, positions in terms.free_positions(root).items():
            if node not in self._values and positions <= self._steps:
                self._values[node] = self._f.assign(self._code(node, positions))
        return self._values.get(root, "")

    def _code(self, node: Term, positions: Collection[Position]) -> str:
        match node:
            case Number():
                return _literal(node)
            case Size():
                return f"tl.zeros((1, 1), tl.int32) + {self._f.size(node.size)}"
            case Position():
                return self._f.coordinate(self._axes.index(node))
            case Read():
                return self._read(node, "mask" if self._axes[-1] in positions else "exists")
            case Fold():
                return self._loop(node)
        assert isinstance(node, Call)
        operands, given = [self._values[x] for x in node.arguments], node.arguments[-1].dtype
        if node.function == "Bits":
            return f"{operands[0]}.to({_type(node.dtype)}, bitcast=True)"
        if node.function == "Cast":
            return _cast(operands[0], given, node.dtype)
        return _call(node.function, given, *operands)

    def _read(self, read: Read, mask: str) -> str:
        """What is the same along a row is read, and then computed on, once for that row."""
        f, source = self._f, read.source
        pointer: Stored | Packed
        if isinstance(source, str) and source in f.storage.inlined:
            shape = f.storage.program.tensors[source].shape
            place = [
                (places.whole(f.assign(self._clamped(index, size)), size),) if size != 1 else ()
                for index, size in zip(read.index, shape, strict=True)
            ]
            with f.at(shape, place, mask):
                return _cast(element(f, source)[0], FLOAT32, read.dtype)
        if isinstance(source, str):
            tensor = f.storage.program.tensors[source]
            assert tensor.encoding is None, "quantization leaves what an Indexed layer reads in float"
            pointer, pitch = f.storage.pointer(source), f.storage.pitch(source)
            shape, dtype = tensor.shape, tensor.dtype
        else:
            pointer = self._tables.setdefault(id(source), Packed(np.ascontiguousarray(source)))
            shape, dtype, pitch = source.shape, source.dtype, source.shape[-1]
        offsets = [
            f"{self._clamped(place, size)} * {f.size(stride)}"
            for place, size, stride in zip(read.index, shape, strides_of(shape, pitch), strict=True)
            if size != 1
        ]
        loaded = f"load_element({f.operand(pointer)}, {' + '.join(offsets) or 'row * 0'}, {mask})"
        return _cast(loaded, np.dtype(np.uint8) if dtype == BOOL else dtype, read.dtype)

    def _clamped(self, place: Term, size: Dim) -> str:
        if isinstance(place, Position) and at_most(place.size, size):
            return self._values[place]
        wide = self._values[place] + ("" if place.dtype == terms.INT32 else ".to(tl.int64)")
        return f"tl.minimum(tl.maximum({wide}, 0), {self._f.size(size - 1)}).to(tl.int32)"

    def _loop(self, fold: Fold) -> str:
        f, start = self._f, terms.identity_of(fold.combiner, fold.dtype)
        assert isinstance(start, Number)
        total, outer = f.assign(f"tl.broadcast({_literal(start)}, mask)[0]"), dict(self._values)
        steps: Dim | str = fold.step.size
        if fold.count is not None:
            steps = (
                f"tl.minimum(tl.max(tl.where(mask, {self._values[fold.count]}, 0)), {f.size(fold.step.size)})"
            )
        # A short body would wait for one load at a time.
        short = sum(1 for _ in terms.walk(fold.body)) <= _SHORT_BODY and terms.loop_steps(fold.body) == 1
        with f.loop(steps, _UNROLL if short and isinstance(steps, int) and steps > _UNROLL else 1) as step:
            self._steps.add(fold.step)
            self._values[fold.step] = f.assign(f"tl.zeros((1, 1), tl.int32) + {step}")
            f.assign(_call(fold.combiner, fold.dtype, total, self.value(fold.body)), total)
            self._steps.remove(fold.step)
        self._values = outer
        return total


def _call(function: str, dtype: DType, *operands: str) -> str:
    templates = _FLOAT32 if dtype == FLOAT32 else _TEMPLATES if dtype.kind == "f" else _INTEGER
    return templates.get(function, f"libdevice.{function.lower()}({{}})").format(*operands)


def _cast(value: str, old: DType, new: DType) -> str:
    if old == new:
        return value
    if new == BOOL:
        return f"{value} != 0"
    if new == BFLOAT16:
        return f"narrow({value}.to(tl.float32), tl.bfloat16, False)"
    if old == BFLOAT16:
        value, old = f"{value}.to(tl.float32)", FLOAT32
    if old.kind == "f" and new.kind in "iu" and new.itemsize < 8:  # so that it wraps, as on the CPU
        value += ".to(tl.int64)"
    return f"{value}.to({_type(new)})"


def _literal(number: Number) -> str:
    """A float is given by its bits, which also spell infinities, NaN and -0."""
    dtype, value = number.dtype, np.asarray(number.value, number.dtype)
    if dtype.kind != "f":
        return f"tl.full((1, 1), {int(value)}, {_type(dtype)})"
    bits = value.view(f"i{dtype.itemsize}")
    return f"tl.full((1, 1), {int(bits)}, {_type(bits.dtype)}).to({_type(dtype)}, bitcast=True)"
