"""How a program's tensors lie in GPU memory.

Ports, the program's and its opaque layers', are dense. The rows of every other tensor are padded to 16 bytes,
so that loads are aligned. Padding meets weights of zero, so in a float tensor it has to be finite: its writer
clears it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, cast

import numpy as np

from tensorgraft.backends import aliases
from tensorgraft.backends.aliases import aligned
from tensorgraft.backends.cuda import moments
from tensorgraft.backends.cuda.arguments import Number, Rows, Stored
from tensorgraft.backends.cuda.bit_masks import with_bit_masks
from tensorgraft.backends.cuda.inlining import Inlining
from tensorgraft.backends.cuda.packing import with_index
from tensorgraft.backends.non_finite import Check, with_flags
from tensorgraft.ir.expression import constant, loads
from tensorgraft.ir.layer import Conv, Copy, ExtraOutput, Layer, Opaque, Pointwise, Recurrent
from tensorgraft.ir.packing.pack import Packing
from tensorgraft.ir.passes.reshaping import only_reshapes
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT32, Tensor, unused_name
from tensorgraft.shapes.dim import Dim, maximum, product


@dataclass(frozen=True)
class SpaceToDepth:
    """A few-channel image stored in space-to-depth form: padded, with each stride-by-stride cell as one row.

    The strided convolution that reads it becomes a stride-1 one with a smaller window and aligned rows.
    Each plane of a 3-D image is stored so.
    """

    reader: Conv
    window: tuple[int, int]  # the reader's, in cells
    planes: Dim
    height: Dim
    width: Dim
    channels: int


def padded_units(units: int) -> int:
    """Whole tiles of hidden units, so that no load of their weights needs a mask."""
    return max(1 << (units - 1).bit_length(), 16)


def _with_exchanges(program: Program, exchanges: Mapping[str, str]) -> Program:
    """The program with each recurrence's exchange buffer, which a layer just before it clears."""
    tensors, layers = dict(program.tensors), list[Layer]()
    for layer in program.layers:
        if isinstance(layer, Recurrent):
            shape = (
                tensors[layer.output].shape[0],
                len(layer.reverse) * 2 * padded_units(layer.weight.shape[-1]),
            )
            word = np.dtype(f"i{2 * tensors[layer.input].dtype.itemsize}")
            tensors[exchanges[layer.output]] = Tensor(shape, word, None)
            layers.append(Pointwise(nodes=(), output=exchanges[layer.output], epilogue=constant(0)))
        layers.append(layer)
    return replace(program, tensors=tensors, layers=tuple(layers))


class Storage:
    def __init__(
        self, program: Program, checks: Sequence[Check] = (), packing: Packing | None = None
    ) -> None:
        self.packing, self.token_index = packing, unused_name("packed tokens", program.tensors)
        program = with_index(program, packing, self.token_index) if packing else program
        program = with_bit_masks(program, packing.tensors if packing else frozenset())
        # For each check for NaN and infinity, the tensor of its flags.
        self.flags = {check: unused_name(f"flags {n}", program.tensors) for n, check in enumerate(checks)}
        recurrences = (layer.output for layer in program.layers if isinstance(layer, Recurrent))
        self.exchanges = {name: unused_name(f"{name} exchange", program.tensors) for name in recurrences}
        cleared = [check for check in checks if not check.source]  # `codegen.non_finite` says why
        self.program = program = with_flags(_with_exchanges(program, self.exchanges), self.flags, cleared)
        whole = [layer for layer in program.layers if isinstance(layer, Opaque | ExtraOutput)]
        self.ports = (
            *program.inputs,
            *program.outputs,
            *(x for each in whole for x in (each.output, *each.reads)),
        )
        self.space_to_depth = {
            name: cells for name in program.writer if (cells := self._space_to_depth(name))
        }
        flagged = {name for check in checks for name in (*check.tested, *check.poisoned)}
        found = moments.find(program)
        self.moments = [x for x in found if flagged.isdisjoint(layer.output for layer in x.layers)]
        apart = {*self.ports, *self.space_to_depth}
        self._share(apart, flagged)
        steps = (name for x in self.moments for layer in x.layers for name in (layer.output, *layer.reads))
        self.inlining = Inlining(
            program, self.aliases, {*apart, *flagged, *steps}, packing.tensors if packing else ()
        )
        self.inlined = self.inlining.inlined
        if self.inlined:
            self._share({*apart, *self.inlined}, flagged)
        self.aliases.free |= {*self.inlined, *(x.output for x in whole if isinstance(x, ExtraOutput))}

    def _share(self, apart: Collection[str], flagged: Collection[str]) -> None:
        """Find the aliases. Where no row has padding, a reshape that changes the rows' length is one too."""
        program = self.program
        self.aliases = aliases.find(program, apart)
        self._homes: dict[str, str] = {}  # for the buffer of such a reshape, the one that it is
        steps = {layer for each in self.moments for layer in each.layers}
        for layer in program.layers:
            if not isinstance(layer, Copy) or not only_reshapes(layer) or layer.output in self.aliases.free:
                continue
            names = layer.input, layer.output
            old, new = (program.tensors[name] for name in names)
            # A TF32 operand is rounded by the kernel that writes it.
            alike = old.dtype == new.dtype and not (old.encoding or (old.dtype == FLOAT32 and program.tf32))
            inner = layer not in steps and not any(name in apart or name in flagged for name in names)
            if alike and inner and all(self.pitch(name) == program.tensors[name].channels for name in names):
                self._homes[self._buffer(layer.output)] = self._buffer(layer.input)
                self.aliases.free.add(layer.output)

    def _buffer(self, name: str) -> str:
        first = next(iter(self.aliases.buffers[name]))
        return self._homes.get(first, first)

    def is_alone(self, name: str) -> bool:
        """Whether no other tensor shares its buffer."""
        reshaped = name in self._homes or name in self._homes.values()
        return len(self.aliases.buffers[name]) == 1 and not reshaped

    def sources(self, names: Iterable[str]) -> set[str]:
        """The stored tensors that are read for these."""
        writer = self.program.writer
        return {x for n in names for x in (self.sources(writer[n].reads) if n in self.inlined else (n,))}

    def scratch(self, elements: Dim, dtype: np.dtype[Any]) -> Stored:
        """A new buffer in the arena, for what no tensor of the program holds."""
        tensors = cast(dict[str, Tensor], self.program.tensors)  # a copy, made by `with_flags`
        name = unused_name(f"scratch {len(tensors)}", tensors)
        tensors[name], self.aliases.buffers[name] = Tensor((elements,), dtype, None), {name: 0}
        return self.pointer(name)

    def is_packed(self, name: str) -> bool:
        return self.packing is not None and name in self.packing.tensors

    def index_for(self, name: str) -> Stored | None:
        """The index of the packed tokens, if the tensor holds those."""
        return self.pointer(self.token_index) if self.is_packed(name) else None

    @staticmethod
    def size(value: Dim) -> int | Number:
        """A constant if the size is fixed, else a kernel argument."""
        return value if isinstance(value, int) else Number(value)

    @cached_property
    def work(self) -> Dim:
        """A measure of all that the program does, by which a call picks the schedule of a similar size."""
        layers, tensors = self.program.layers, self.program.tensors
        products = (self.program.symbolic_macs(layer) for layer in layers if isinstance(layer, Conv))
        return sum(products) + sum(product(tensors[layer.output].shape) for layer in layers)

    def width(self, name: str) -> Dim:
        """The elements in a row of the tensor, with its padding."""
        tensor, cells = self.program.tensors[name], self.space_to_depth.get(name)
        return tensor.channels if name in self.ports else aligned((cells or tensor).channels, tensor)

    def pitch(self, name: str) -> Dim:
        """The elements in a row of the buffer that holds the tensor."""
        return reduce(
            maximum, (start + self.width(member) for member, start in self.aliases.buffers[name].items())
        )

    def row_count(self, name: str) -> Dim:
        tensor, cells = self.program.tensors[name], self.space_to_depth.get(name)
        return cells.planes * cells.height * cells.width if cells else tensor.rows

    def buffer_elements(self, name: str) -> Dim:
        return self.row_count(name) * self.pitch(name)

    def buffer_bytes(self, name: str) -> Dim:
        return self.buffer_elements(name) * self.program.tensors[name].dtype.itemsize

    def traffic(self, names: Iterable[str]) -> Dim:
        """The bytes moved by reading or writing these tensors once."""
        stored = sorted(self.sources(names))
        return sum(self.row_count(n) * self.width(n) * self.program.tensors[n].dtype.itemsize for n in stored)

    def pointer(self, name: str) -> Stored:
        buffer, dtype = self.aliases.buffers[name], self.program.tensors[name].dtype
        assert name not in self.inlined, "only generated code can read what is never stored"
        return Stored(self._buffer(name), dtype, buffer[name] * dtype.itemsize)

    def rows(self, name: str) -> Rows:
        pitch, width = map(self.size, (self.pitch(name), self.width(name)))
        return Rows(self.pointer(name), pitch, width)

    def _space_to_depth(self, name: str) -> SpaceToDepth | None:
        tensor, readers = self.program.tensors[name], self.program.readers[name]
        computed = isinstance(self.program.writer[name], Copy | Pointwise)
        if name in self.ports or len(readers) != 1 or not computed:
            return None
        conv = readers[0]
        if not isinstance(conv, Conv) or conv.groups > 1 or name in loads(conv.epilogue):
            return None
        size, stride = conv.window.size[-2:], conv.window.stride[-2:]
        if tensor.features > 8 or stride == (1, 1) or conv.window.dilated:
            return None
        if size[0] < stride[0] or size[1] < stride[1]:
            return None
        down, across = -(-size[0] // stride[0]), -(-size[1] // stride[1])
        *_, height, width, _ = conv.window.over(self.program.tensors[conv.output])
        planes = product(conv.window.over(tensor)[:-3])
        channels = stride[0] * stride[1] * tensor.features
        return SpaceToDepth(conv, (down, across), planes, height + down - 1, width + across - 1, channels)
