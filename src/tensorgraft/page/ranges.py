"""A tensor's calibration histogram, beside the range that its type and scales can hold."""

from dataclasses import dataclass

import numpy as np

from tensorgraft.builder.recipe import Scales
from tensorgraft.layers.tensor import FLOAT8, FLOAT8_MAX, Encoding, Tensor
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.statistics import Statistics

_COLUMNS = 50


@dataclass(frozen=True)
class Range:
    """Places in the picture are percentages of its width, which spans magnitudes from 0."""

    seen: tuple[float, float] | None = None  # the extremes of all channels together, as is `held`
    held: tuple[float, float] | None = None
    outline: str = ""  # an SVG path, 100 units each way, of the logarithm of the counts
    limits: tuple[float, float] | None = None  # where the narrowest and the widest channel end


def range_of(tensor: Tensor, scales: Scales | None) -> Range | None:
    ends = _ends(tensor, tensor.encoding) if tensor.encoding else None
    held = None if ends is None else (float(ends.min()), float(ends.max()))
    if not isinstance(scales, Calibration) or not scales.covers(tensor):
        return held and Range(held=held)
    statistics = scales.of(tensor)
    reach = np.zeros(1) if ends is None else np.abs(ends).max(axis=0)
    width = 1.04 * max(statistics.largest, float(reach.max())) or 1.0
    return Range(
        seen=(float(statistics.low.min()), float(statistics.high.max())),
        held=held,
        outline=_outline(statistics, width),
        limits=held and (100 * float(reach.min()) / width, 100 * float(reach.max()) / width),
    )


def _ends(tensor: Tensor, encoding: Encoding) -> np.ndarray:
    """Each channel's lowest real value, then each one's highest."""
    stored = [[-FLOAT8_MAX], [FLOAT8_MAX]] if tensor.dtype == FLOAT8 else [[-128.0], [127.0]]
    return np.asarray((np.array(stored) - encoding.zero) * encoding.scale)


def _outline(statistics: Statistics, width: float) -> str:
    """The histogram's bins grow with the magnitude. Their counts are spread over columns of one width."""
    edges = np.minimum(statistics.edges[::-1], statistics.largest)
    below = np.cumsum([0, *statistics.histogram.sum(axis=0)[::-1]])
    counts = np.diff(np.interp(np.linspace(0, width, _COLUMNS + 1)[1:], edges, below), prepend=0)
    if not counts.any():
        return ""
    heights = np.ceil(100 * np.log1p(counts) / np.log1p(counts.max()))
    return "M0 100" + "".join(f"V{100 - height:.0f}h{100 // _COLUMNS}" for height in heights) + "V100Z"
