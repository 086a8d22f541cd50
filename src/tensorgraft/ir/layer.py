"""The kinds of layer. Each computes a result in real numbers, applies its epilogue, and stores one tensor.

Storing rounds to the output's type; for int8 that is `round_half_even(real / scale + zero)`, saturated,
with the float32 roundings of `requantization.py`.
For fp8 (E4M3) it is `real / scale`, saturated at +-448 and rounded to the nearest, ties to even.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.axes import AxisMap
from tensorgraft.ir.expression import RESULT, Expression, loads
from tensorgraft.ir.tensor import Tensor
from tensorgraft.ir.terms import Position, Term, tensors_read
from tensorgraft.shapes.dim import Dims

if TYPE_CHECKING:
    import onnx_ir as ir

    from tensorgraft.ir.program import Program


Reduction = Literal["sum", "prod", "max", "min", "argmax", "argmin"]
MOST_SUMMED = 2**23 - 1  # int8 values whose sum fits in int32, with room for a zero point


@dataclass(frozen=True)
class Window:
    """A window sliding over height and width, or over depth, height and width.

    The output's shape says how many steps it takes.
    """

    size: tuple[int, ...] = (1, 1)
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    before: tuple[int, ...] = (0, 0)  # padding at the start of each axis
    after: tuple[int, ...] = (0, 0)  # at the end; a pool's last window may overhang it
    # A transposed convolution first moves its input's pixels this far apart, with zeros between. Its stride
    # is 1, and its padding may be negative.
    spread: tuple[int, ...] = (1, 1)

    @classmethod
    def of(cls, size: tuple[int, ...], **given: tuple[int, ...]) -> "Window":
        """A window of either rank, with the defaults of that rank."""
        ones, zeros = (1,) * len(size), (0,) * len(size)
        return replace(cls(size, ones, ones, zeros, zeros, ones), **given)

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def dilated(self) -> bool:
        return max(self.dilation) > 1

    @property
    def transposed(self) -> bool:
        return max(self.spread) > 1

    def extent(self, axis: int) -> int:
        """The pixels from its first tap to its last along one of its axes, both included."""
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def over(self, tensor: Tensor) -> Dims:
        """The shape as this window sees it: images, a size for each of its axes, and channels."""
        return tensor.image if self.rank == 2 else tensor.shape

    def unfolded(self, weight: NDArray[Any]) -> NDArray[Any]:
        """A convolution's weight with an axis for each of the window's."""
        return weight.reshape(len(weight), *self.size, weight.shape[-1])

    def places(self, axis: int, steps: int) -> NDArray[np.int64]:
        """For each step along one of its axes, the places in the image that it covers."""
        starts = np.arange(steps) * self.stride[axis] - self.before[axis]
        return starts[:, None] + np.arange(self.size[axis]) * self.dilation[axis]

    @property
    def padded(self) -> bool:
        """Whether any tap reads a zero that is not in the input."""
        return any(self.before + self.after) or self.transposed


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    nodes: tuple[str, ...]  # the ONNX nodes it stands for, the one that gives it its kind first
    output: str
    epilogue: Expression = RESULT

    @property
    def reads(self) -> tuple[str, ...]:
        return loads(self.epilogue)

    @property
    def formulas(self) -> tuple[Expression, ...]:
        """The epilogue, and then any other expression over tensors that the layer evaluates."""
        others = (getattr(self, name, None) for name in ("operand", "mask", "places"))
        return self.epilogue, *filter(None, others)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pointwise(Layer):
    """An epilogue alone, with no `Result` in it. Loading a tensor and storing it converts its type."""


@dataclass(frozen=True, eq=False, kw_only=True)
class InputLayer(Layer):
    """A layer whose result comes from one tensor."""

    input: str

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.input, *super().reads)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(InputLayer):
    """A convolution over `Window.over`. With the default window it is a matrix product by a constant.

    The weight has the input's type. With floats the result is `correlate(input, weight) + bias`. With int8
    or fp8 it is `correlate(stored - zero, weight) * scale + bias`: the input's scales are already in the
    weight. Padding is a real zero either way.
    """

    weight: NDArray[Any]  # output channels, height (times depth, in 3-D), width, input channels in a group
    bias: NDArray[np.float32]
    scale: NDArray[np.float32] | None = None  # for each output channel, with 8-bit weights alone
    window: Window = Window()
    groups: int = 1
    supplied: str | None = None  # the parameter that stands in for `weight` at each run, already packed

    @property
    def is_product(self) -> bool:
        """Whether it multiplies each row by one matrix."""
        return self.window == Window() and self.groups == 1

    @property
    def depthwise(self) -> bool:
        """Whether each output channel reads only the input channel of the same number."""
        one_each = self.weight.shape[0] == self.groups and self.weight.shape[3] == 1
        return self.groups > 1 and one_each and not self.window.transposed


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(InputLayer):
    """The largest or the mean value in each window over `Window.over`."""

    kind: Literal["max", "average"]
    window: Window = Window()
    whole: bool = False  # whether the one window is the whole image, whatever its size
    count_padding: bool = False  # whether padding adds to a mean's divisor; overhang never does


@dataclass(frozen=True, eq=False, kw_only=True)
class Copy(InputLayer):
    """The input's axes in a new order, then reshaped to the output's shape."""

    order: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Resample(InputLayer):
    """Slicing, padding, repeating or resizing, each axis on its own."""

    axes: tuple[AxisMap | None, ...]  # None leaves an axis as it is; the taps multiply to at most 64
    fill: float = 0.0

    @property
    def selects(self) -> bool:
        """Whether each element of the result is one of the input, or the fill."""
        return all(taps is None or taps.weight is None for taps in self.axes)

    @property
    def fills(self) -> bool:
        return any(taps.fills for taps in self.axes if taps)


@dataclass(frozen=True, eq=False, kw_only=True)
class Concat(Layer):
    """Tensors joined along an axis. It has no epilogue."""

    inputs: tuple[str, ...]
    axis: int

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.inputs))


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Layer):
    """An expression's float32 values over `shape`, reduced along the channels or along other adjacent axes.

    The output holds what remains, in the same order; it keeps the channels unless they are reduced, and then
    has one. The arg kinds give the first place of the extreme value.
    """

    operand: Expression  # with no `Result` in it; its loads and constants broadcast to `shape`
    shape: Dims
    axes: range
    kind: Reduction

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*loads(self.operand), *super().reads)))


@dataclass(frozen=True, eq=False, kw_only=True)
class MatMul(Layer):
    """A product of two float tensors of one type, whose axes before the last two are the output's.

    The first few axes of `right` may have size 1 instead, if its others are fixed. Its matrices then repeat.
    """

    left: str
    right: str
    transposed: bool = False  # whether `right` has the summed axis last, as `left` has

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.left, self.right, *super().reads)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Normalise(Layer):
    """An expression's float32 values over the output's shape, each row scaled to a mean square of 1.

    The result is `x / sqrt(mean(x * x) + epsilon)` along the channels. Gain and bias are in the epilogue.
    """

    operand: Expression  # with no `Result` in it; its loads and constants broadcast to the output's shape
    centred: bool  # whether each row first loses its mean, as in layer normalisation
    epsilon: float

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*loads(self.operand), *super().reads)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Layer):
    """`softmax(query @ key.T * scale + mask) @ value` for each head, with the softmax in float32.

    All four tensors are (sequences, tokens, channels), with the heads side by side in the channels. The three
    that it reads are floats of one type.
    """

    query: str
    key: str
    value: str
    heads: int
    scale: float
    group: int = 1  # so many adjacent heads of queries share one of keys and values
    # With no `Result` in it. Its loads and constants broadcast to (sequences, heads, queries, keys).
    mask: Expression | None = None
    causal: bool = False  # whether query i sees only keys 0 to i
    guarded: bool = False  # whether a row whose scores are all -inf gives zeros, and not NaN

    @property
    def reads(self) -> tuple[str, ...]:
        masks = () if self.mask is None else loads(self.mask)
        return tuple(dict.fromkeys((self.query, self.key, self.value, *masks, *super().reads)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Recurrent(InputLayer):
    """The steps of ONNX's LSTM, GRU or RNN, whose input is already multiplied by its weights and biased.

    The input is (sequences, steps, directions * gates * units), and its type is that of the recurrent GEMM.
    The output is (sequences, steps + `states`, directions * units) in float32: the hidden state at each step,
    zero past a sequence's length, and then the final states. It has no epilogue.
    """

    cell: str  # the name of the ONNX operator, which also gives the order of the gates
    weight: NDArray[Any]  # directions, gates, units, units of the previous state
    reverse: tuple[bool, ...]  # for each direction; a forward one comes first
    activations: tuple[str, ...]
    # The hidden state and an LSTM's cell state, each (sequences, directions, units), or None for zeros.
    initial: tuple[str | None, ...]
    lengths: str | None = None
    peepholes: NDArray[Any] | None = None  # directions, 3, units
    # Directions, units. A GRU that has one applies its reset gate after the recurrent GEMM and this bias.
    reset_bias: NDArray[Any] | None = None
    clip: float | None = None

    @property
    def units(self) -> int:
        return int(self.weight.shape[-1])

    @property
    def states(self) -> int:
        """A GRU that resets before its GEMM gets a second one for scratch, which ends as zeros."""
        return 2 if self.cell == "LSTM" or (self.cell == "GRU" and self.reset_bias is None) else 1

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.input, *self.initial, self.lengths))))


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(Layer):
    """The sum of a row from each table, chosen by an integer tensor of the output's shape less its channels.

    A negative index counts from the end, and one that is out of range gives NaN.
    """

    indices: tuple[str, ...]
    tables: tuple[NDArray[Any], ...]  # of floats: rows, channels
    in_range: bool = False  # whether no index can be out of range

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.indices, *super().reads)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Take(InputLayer):
    """For each element of the output, the channel of the input's same row that `places` names."""

    places: Expression  # with no `Result` in it. It is within range, and counts from the end if negative

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*super().reads, *loads(self.places))))


@dataclass(frozen=True, eq=False, kw_only=True)
class Iota(Layer):
    """A vector of each element's own index."""


@dataclass(frozen=True)
class Held:
    """A tensor that holds an ONNX value: `tensor = value.transpose(order)`."""

    value: str
    tensor: str
    order: tuple[int, ...]


@dataclass(frozen=True, eq=False, kw_only=True)
class Indexed(Layer):
    """Each element is `body` at its position, computed in the tensors' own types. It has no epilogue.

    It reads and writes no 8-bit encoding.
    """

    axes: tuple[Position, ...]  # one for each axis of the output
    body: Term
    # The node's output and inputs, for a backend that runs the node itself. A step within it has neither.
    result: Held | None = None
    operands: tuple[Held, ...] = ()
    # Tensors of indices that come from the caller, each with the sizes that its last axis indexes in turn.
    unchecked: tuple[tuple[str, Dims], ...] = ()

    @cached_property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*tensors_read(self.body), *(held.tensor for held in self.operands))))


@dataclass(frozen=True, eq=False, kw_only=True)
class Composite(InputLayer):
    """A node such as Softmax, for a backend that runs it whole. For the others, fusion puts in its steps."""

    steps: "Program"  # from the input to the result
    value: str  # the node's output
    order: tuple[int, ...]  # in which both tensors hold the axes of the node's input and output


@dataclass(frozen=True, eq=False, kw_only=True)
class Opaque(Layer):
    """An ONNX node that one kernel runs whole. It has no epilogue, and its output is the node's first.

    Its tensors are contiguous, and keep the model's types and axis order.
    """

    node: "ir.Node"
    inputs: tuple[str | None, ...]  # for each of the node's; None for a constant, or one that is left out

    @property
    def reads(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, self.inputs)))

    @property
    def constants(self) -> list[NDArray[Any] | None]:
        """For each of the node's inputs, its value if it is a constant."""
        return [
            None if x is None or x.const_value is None else x.const_value.numpy() for x in self.node.inputs
        ]


@dataclass(frozen=True, eq=False, kw_only=True)
class ExtraOutput(InputLayer):
    """Another output of the `Opaque` layer that writes `input`, whose kernel writes this one too."""

    index: int


Kind = (
    Attention | Composite | Concat | Conv | Copy | Indexed | Iota | Lookup | MatMul | Normalise | Pointwise
    | Pool | Recurrent | Reduce | Resample | Take | Opaque | ExtraOutput
)  # fmt: skip


def kind_of(layer: Layer) -> Kind:
    """The layer, typed so that a `match` which ends in `assert_never` has to cover every kind."""
    return cast(Kind, layer)
