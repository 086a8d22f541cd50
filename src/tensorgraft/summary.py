"""What a build did: which nodes became which segments, in what precision, and why the rest did not."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from tensorgraft.shapes.dim import BATCH


@dataclass(frozen=True)
class Fallback:
    """A node left to the host.

    The bytes are those that it takes from GPU segments and gives back to them, in a call of the usual sizes.
    A tensor counts for the first host node that reads it.
    """

    node: str
    op: str
    reason: str
    bytes_to_host: int = 0
    bytes_to_device: int = 0


@dataclass(frozen=True)
class FusedLayer:
    """Nodes computed as one layer. `precision` is the type of its arithmetic, and `macs` is at batch 1."""

    name: str
    kind: str
    nodes: tuple[str, ...]
    precision: str
    macs: int


@dataclass(frozen=True)
class Segment:
    node_count: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    layers: tuple[FusedLayer, ...]


@dataclass(frozen=True)
class FreeSize:
    """The range that a build serves of a size which the model leaves free."""

    low: int
    usual: int
    high: int | None

    def __str__(self) -> str:
        return f"{self.low} or more" if self.high is None else f"{self.low} to {self.high}"


@dataclass(frozen=True)
class Score:
    """How far one output is from the float model's. It passes if `error <= tolerance`."""

    output: str
    metric: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return math.isfinite(self.error) and self.error <= self.tolerance

    def __str__(self) -> str:
        return f"'{self.output}': {self.metric} {self.error:.3g}, tolerance {self.tolerance:.3g}"


@dataclass(frozen=True)
class Check:
    """The accuracy check. An engine that keeps the model's own types does not need one."""

    status: Literal["passed", "unchecked", "not needed"]
    detail: str
    scores: tuple[Score, ...] = ()
    raised: tuple[str, ...] = ()  # the layers given a higher precision so that the engine would pass

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        scores = tuple(Score(**score) for score in fields["scores"])
        return cls(fields["status"], fields["detail"], scores, tuple(fields["raised"]))


@dataclass(frozen=True, repr=False)
class Summary:
    """A build for one device and a range of shapes. It prints as a table."""

    device: str
    precision: str
    shapes: dict[str, tuple[int | str, ...]]
    segments: tuple[Segment, ...]
    fallbacks: tuple[Fallback, ...]
    mac_fraction: dict[str, float]  # the share of multiply-accumulates in each precision, the host's too
    check: Check
    notes: tuple[str, ...] = ()
    compiled_fraction: float = 1.0  # the share of all multiply-accumulates that run in segments
    sizes: dict[str, FreeSize] = field(default_factory=dict)  # for each name in `shapes`
    guards: tuple[str, ...] = ()  # what else those sizes must satisfy
    fixed: dict[str, str] = field(default_factory=dict)  # why a free size is not, by input and axis: "x[2]"

    @property
    def layers(self) -> tuple[FusedLayer, ...]:
        return tuple(layer for segment in self.segments for layer in segment.layers)

    def shapes_at(self, batch: int) -> dict[str, tuple[int, ...]]:
        """The input shapes, with this size for a free batch and the usual one for any other."""
        usual = {name: size.usual for name, size in self.sizes.items() if name != BATCH}
        return {
            name: tuple(dim if isinstance(dim, int) else usual.get(dim, batch) for dim in shape)
            for name, shape in self.shapes.items()
        }

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def format(self, *, layers: bool = False) -> str:
        """The summary as plain text, with a row for each layer if asked."""
        return "\n\n".join(self._blocks(layers))

    def __repr__(self) -> str:
        return self.format()

    def _blocks(self, layers: bool) -> Iterator[str]:
        yield table(self._facts())
        if self.segments:
            rows = [
                (number, s.node_count, len(s.layers), ", ".join(s.inputs), ", ".join(s.outputs))
                for number, s in enumerate(self.segments)
            ]
            yield table([("Segment", "Nodes", "Layers", "Inputs", "Outputs"), *rows])
        if layers and self.layers:
            fused = [(x.name, x.kind, x.precision, len(x.nodes), f"{x.macs:,}") for x in self.layers]
            yield table([("Layer", "Kind", "Precision", "Nodes", "MACs"), *fused])
        if any(f.bytes_to_host or f.bytes_to_device for f in self.fallbacks):
            copies = [
                (f.node, f.op, f"{f.bytes_to_host:,}", f"{f.bytes_to_device:,}", f.reason)
                for f in self.fallbacks
            ]
            yield table([("Host node", "Op", "Bytes to host", "Bytes to device", "Reason"), *copies])
        elif self.fallbacks:
            yield table([("Host node", "Op", "Reason"), *((f.node, f.op, f.reason) for f in self.fallbacks)])

    def _facts(self) -> list[tuple[str, str]]:
        shares = ", ".join(f"{share:.1%} {precision}" for precision, share in self.mac_fraction.items())
        compiled = sum(segment.node_count for segment in self.segments)
        return [
            ("Device", self.device),
            ("Precision", self.precision),
            *(("Input", f"{name} ({', '.join(map(str, shape))})") for name, shape in self.shapes.items()),
            *(("Size", f"{name}: {size}") for name, size in self.sizes.items() if name != BATCH),
            *(("Guard", guard) for guard in self.guards),
            *(("Fixed", f"{place}: {reason}") for place, reason in self.fixed.items()),
            ("Nodes", f"{compiled} compiled, {len(self.fallbacks)} left to the host"),
            ("MACs", f"{shares}; {self.compiled_fraction:.1%} compiled" if shares else "none"),
            ("Accuracy", f"{self.check.status}: {self.check.detail}"),
            *(("", str(score)) for score in self.check.scores),
            *([("Raised", ", ".join(self.check.raised))] if self.check.raised else []),
            *(("Note", note) for note in self.notes),
        ]


def table(rows: Sequence[Sequence[object]]) -> str:
    """Rows in aligned columns. Characters that would drive a terminal are shown escaped."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
