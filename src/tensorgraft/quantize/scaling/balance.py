"""Shares the rounding error between a tensor and the weights of the convolutions that read it.

A channel's scale is folded into its weights. A coarser step for the channel rounds its values worse, and
makes its weights larger beside the others of their row, which rounds those better.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorgraft.ir.layer import Conv
from tensorgraft.quantize.scaling.weights import grouped
from tensorgraft.quantize.statistics import Reals

_TINY = 1e-60
_UNCANCELLED = 0.08  # the share of the weights' rounding noise that careful rounding leaves


class Readers:
    """The weights that multiply a tensor, by group, output channel and input channel."""

    def __init__(self, convs: Sequence[tuple[Conv, NDArray[np.int32]]], channels: int) -> None:
        """Each convolution comes with the channels that it reads."""
        self._dense = []
        energy = np.zeros(channels)
        for conv, places in convs:
            weight = grouped(conv)
            squares = np.einsum("gotc,gotc->goc", weight, weight)
            np.add.at(energy, places, squares.sum(axis=1).ravel())
            if weight.shape[3] > 1:
                self._dense.append((squares, np.abs(weight).max(axis=2), conv.window.taps, places))
        self.gain: Reals = np.sqrt(energy + _TINY)  # how strongly each channel is weighed

    def balanced(self, finest: Reals, variance: Reals) -> Reals:
        """The steps, none below `finest`, that add the least noise to the readers' results.

        Channel c adds `step**2 * a[c]` by its own rounding and `variance * b[c] / step**2` by that of its
        weights, which is least at `step**4 = variance * b[c] / a[c]`.
        """
        a, b = np.full(len(finest), _TINY), np.zeros(len(finest))
        for squares, peaks, taps, places in self._dense:
            groups, _, depth = squares.shape
            signal = np.einsum("goc,gc->go", squares, variance[places].reshape(groups, depth))
            # Noise counts against each row's own signal, but rows that carry next to none do not decide.
            importance = 1 / (signal + signal.mean() / 10 + _TINY) / signal.size
            steps = finest[places].astype(np.float32).reshape(groups, 1, depth)
            weight_step = (peaks * steps).max(axis=2) / 127
            weight_noise = taps * (importance * weight_step * weight_step).sum(axis=1)
            np.add.at(a, places, np.einsum("go,goc->gc", importance, squares).ravel())
            np.add.at(b, places, np.repeat(weight_noise, depth))
        best: Reals = (_UNCANCELLED * variance * b / a) ** 0.25
        return best.clip(finest, finest.max())
