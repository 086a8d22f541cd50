"""A model built for one device and a range of input shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tensorgraft.runtime.conditions import Conditions
from tensorgraft.runtime.plan import Plan
from tensorgraft.shapes.evaluator import compiled

Blob = bytes | memoryview
UNNAMED = "?"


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
class Crop:
    """`output` is the start of `source`: as many places along `axis` as the tensor `count` says.

    The axes before that one have size 1.
    """

    output: str
    source: str
    count: str
    axis: int


@dataclass(frozen=True)
class ReadBack:
    """A size that the model computes: the scalar `value` gives the later plans their `symbol`."""

    symbol: str
    value: str
    most: int


@dataclass(frozen=True)
class HostModel:
    """Nodes that ONNX Runtime runs on the CPU."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    onnx: bytes
    weights: Mapping[str, Blob] = field(default_factory=dict)  # a large model's external data, by location
    crops: tuple[Crop, ...] = ()  # if this is all that its nodes do, it is done on the device in their place
    sizes: tuple[ReadBack, ...] = ()  # among its outputs


@dataclass(frozen=True)
class Variant:
    """Steps in running order. They pass values to each other by name."""

    inputs: tuple[Spec, ...]  # a free size has the name of its symbol, or UNNAMED if nothing depends on it
    steps: tuple[Plan | HostModel, ...]
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the least and the most of a symbol
    guards: tuple[str, ...] = ()  # conditions on the symbols that have a range, for `shapes/evaluator.py`
    outdated: bool = False  # whether it comes from a file of format 2, and has to be built again to run

    def __post_init__(self) -> None:
        compiled(tuple(self.ranges), self.guards)  # so that a damaged file is refused when it is opened

    def symbols(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The value of each symbol for inputs of these shapes."""
        return {
            dim: size
            for spec in self.inputs
            for dim, size in zip(spec.shape or (), shapes[spec.name], strict=False)
            if isinstance(dim, str)
        }

    def misfit(self, shapes: Mapping[str, Sequence[int]]) -> str | None:
        """What these shapes lack, or None if the variant serves them."""
        symbols = self.symbols(shapes)
        for spec in self.inputs:
            given = shapes[spec.name]
            if spec.shape is not None and (
                len(given) != len(spec.shape)
                or any(
                    d != UNNAMED and symbols.get(str(d), d) != n
                    for d, n in zip(spec.shape, given, strict=True)
                )
            ):
                return f"'{spec.name}' of shape ({', '.join(map(str, spec.shape))})"
        for name, (low, high) in self.ranges.items():
            if not low <= symbols[name] <= high:
                return f"{name} from {low} to {high}"
        if not self.guards:
            return None
        try:
            held = compiled(tuple(self.ranges), self.guards)(*(symbols[name] for name in self.ranges))
        except ZeroDivisionError:
            return " and ".join(self.guards)
        return next((guard for guard, holds in zip(self.guards, held, strict=True) if not holds), None)
