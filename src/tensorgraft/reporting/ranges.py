"""A tensor's calibration histogram, beside the range that its quantized type can represent."""

from dataclasses import dataclass

import numpy as np

from tensorgraft.compiler.building.recipe import Scales
from tensorgraft.ir.tensor import FLOAT8, FLOAT8_MAX, Encoding, Tensor
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.statistics import Statistics

_COLUMNS = 50
_MARGIN = 0.03


@dataclass(frozen=True)
class Range:
    """Positions in the chart are percentages of its width."""

    seen: tuple[float, float] | None = None  # the calibrated minimum and maximum over all channels
    held: tuple[float, float] | None = None  # the representable range over all channels
    outline: str = ""  # an SVG path, 100 units each way, of the logarithm of the counts
    # For the low and the high clipping threshold: the innermost and the outermost among the channels.
    limits: tuple[tuple[float, float], ...] = ()


def range_of(tensor: Tensor, scales: Scales | None) -> Range | None:
    ends = _representable(tensor, tensor.encoding) if tensor.encoding else None
    held = None if ends is None else (float(ends.min()), float(ends.max()))
    if not isinstance(scales, Calibration) or not scales.covers(tensor):
        return held and Range(held=held)
    statistics = scales.of(tensor)
    seen = float(statistics.low.min()), float(statistics.high.max())
    low, high = min(seen + (held or ())), max(seen + (held or ()))
    margin = _MARGIN * (high - low) or 1.0
    view = low - margin, high + margin
    outline = _outline(statistics, seen, view)
    if ends is None:
        return Range(seen, outline=outline)
    lows, highs = np.interp(ends, view, (0, 100))
    return Range(seen, held, outline, ((lows.max(), lows.min()), (highs.min(), highs.max())))


def _representable(tensor: Tensor, encoding: Encoding) -> np.ndarray:
    """The lowest representable value of each channel, then the highest."""
    stored = [[-FLOAT8_MAX], [FLOAT8_MAX]] if tensor.dtype == FLOAT8 else [[-128.0], [127.0]]
    return np.asarray((np.array(stored) - encoding.zero) * encoding.scale)


def _outline(statistics: Statistics, seen: tuple[float, float], view: tuple[float, float]) -> str:
    """The histogram as an SVG path, with its logarithmic bins resampled into columns of equal width."""
    both, surplus = statistics.histogram.sum(axis=0), statistics.signs.sum(axis=0)
    edges = np.concatenate([-statistics.edges[:-1], statistics.edges[::-1]]).clip(*seen)
    below = np.cumsum([0, *(both - surplus) // 2, *(both + surplus)[::-1] // 2])
    counts = np.diff(np.interp(np.linspace(*view, _COLUMNS + 1), edges, below))
    if not counts.any():
        return ""
    heights = np.ceil(100 * np.log1p(counts) / np.log1p(counts.max()))
    return "M0 100" + "".join(f"V{100 - height:.0f}h{100 // _COLUMNS}" for height in heights) + "V100Z"
