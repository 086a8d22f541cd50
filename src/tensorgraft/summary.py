"""What a build did: which nodes became which segments, in what precision, and why the rest did not."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fallback:
    """A node left to the host."""

    node: str
    op: str
    reason: str


@dataclass(frozen=True)
class Summary:
    device: str
    precision: str
    fallbacks: tuple[Fallback, ...]
    mac_fraction: dict[str, float]
