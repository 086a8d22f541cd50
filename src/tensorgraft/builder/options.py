"""The caller's choices that every build of a model follows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorgraft.quantize.scaling.ranges import Method


@dataclass(frozen=True)
class Options:
    min_segment_size: int = 3
    exclude_ops: tuple[str, ...] = ()
    exclude_nodes: tuple[str, ...] = ()
    method: Method = "auto"
    batches: tuple[int, int, int] = (1, 1, 128)  # the smallest, usual and largest to tune for
    ranges: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)  # smallest and largest shapes
