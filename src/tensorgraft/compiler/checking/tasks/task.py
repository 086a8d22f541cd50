"""What the tasks share: the answers that they read, and the measures that they return."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorgraft.quantize.data.batches import Batch
from tensorgraft.quantize.recording.padding import Flags

Arrays = Sequence[NDArray[Any]]  # one output, with an array for each batch
Reals = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Answer:
    """A model's outputs for one batch."""

    outputs: Batch
    samples: int
    real_tokens: Flags | None = None  # by sample and token, False at padding

    def has_padding(self, name: str) -> bool:
        array, real = self.outputs[name], self.real_tokens
        return real is not None and array.ndim == 3 and array.shape[:2] == real.shape

    def __getitem__(self, name: str) -> NDArray[Any]:
        """An output. One with a vector for each token comes as a single sequence, without the padding."""
        array: NDArray[Any] = self.outputs[name]
        return array[self.real_tokens][None] if self.has_padding(name) else array


Answers = Sequence[Answer]


class Limits(NamedTuple):
    """Default tolerances, by the width of the engine's narrowest type. TF32 counts as 16 bits."""

    bits8: float
    bits16: float
    bits32: float

    def at(self, bits: int) -> float:
        return self[(8, 16, 32).index(bits)]

    def times(self, factor: float) -> "Limits":
        return Limits(*(factor * limit for limit in self))


@dataclass(frozen=True)
class Measure:
    """One kind of error. Less is better."""

    metric: str
    error: float
    limits: Limits
    decisions: float = 0  # if the error is a share of so many, it is allowed its standard error
    where: str = ""  # the part or class that has it
    luck: float = 0  # or the allowance for chance, where the samples themselves show it


class Task(Protocol):
    """Reads some outputs for what they mean. It holds no answers, so it can judge any subset of them."""

    @property
    def outputs(self) -> tuple[str, ...]: ...

    @property
    def aligned(self) -> bool:
        """Whether the engine's outputs must have the float model's shapes."""

    def measures(self, expected: Answers, actual: Answers) -> Iterator[Measure]:
        """The first is the one that a caller's `tolerance` sets."""

    def noise(self, expected: Answers, actual: Answers) -> float:
        """A smooth squared error, to which independent sources of noise add up. Repair ranks layers by it."""


@dataclass(frozen=True)
class OfOneOutput:
    name: str

    @property
    def outputs(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def aligned(self) -> bool:
        return True

    def arrays(self, answers: Answers) -> Arrays:
        return [answer[self.name] for answer in answers]


def is_real(array: NDArray[Any]) -> bool:
    return "float" in array.dtype.name


def steady_axes(arrays: Arrays) -> list[int]:
    """The axes that have one size, above 1, in every batch."""
    if len({array.ndim for array in arrays}) > 1:
        return []
    sizes = zip(*(array.shape for array in arrays), strict=True)
    return [axis for axis, along in enumerate(sizes) if min(along) == max(along) > 1]


def rows(arrays: Arrays, axis: int) -> Reals:
    """All the vectors along an axis."""
    return np.concatenate([np.moveaxis(a, axis, -1).reshape(-1, a.shape[axis]) for a in arrays], dtype=float)


def ratio(noise: float, signal: float) -> float:
    return float(noise / signal) if signal else float("inf") if noise else 0.0
