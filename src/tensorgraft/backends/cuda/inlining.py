"""Chooses the tensors that are never stored, because their readers compute each element as they need it.

A chain of reshapes, slices, transpositions and pointwise steps then takes one kernel, or none if it ends in a
normalisation, a reduction or an attention's mask. So does a softmax.
`codegen/epilogue.py` writes the code.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from tensorgraft.backends.aliases import Aliases
from tensorgraft.ir import terms
from tensorgraft.ir.axes import AxisMap, Strided, Taps
from tensorgraft.ir.expression import Apply, Load, loads, walk
from tensorgraft.ir.layer import (
    Attention,
    Concat,
    Conv,
    Copy,
    Indexed,
    Layer,
    Normalise,
    Pointwise,
    Reduce,
    Resample,
    Take,
)
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import BFLOAT16, FLOAT16, FLOAT32
from tensorgraft.shapes.dim import Dim, at_most, is_free, product

_MOST_LOADS = 12  # for one element
_MOST_STEPS = 96
_FEW_STEPS = 2  # which may be repeated
_SHORTEST_RUN = 4  # of adjacent elements, for a vector load
_FEW_TAKEN = 8  # if one element in so many is read, the order that they lie in hardly matters
_LONGEST_ROW = 4096  # that a tile's columns span
_NARROW = 8  # channels, up to which an image may be stored in space-to-depth form


@dataclass(frozen=True)
class Access:
    """What it takes to get one element of a tensor."""

    fast: int | None  # the axis along which memory is consecutive, if its sources agree in one
    gathers: bool = False  # whether neighbours along that axis come from anywhere
    loads: int = 1
    steps: int = 0  # of arithmetic
    whole_rows: bool = False  # whether it sums along its row, which the kernel's tile must then span
    crossed: bool = False  # whether its sources are consecutive along different axes

    @property
    def is_cheap(self) -> bool:
        return self.loads <= 1 and self.steps <= _FEW_STEPS and not self.gathers


class Inlining:
    """`aliases` are those of the program with every tensor stored. The tensors in `kept` stay so."""

    def __init__(
        self, program: Program, aliases: Aliases, kept: Collection[str], packed: Collection[str]
    ) -> None:
        self._program, self._aliases, self._kept, self._packed = program, aliases, kept, packed
        self.inlined: dict[str, Access] = {}
        for layer in program.layers:
            if layer.output not in aliases.free and (family := self._family(layer)):
                self.inlined |= family

    def access(self, layer: Layer) -> Access:
        """That of a layer which moves or combines elements."""
        shape = self._program.tensors[layer.output].shape
        loaded = [name for formula in layer.formulas for name in loads(formula)]
        full = [self._read(name) for name in loaded if self._program.tensors[name].shape == shape]
        result = self._result(layer)
        axes = {each.fast for each in (*full, *result)} or {len(shape) - 1}
        parts = [*map(self._read, loaded), *result]
        steps = sum(map(_steps, (x for formula in layer.formulas for x in walk(formula))))
        return Access(
            fast=next(iter(axes)) if len(axes) == 1 else None,
            crossed=len(axes - {None}) > 1 or any(each.crossed for each in parts),
            gathers=any(each.gathers for each in parts),
            loads=sum(each.loads for each in parts),
            steps=steps + sum(each.steps for each in parts),
            whole_rows=isinstance(layer, Normalise) or any(each.whole_rows for each in parts),
        )

    def _read(self, name: str) -> Access:
        return self.inlined.get(name) or Access(len(self._program.tensors[name].shape) - 1)

    def _result(self, layer: Layer) -> list[Access]:
        match layer:
            case Copy():
                source = self._read(layer.input)
                return [replace(source, fast=self._moved_axis(layer, source.fast))]
            case Resample():
                source = self._read(layer.input)
                taps = product(_taps(each) for each in layer.axes)
                picked = layer.axes if source.fast is None else (layer.axes[source.fast],)
                gathers = source.gathers or not all(map(_keeps_runs, picked))
                steps = int(taps) * (source.steps + (not layer.selects))
                return [replace(source, gathers=gathers, loads=source.loads * int(taps), steps=steps)]
            case Concat():
                return [self._read(name) for name in layer.inputs]
        return []

    def _moved_axis(self, copy: Copy, axis: int | None) -> int | None:
        """The axis of the output that counts through the input's one fastest."""
        if axis is None:
            return None
        old, new = (self._program.tensors[name].shape for name in (copy.input, copy.output))
        inner = product(old[each] for each in copy.order[copy.order.index(axis) + 1 :])
        return next((n for n in range(len(new)) if new[n] != 1 and product(new[n + 1 :]) == inner), None)

    def _family(self, layer: Layer) -> dict[str, Access]:
        """The layer's output and its aliases, if all their readers can do without them."""
        if isinstance(layer, Reduce):
            return {layer.output: Access(None, whole_rows=True)} if self._scaling(layer) else {}
        if not isinstance(layer, Copy | Resample | Pointwise | Concat | Normalise) or not layer.reads:
            return {}
        family: dict[str, Access] = {}
        uses: list[tuple[str, Layer]] = []
        pending: list[Layer] = [layer]
        while pending:
            name = (member := pending.pop()).output
            self.inlined[name] = family[name] = self.access(member)
            for reader in self._program.readers[name]:
                if reader.output in self._aliases.free and not isinstance(reader, Concat):
                    pending.append(reader)
                else:
                    uses.append((name, reader))
        for name in family:
            del self.inlined[name]
        own, floats = family[layer.output], (FLOAT16, BFLOAT16, FLOAT32)
        if any(name in self._kept or self._program.tensors[name].dtype not in floats for name in family):
            return {}
        if _only_converts(layer) or any(_only_converts(reader) for _, reader in uses):
            return {}
        # Only a kernel's own rows can be looked up among the packed tokens.
        steps = [*((name, layer) for name in layer.reads), *uses]
        if any(name in self._packed and reader.output not in self._packed for name, reader in steps):
            return {}
        if own.whole_rows:
            return family if isinstance(layer, Normalise) and self._is_rotated(layer, uses) else {}
        small = own.loads <= _MOST_LOADS and own.steps <= _MOST_STEPS and (len(uses) == 1 or own.is_cheap)
        return family if small and all(self._suits(name, family[name], x) for name, x in uses) else {}

    def _scaling(self, layer: Reduce) -> Layer | None:
        """The one layer that applies a row's sum or maximum to that row, as in a softmax or a variance."""
        tensor, length = self._program.tensors[layer.output], layer.shape[-1]
        by_row = layer.axes.start == len(layer.shape) - 1 and tensor.shape == (*layer.shape[:-1], 1)
        if (
            not by_row
            or layer.kind not in ("sum", "max")
            or tensor.dtype != FLOAT32
            or not fits_a_tile(length)
        ):
            return None
        readers = self._program.readers[layer.output]
        ends = {(isinstance(x, Reduce) and x.shape == layer.shape and self._scaling(x)) or x for x in readers}
        match [*ends]:
            case [Pointwise() as end] if self._program.tensors[end.output].shape == layer.shape:
                pass
            case [Reduce() as end] if (end.shape, end.axes) == (layer.shape, layer.axes):
                if loads(end.epilogue):  # which is not evaluated over the row
                    return None
            case _:
                return None
        alike = (end.output in self._packed) == (layer.output in self._packed)
        return end if alike and layer.output not in self._kept and length > _NARROW else None

    def _is_rotated(self, layer: Normalise, uses: list[tuple[str, Layer]]) -> bool:
        """Whether short rows are only read by a selection of their channels, as in a rotary embedding."""
        tensor = self._program.tensors[layer.output]
        match uses:
            case [(name, Resample(axes=(*others, Taps()), selects=True, fills=False) as reader)]:
                same = name == layer.output and self._program.tensors[reader.output].shape == tensor.shape
                return same and not any(others) and fits_a_tile(tensor.channels)
        return False

    def _suits(self, name: str, access: Access, reader: Layer) -> bool:
        """Whether the reader would be no slower for computing the tensor's elements."""
        tensors = self._program.tensors
        shape, output = tensors[name].shape, tensors[reader.output].shape
        in_order = not access.gathers and (access.fast == len(shape) - 1 or shape[-1] == 1)
        loaded = any(name in loads(formula) for formula in reader.formulas)
        broadcast = shape != (reader.shape if isinstance(reader, Reduce) else output)
        if reader.output in self._aliases.free:
            return False
        match reader:
            case Attention():
                others = reader.query, reader.key, reader.value, *loads(reader.epilogue)
                light = access.loads <= 2 and access.steps <= 4
                return name not in others and light and not (access.gathers or access.crossed)
            case Indexed():
                return access.is_cheap and all(_reads_runs(reader, name, access))
            case Conv():  # a side input is loaded ahead of time, which it could not be
                return name != reader.input and broadcast and access.is_cheap and in_order
            case Copy() | Resample() if name == reader.input:
                once = not loaded and at_most(product(output), product(shape))
                if isinstance(reader, Resample):
                    return reader.selects and (once or (access.is_cheap and in_order))
                transposes = self._moved_axis(reader, len(shape) - 1) != len(output) - 1
                return (once or access.is_cheap) and not (transposes and (access.gathers or access.loads > 3))
            case Concat():
                return access.is_cheap and in_order
            case Take():
                return not loaded and access.is_cheap and at_most(_FEW_TAKEN * output[-1], shape[-1])
            case Reduce() | Normalise():
                return in_order and (access.is_cheap or not broadcast) and not is_free(shape[-1])
            case Pointwise() | Copy() | Resample():
                return not broadcast or (access.is_cheap and in_order)
        return False


def _only_converts(layer: Layer) -> bool:
    """Such a layer is there to be stored, and the fused jobs look for it."""
    return isinstance(layer, Pointwise) and isinstance(layer.epilogue, Load)


def fits_a_tile(length: Dim) -> bool:
    """Its columns are a power of two, and may not reach past the padding of a vector."""
    return (
        isinstance(length, int)
        and length <= _LONGEST_ROW
        and -length % (1 << (length - 1).bit_length()) <= 256
    )


def _steps(node: object) -> int:
    if not isinstance(node, Apply):
        return 0
    return 1 if node.operator in ("Add", "Sub", "Mul", "Neg", "Max", "Min", "Fma") else _FEW_STEPS + 1


def _taps(axis: AxisMap | None) -> int:
    if axis is None or isinstance(axis, Strided):
        return 1
    return int(axis.index.shape[1]) if isinstance(axis, Taps) else len(axis.index)


def _keeps_runs(axis: AxisMap | None) -> bool:
    if axis is None or axis.start is not None:
        return True
    runs = axis.runs[1] if isinstance(axis, Taps) else ()
    return bool(runs) and runs[-1][1] == 1 and runs[-1][0] % _SHORTEST_RUN == 0


def _reads_runs(layer: Indexed, name: str, access: Access) -> Iterator[bool]:
    """For each read of the tensor: whether a row of the output takes consecutive elements, or just one."""
    yield terms.loop_steps(layer.body) == 1
    for node, positions in terms.free_positions(layer.body).items():
        if isinstance(node, terms.Read) and isinstance(node.source, str) and node.source == name:
            along = access.fast is not None and node.index[access.fast] is layer.axes[-1]
            yield along or layer.axes[-1] not in positions
