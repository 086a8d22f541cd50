"""A model built for one device and one set of input shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tensorgraft.runtime.conditions import Conditions
from tensorgraft.runtime.plan import Plan

Blob = bytes | memoryview


@dataclass(frozen=True)
class Spec:
    """A model's input or output. A free dimension is given by name; `shape` is None if the rank is free."""

    name: str
    shape: tuple[int | str, ...] | None
    dtype: str


@dataclass(frozen=True)
class SpecWithConditions(Spec):
    """The last input of a traced module, whose Python takes another path unless the shapes meet these."""

    conditions: tuple[str, ...]

    @cached_property
    def parsed(self) -> Conditions:
        return Conditions(self.conditions)

    def __post_init__(self) -> None:
        _ = self.parsed  # so that a damaged file is refused when it is opened


@dataclass(frozen=True)
class Gap:
    """Sizes of a free axis, from the first to the last, that an engine must refuse."""

    axis: int
    first: int
    last: int


@dataclass(frozen=True)
class SpecWithGaps(Spec):
    """What files of format 1 have in the place of conditions."""

    gaps: tuple[Gap, ...]


@dataclass(frozen=True)
class HostModel:
    """Nodes that ONNX Runtime runs on the CPU."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    onnx: bytes
    weights: Mapping[str, Blob] = field(default_factory=dict)  # a large model's external data, by location


@dataclass(frozen=True)
class Variant:
    """Steps in running order. They pass values to each other by name."""

    inputs: tuple[Spec, ...]  # a free first dimension is named BATCH, and any other LENGTH
    steps: tuple[Plan | HostModel, ...]
    lengths: tuple[int, int] | None = None  # the least and the most that LENGTH can be


BATCH = "batch"
LENGTH = "<length>"
ENDLESS = 2**63  # the end of a gap that has none
