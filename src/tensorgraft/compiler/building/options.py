"""The caller's choices that every build of a model follows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tensorgraft.graph.symbols import Ranges
from tensorgraft.quantize.scaling.ranges import Method


@dataclass(frozen=True)
class Options:
    min_segment_size: int = 3
    exclude_ops: tuple[str, ...] = ()
    exclude_nodes: tuple[str, ...] = ()
    method: Method = "auto"
    batches: tuple[int, int, int] = (1, 1, 128)  # the smallest, usual and largest to tune for
    ranges: Ranges = field(default_factory=dict)
    fixed_batch: bool = False  # whether the ranges give the batch equal bounds
    tune_range: bool = True  # if not, tactics are chosen for the usual sizes alone
    skip_padding: bool = False  # whether the model was rewritten for that, as new weights' must be

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        found: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
        ranges = {name: (tuple(low), tuple(high)) for name, (low, high) in found.pop("ranges").items()}
        return cls(**found, ranges=ranges)
