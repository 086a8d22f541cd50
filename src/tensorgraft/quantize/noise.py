"""Finds the convolutions whose input int8 holds worst.

Behind a gate, for one, a channel is near 0 for most samples and large for a few, and no step suits both.
"""

from collections.abc import Mapping

import numpy as np

from tensorgraft.layers.layer import Conv
from tensorgraft.layers.program import Program
from tensorgraft.layers.tensor import Encoding
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.weights import grouped

_NOISY = 0.002  # in power, against the signal; an ordinary tensor has a tenth of that


def noisiest(program: Program, encodings: Mapping[str, Encoding], calibration: Calibration) -> list[str]:
    """The outputs of the dense int8 convolutions that read much rounding noise, the worst first."""
    found = {}
    for layer in program.layers:
        if isinstance(layer, Conv) and layer.groups == 1 and layer.input in encodings:
            seen, weight = calibration.of(program.tensors[layer.input]), grouped(layer)
            energy = np.einsum("gotc,gotc->c", weight, weight)
            noise, signal = energy @ seen.noise(encodings[layer.input].scale), energy @ seen.variance
            if noise > _NOISY * signal:
                found[layer.output] = signal / noise
    return sorted(found, key=found.__getitem__)
