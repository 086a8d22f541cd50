"""The main directions of a wide covariance matrix, from its product with a few fixed random vectors.

This is the Nystrom approximation. The product is a sum over the data, so it merges as other statistics do.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

WIDTH = 64
_NEGLIGIBLE = 1e-6  # of the largest eigenvalue: about the rounding error of float32


def probes(channels: int) -> NDArray[np.float64]:
    """A row of random signs for each channel. Files depend on them, and NumPy's generators may change."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128().digest(channels * WIDTH // 8), np.uint8))
    return 2.0 * bits.reshape(channels, WIDTH) - 1


def covariance(sketch: NDArray[np.float64], variance: NDArray[np.float64]) -> NDArray[np.float64]:
    """From the covariance times `probes`. What that misses of each channel's `variance` is uncorrelated."""
    values, vectors = np.linalg.eigh(probes(len(sketch)).T @ sketch)
    kept = values > max(_NEGLIGIBLE * values[-1], -values[0])
    factor = sketch @ (vectors[:, kept] / np.sqrt(values[kept]))
    found: NDArray[np.float64] = factor @ factor.T
    np.fill_diagonal(found, np.maximum(found.diagonal(), variance))
    return found
