"""Generating a kernel's epilogue from a layer's expression.

The generated function takes stored values and gives the value to store. Scales and zero points fold into
a few multiply-adds, and are passed at run time, so that layers of one shape share a kernel.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, assert_never

import numpy as np

from tensorgraft.backends.cuda.arguments import Formula, Number, Output
from tensorgraft.backends.cuda.codegen import movement, non_finite
from tensorgraft.backends.cuda.codegen.function import FormulaWriter
from tensorgraft.backends.cuda.storage import Storage
from tensorgraft.backends.scales import Affine, decoding
from tensorgraft.ir.expression import Apply, Constant, Count, Expression, Load, Parameter, Result, loads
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
from tensorgraft.ir.tensor import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, is_real
from tensorgraft.quantize.links import passes_values
from tensorgraft.shapes.dim import Dims, fixed, product

_LIBRARY = "Tanh", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"
_TEMPLATES = {
    "Add": "{} + {}", "Sub": "{} - {}", "Mul": "{} * {}", "Div": "{} / {}",
    "Max": "maximum({}, {})", "Min": "minimum({}, {})", "Neg": "{} * -1.0", "Abs": "tl.abs({})",
    "Exp": "tl.exp({})", "Log": "tl.log({})", "Sqrt": "tl.sqrt({})", "Sigmoid": "tl.sigmoid({})",
    "Erf": "tl.erf({})", "Floor": "tl.floor({})", "Ceil": "tl.ceil({})", "Round": "libdevice.rint({})",
    "Pow": "libdevice.pow(*tl.broadcast({}, {}))", "Where": "tl.where({} != 0, {}, {})",
    "Less": "({} < {}).to(tl.float32)", "LessOrEqual": "({} <= {}).to(tl.float32)",
    "Equal": "({} == {}).to(tl.float32)", "Fma": "fma({}, {}, {})",
    "Gelu": "{0} * 0.5 * (1.0 + tl.erf({0} * 0.7071067811865476))",
    "GeluTanh": "{0} * tl.sigmoid({0} * (1.5957691216057308 + 0.07135481627260025 * {0} * {0}))",
} | {name: f"libdevice.{name.lower()}({{}})" for name in _LIBRARY}  # fmt: skip
# Division is exact where its result may be rounded or compared, and approximate before an 8-bit store.
_EXACT = _TEMPLATES | {"Div": "tl.div_rn(*tl.broadcast({}, {}))"}
_DOUBLED = {
    "Gelu": "twice_gelu({}, 0.80015707, 0.03470090)",  # a minimax fit, right to 3e-4
    "GeluTanh": "twice_gelu({}, 0.79788456, 0.03567741)",
}
_APPROXIMATE = _TEMPLATES | {"Sigmoid": "approx_sigmoid({})", "Swish": "approx_swish({})"}
_APPROXIMATE |= {name: f"{code} * 0.5" for name, code in _DOUBLED.items()}
_SIXTEEN_BITS = _EXACT | {
    "Gelu": "accurate_gelu({}, 0.79750788, 0.03700565, -0.00035151730)",  # right to 3e-5
    "GeluTanh": "accurate_gelu({}, 0.79788456, 0.03567741, 0)",
    "Swish": "accurate_swish({})",
}
_BY_OUTPUT = {INT8: _APPROXIMATE, FLOAT8: _APPROXIMATE, FLOAT16: _SIXTEEN_BITS, BFLOAT16: _SIXTEEN_BITS}


def output(storage: Storage, layer: Layer, result: Affine | None = None, *, axes: int = 1) -> Output:
    """The layer's output and epilogue. `result` takes what its kernel computes to real numbers.

    The kernel may treat the last few `axes` of a dense output as its channels.
    """
    name, tensors = layer.output, storage.program.tensors
    tensor = tensors[name]
    packed = storage.is_packed(name)
    f = FormulaWriter(
        storage, tensor.shape, len(tensor.shape) - axes, exact=tensor.encoding is None, packed=packed
    )
    whole = [
        other
        for other in loads(layer.epilogue)
        if tensors[other].shape == tensor.shape
        and storage.is_packed(other) == packed
        and other not in storage.inlined
    ]
    side = whole[0] if whole and axes == 1 and name not in storage.space_to_depth else None
    translator = _Translator(
        f, lambda: _result(f, layer, result or Affine()), side, _BY_OUTPUT.get(tensor.dtype, _EXACT)
    )
    translator.failures = {c.dependents: non_finite.failed(f, c) for c in storage.flags if name in c.poisoned}
    if tensor.encoding is None:
        value = translator.real(layer.epilogue)
    else:
        encode = Affine(1 / tensor.encoding.scale.astype(np.float64), tensor.encoding.zero)
        value = translator.encoded(layer.epilogue, encode, tensor.dtype)
    non_finite.test(f, layer, translator.real)
    return stored_as(f, name, value, side)


def stored_as(f: FormulaWriter, name: str, value: str, side: str | None = None) -> Output:
    """The tensor as an output, with the function that returns `value` for its epilogue."""
    storage, tensor = f.storage, f.storage.program.tensors[name]
    repeats = product(tensor.shape[f.split : -1])
    sizes = storage.pitch(name), storage.width(name), tensor.channels
    pitch, width, channels = (storage.size(size * repeats) for size in sizes)
    inner = name not in storage.ports
    return Output(
        pointer=storage.pointer(name),
        pitch=pitch,
        width=width,
        channels=channels,
        side=storage.rows(side) if side else None,
        epilogue=f.returning(value),
        zero_fill=inner and tensor.dtype != INT8 and (isinstance(channels, Number) or channels != width),
        tf32=inner and tensor.dtype == FLOAT32 and storage.program.tf32 and _is_multiplied(storage, name),
        packing=storage.index_for(name),
        token_rows=fixed(tensor.rows // storage.packing.batch.tokens) if storage.packing and f.packed else 1,
    )


def formula(
    storage: Storage,
    expression: Expression,
    shape: Dims,
    lookup: Lookup | None = None,
    *,
    packed: bool = False,
    placed: bool = False,
) -> Formula:
    """An expression of loads and constants, and of a look-up's result, evaluated over that shape.

    A `placed` one has no result. The kernel passes each row's coordinates instead, which saves dividing.
    """
    f = FormulaWriter(storage, shape, len(shape) - 1, exact=True, packed=packed)
    if placed and not any(map(storage.is_packed, storage.sources(loads(expression)))):  # those go by `row`
        f.take_coordinates([f"result[{axis}]" for axis in range(f.split)])
    result = partial(movement.looked_up, f, lookup) if lookup else lambda: ("result", Affine())
    return f.returning(_Translator(f, result, None, _EXACT).real(expression))


def element(f: FormulaWriter, name: str) -> tuple[str, Affine]:
    """Code for a tensor's element at the writer's present place, and the way from there to its real value."""
    storage, tensors = f.storage, f.storage.program.tensors
    tensor = tensors[name]
    if name not in storage.inlined:
        address = f.broadcast(tensor.shape, storage.pitch(name))
        once = f.mask == "mask" and f.is_same_along_row  # and not again for each channel
        return f.load(storage.pointer(name), address, "exists" if once else ""), decoding(tensor)
    layer = storage.program.writer[name]

    def result() -> tuple[str, Affine]:
        if isinstance(layer, Normalise | Reduce):
            return _normalised(f, layer) if isinstance(layer, Normalise) else _reduced(f, layer)
        return _result(f, layer, Affine())

    value = _Translator(f, result, None, _BY_OUTPUT.get(tensor.dtype, _EXACT)).real(layer.epilogue)
    moved = passes_values(layer) and all(tensors[source].dtype == tensor.dtype for source in layer.reads)
    if tensor.dtype != FLOAT32 and not moved:  # as storing it would
        value = f.assign(f"widen(narrow({value}, tl.{tensor.dtype.name}, False))")
    return value, Affine()


def _operand(f: FormulaWriter, layer: Normalise | Reduce) -> str:
    return _Translator(f, lambda: ("result", Affine()), None, _EXACT).real(layer.operand)


def _along_row(f: FormulaWriter, kind: str, value: str) -> str:
    """The sum or the maximum of a row that the tile spans."""
    neutral = "0.0" if kind == "sum" else "float('-inf')"
    return f.assign(f"conclude('{kind}', tl.where(mask, {value}, {neutral}), 0)[:, None]")


def _reduced(f: FormulaWriter, layer: Reduce) -> tuple[str, Affine]:
    with f.at(layer.shape, f.own_place):
        return _along_row(f, layer.kind, _operand(f, layer)), Affine()


def _normalised(f: FormulaWriter, layer: Normalise) -> tuple[str, Affine]:
    """The result at any channel of the tile's row."""
    value, share = _operand(f, layer), f"(1 / {f.shape[-1]})"
    with f.at(f.shape, f.own_place):
        row = _operand(f, layer)
    if layer.centred:
        total = _along_row(f, "sum", row)
        value, row = (f.assign(f"{each} - {total} * {share}") for each in (value, row))
    squares, epsilon = _along_row(f, "sum", f"{row} * {row}"), f.operand(Number(float(layer.epsilon)))
    return f.assign(f"{value} * tl.rsqrt({squares} * {share} + {epsilon})"), Affine()


def _result(f: FormulaWriter, layer: Layer, computed: Affine) -> tuple[str, Affine]:
    def translate(result: str) -> Callable[[Expression], str]:
        return _Translator(f, lambda: (result, Affine()), None, _EXACT).real

    match known := kind_of(layer):
        case Copy():
            return movement.copied(f, known, partial(element, f))
        case Resample():
            return movement.resampled(f, known, translate, partial(element, f))
        case Lookup():
            return movement.looked_up(f, known)
        case Take():
            return movement.taken(f, known, translate, partial(element, f))
        case Concat():
            return movement.joined(f, known, partial(element, f))
        case Iota():
            return f.assign("channel.to(tl.float32)"), Affine()
        case Attention() | Conv() | MatMul() | Normalise() | Pointwise() | Recurrent() | Pool() | Reduce():
            return "result", computed  # of the kernel; a Pointwise has one if it follows a normalisation
        case Indexed() | Opaque() | ExtraOutput():
            raise AssertionError("they have no epilogue")
        case Composite():
            raise AssertionError("fusion puts a composite layer's steps in its place")
        case _:
            assert_never(known)


def _is_multiplied(storage: Storage, name: str) -> bool:
    return any(
        isinstance(reader, Conv) and reader.input == member and not reader.depthwise
        for member in storage.aliases.buffers[name]
        for reader in storage.program.readers[member]
    )


def _swished(node: Expression) -> Expression | None:
    """The `x` of `x * sigmoid(x)`."""
    match node:
        case Apply("Mul", (x, Apply("Sigmoid", (same,))) | (Apply("Sigmoid", (same,)), x)) if x is same:
            return x
    return None


class _Translator:
    def __init__(
        self,
        f: FormulaWriter,
        result: Callable[[], tuple[str, Affine]],
        side: str | None,
        templates: Mapping[str, str],
    ) -> None:
        self._f, self._result, self._side, self._templates = f, result, side, templates
        self._values: dict[Expression | str, str] = {}
        self.failures: Mapping[frozenset[str], str] = {}  # code for each failed check, by what it poisons

    def real(self, node: Expression) -> str:
        """Code for the node's real value."""
        key = node.tensor if isinstance(node, Load) else node
        if key not in self._values:
            if "Swish" in self._templates and (operand := _swished(node)):
                value = self._f.assign(self._templates["Swish"].format(self.real(operand)))
            elif isinstance(node, Apply):
                value = self._f.assign(self._templates[node.operator].format(*map(self.real, node.operands)))
            elif isinstance(node, Parameter):
                value = self._f.parameter(node)
            elif isinstance(node, Count):
                value = self._f.assign(f"{self._f.size(node.size)} * 1.0")
            elif isinstance(node, Constant):
                value = self._f.constant(node.value)
            else:
                value = self._poisoned(node, self._f.mapped(*self._stored(node)))
            self._values[key] = value
        return self._values[key]

    def encoded(self, node: Expression, encode: Affine, dtype: np.dtype[Any]) -> str:
        """Code for the node's value in steps of the 8-bit output."""
        match node:
            case Apply("Max" | "Min" as operator, (inner, Constant(bound)) | (Constant(bound), inner)):
                if bound.ndim < 2:
                    value, limit = self.encoded(inner, encode, dtype), bound * encode.scale + encode.offset
                    beyond = np.all(limit < -127.5) if operator == "Max" else np.all(limit > 126.5)
                    if beyond and dtype == INT8:
                        return value  # storing it saturates the same way
                    return self._f.assign(_TEMPLATES[operator].format(value, self._f.constant(limit)))
        # Only the outermost sum is taken apart: reordering deeper ones could cancel.
        addends = node.operands if isinstance(node, Apply) and node.operator == "Add" else (node,)
        terms, offset = [], encode.offset
        for term in addends:
            value, decode = self._term(term)
            terms.append((value, decode.scale * encode.scale))
            offset = offset + decode.offset * encode.scale
        return self._f.linear(terms, offset)

    def _poisoned(self, leaf: Result | Load, value: str) -> str:
        tensors = self._f.storage.program.tensors
        for dependents, failed in self.failures.items():
            if isinstance(leaf, Result) or (leaf.tensor in dependents and is_real(tensors[leaf.tensor])):
                value = self._f.assign(f"tl.where({failed}, {self._f.operand(Number(math.nan))}, {value})")
        return value

    def _term(self, node: Expression) -> tuple[str, Affine]:
        """As `_stored`, for any node: what is left to do can fold into the output's scale."""
        if isinstance(node, Apply) and node.operator in _DOUBLED:
            return self._f.assign(_DOUBLED[node.operator].format(self.real(node.operands[0]))), Affine(0.5)
        return self._stored(node) if isinstance(node, Result | Load) else (self.real(node), Affine())

    def _stored(self, leaf: Result | Load) -> tuple[str, Affine]:
        """Code for a leaf as it is stored, and the way from there to its real value."""
        if isinstance(leaf, Result):
            return self._result()
        f, tensor = self._f, self._f.storage.program.tensors[leaf.tensor]
        if leaf.tensor == self._side:
            return "side", decoding(tensor)
        with f.laid_out(packed=f.storage.is_packed(leaf.tensor)), f.broadcast_from(tensor.shape):
            return element(f, leaf.tensor)
