"""What a backend can compute in 8 bits."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tensorgraft.ir.layer import Conv

ZeroPoints = Literal["channel", "tensor", "none"]  # one for each channel, one in all, or always 0


@dataclass(frozen=True, kw_only=True)
class Scheme:
    name: str  # schemes of one name give a model the same int8 scales
    zero_points: ZeroPoints
    spreads_with_zero_point: bool  # if not, the input of a transposed convolution has zero points of 0
    channel_scales: bool  # whether the channels of an activation may differ in scale
    integer_operators: bool  # whether pointwise layers, too, are fast only from int8 to int8
    float_precision: Literal["fp16", "fp32"]  # of what stays out of 8 bits
    float8: bool

    def zero_points_for(self, readers: Iterable[Conv]) -> ZeroPoints:
        """What zero points the input of these convolutions may have."""
        # Its output pixels use different taps, so a zero point would need a different bias for each.
        transposed = any(conv.window.transposed for conv in readers)
        return "none" if transposed and not self.spreads_with_zero_point else self.zero_points


GPU = Scheme(
    name="kernels",
    zero_points="channel",
    spreads_with_zero_point=False,
    channel_scales=True,
    integer_operators=False,
    float_precision="fp16",
    float8=True,
)
OLDER_GPU = replace(GPU, float8=False)
CPU = replace(OLDER_GPU, float_precision="fp32")
ONNXRUNTIME = Scheme(
    name="onnxruntime",
    zero_points="tensor",
    spreads_with_zero_point=True,
    channel_scales=True,
    integer_operators=True,
    float_precision="fp32",
    float8=False,
)
TENSORRT = Scheme(
    name="tensorrt",
    zero_points="none",
    spreads_with_zero_point=False,
    channel_scales=False,
    integer_operators=False,
    float_precision="fp32",
    float8=True,
)
