"""What a backend can compute in int8."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from tensorgraft.layers.layer import Conv

ZeroPoints = Literal["channel", "tensor", "none"]  # one for each channel, one in all, or always 0


@dataclass(frozen=True, kw_only=True)
class Scheme:
    zero_points: ZeroPoints
    pads_with_zero_point: bool  # if not, the input of a padded dense convolution has zero points of 0
    channel_scales: bool  # whether the channels of an activation may differ in scale
    integer_operators: bool  # whether pointwise layers, too, are fast only from int8 to int8
    composites: bool  # whether it runs nodes such as Softmax whole, and not step by step
    float_precision: Literal["fp16", "fp32"]  # of what stays out of int8

    def zero_points_for(self, readers: Iterable[Conv]) -> ZeroPoints:
        """What zero points the input of these convolutions may have."""
        # A zero-padded border is only zero in real terms when the zero point is 0.
        padded = any(conv.window.padded and not conv.depthwise for conv in readers)
        return "none" if padded and not self.pads_with_zero_point else self.zero_points


GPU = Scheme(
    zero_points="channel",
    pads_with_zero_point=False,
    channel_scales=True,
    integer_operators=False,
    composites=False,
    float_precision="fp16",
)
CPU = Scheme(
    zero_points="tensor",
    pads_with_zero_point=True,
    channel_scales=True,
    integer_operators=True,
    composites=True,
    float_precision="fp32",
)
TENSORRT = Scheme(
    zero_points="none",
    pads_with_zero_point=False,
    channel_scales=False,
    integer_operators=False,
    composites=True,
    float_precision="fp32",
)
