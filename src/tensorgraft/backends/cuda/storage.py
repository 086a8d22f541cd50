"""How a program's tensors lie in GPU memory.

Ports are dense. The rows of every other tensor are padded to 16 bytes, so that loads are aligned. Padding
meets weights of zero, so in a float tensor it has to be finite: its writer clears it.
"""

from dataclasses import dataclass

from tensorgraft.backends.cuda.arguments import Number, Rows, Stored
from tensorgraft.layers.expression import Result, loads
from tensorgraft.layers.layer import Conv, Copy, Layer, Pointwise, Pool
from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import Tensor

ALIGNMENT = 16


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def aligned(elements: int, tensor: Tensor) -> int:
    return round_up(elements, ALIGNMENT // tensor.dtype.itemsize)


@dataclass(frozen=True)
class Cells:
    """An image of few channels, stored padded and with each stride-by-stride cell of pixels as one row.

    The strided convolution that reads it becomes a smaller one with full, aligned rows.
    """

    reader: Conv
    window: tuple[int, int]  # the reader's, in cells
    height: int
    width: int
    pitch: int


class Storage:
    def __init__(self, program: Program, flexible: bool) -> None:
        self.program = program
        self.flexible = flexible
        self.ports = program.inputs + program.outputs
        self.views: dict[str, str] = {}  # tensors that need no kernel, and the one whose memory they are
        self.cells = {name: cells for name in program.writer if (cells := self._as_cells(name))}
        for layer in program.layers:
            if isinstance(layer, Copy) and self._is_view(layer):
                self.views[layer.output] = self.views.get(layer.input, layer.input)

    def size(self, value: int) -> int | Number:
        """A size that follows from the input's shape. Compiled in, it gives a faster, less general kernel."""
        return Number(value) if self.flexible else value

    def channel_size(self, name: str, value: int) -> int | Number:
        """Like `size`, for a tensor's last axis, which is fixed wherever a window meets it."""
        neighbours = [self.program.writer.get(name), *self.program.readers[name]]
        return value if any(isinstance(layer, Conv | Pool) for layer in neighbours) else self.size(value)

    def pitch(self, name: str) -> int:
        tensor = self.program.tensors[name]
        if name in self.cells:
            return self.cells[name].pitch
        return tensor.channels if name in self.ports else aligned(tensor.channels, tensor)

    def row_count(self, name: str) -> int:
        tensor, cells = self.program.tensors[name], self.cells.get(name)
        return tensor.image[0] * cells.height * cells.width if cells else tensor.rows

    def elements(self, name: str) -> int:
        return self.row_count(name) * self.pitch(name)

    def nbytes(self, name: str) -> int:
        return self.elements(name) * self.program.tensors[name].dtype.itemsize

    def pointer(self, name: str) -> Stored:
        return Stored(self.views.get(name, name), self.program.tensors[name].dtype)

    def rows(self, name: str) -> Rows:
        return Rows(self.pointer(name), self.channel_size(name, self.pitch(name)))

    def _is_view(self, copy: Copy) -> bool:
        source, result = self.program.tensors[copy.input], self.program.tensors[copy.output]
        return (
            isinstance(copy.epilogue, Result)
            and copy.order == tuple(sorted(copy.order))
            and copy.output not in self.ports
            and copy.output not in self.cells
            and (source.channels, source.dtype) == (result.channels, result.dtype)
            and self.pitch(copy.input) == self.pitch(copy.output)
            and _same_encoding(source, result)
        )

    def _as_cells(self, name: str) -> Cells | None:
        tensor, readers = self.program.tensors[name], self.program.readers[name]
        writer: Layer = self.program.writer[name]
        if name in self.ports or len(readers) != 1 or not isinstance(writer, Copy | Pointwise):
            return None
        conv = readers[0]
        if not isinstance(conv, Conv) or conv.groups > 1 or name in loads(conv.epilogue):
            return None
        size, stride = conv.window.size, conv.window.stride
        if tensor.channels > 8 or stride == (1, 1) or conv.window.dilation != (1, 1):
            return None
        if size[0] < stride[0] or size[1] < stride[1]:
            return None
        down, across = -(-size[0] // stride[0]), -(-size[1] // stride[1])
        _, height, width, _ = self.program.tensors[conv.output].image
        pitch = aligned(stride[0] * stride[1] * tensor.channels, tensor)
        return Cells(conv, (down, across), height + down - 1, width + across - 1, pitch)


def _same_encoding(a: Tensor, b: Tensor) -> bool:
    if a.encoding is None or b.encoding is None:
        return a.encoding is b.encoding
    return bool((a.encoding.scale == b.encoding.scale).all() and (a.encoding.zero == b.encoding.zero).all())
