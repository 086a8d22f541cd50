"""Scale folding: quantization scales, zero points and biases as one multiply-add on stored values."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.layer import Conv
from tensorgraft.ir.tensor import Tensor

Factor = float | NDArray[Any]  # one number, or one for each channel


@dataclass(frozen=True)
class Affine:
    """`value * scale + offset`."""

    scale: Factor = 1.0
    offset: Factor = 0.0


def decoding(tensor: Tensor) -> Affine:
    """Dequantization: from a tensor's stored values to real ones."""
    if tensor.encoding is None:
        return Affine()
    scale = tensor.encoding.scale.astype(np.float64)
    return Affine(scale, -tensor.encoding.zero * scale)


def accumulator_decoding(conv: Conv, source: Tensor) -> Affine:
    """From a convolution's accumulator to its real result. The input's zero points fold into the bias."""
    if source.encoding is None or conv.scale is None:
        return Affine(1.0, conv.bias)
    zero = np.repeat(source.encoding.zero.reshape(conv.groups, -1), len(conv.weight) // conv.groups, axis=0)
    shift = (conv.weight.sum(axis=(1, 2), dtype=np.int64) * zero).sum(axis=1)
    return Affine(conv.scale, conv.bias - shift * conv.scale.astype(np.float64))


def stored_zero(tensor: Tensor) -> NDArray[Any]:
    """What a real 0 is stored as, in each channel."""
    return (tensor.encoding.zero if tensor.encoding else np.zeros(tensor.features)).astype(tensor.dtype)
