"""Single operators, run by the engine's kernels."""

from tensorgraft.ops.convolution import fused_conv2d_bias_activation

__all__ = ["fused_conv2d_bias_activation"]
