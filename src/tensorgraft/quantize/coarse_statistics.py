"""Statistics in a quarter of the space, for engine files that are lean, or whose weights are few.

Extremes and the tails of histograms stay exact. Their bulk keeps two bins an octave, with rough counts.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft import byte_planes
from tensorgraft.quantize.histograms import BINS
from tensorgraft.quantize.statistics import Reals, Statistics

BULK = "bulk"  # the field that only this form has

_EXTREMES = ("low", "high", "next_low", "next_high")
_KNEE = 3  # counts up to about this are exact, and larger ones are within half its inverse
_TAIL = 16  # the largest values of each channel and sign, which keep their own bins
_MERGED = 4  # bins
_STEPS = 256  # from no correlation to a perfect one
_MEAN_BITS, _SKETCH_BITS = 7, 20  # of the fraction


@dataclass(frozen=True, eq=False)
class Coarse(Statistics):
    """It keeps the arrays that it was unpacked from, as packing it again would round it again."""

    packed: dict[str, NDArray[Any]] = field(kw_only=True)


def of(statistics: Statistics) -> Coarse:
    return statistics if isinstance(statistics, Coarse) else unpacked(_packed(statistics))


def _packed(statistics: Statistics) -> dict[str, NDArray[Any]]:
    counts = np.stack([statistics.histogram + sign * statistics.signs for sign in (1, -1)]) // 2
    apart = np.where(_is_bulk(counts), 0, counts)
    bulk = _levels((counts - apart).reshape(2, statistics.channels, -1, _MERGED).sum(axis=-1))
    arrays = {
        "extremes": byte_planes.split(np.stack([getattr(statistics, name) for name in _EXTREMES])),
        "mean": byte_planes.split(
            statistics.mean if statistics.is_sketched else _rounded(statistics.mean, _MEAN_BITS)
        ),
        "count": np.array([statistics.count]),
        "tails": byte_planes.split(apart.astype(np.int64)),
        BULK: _planes(np.diff(bulk, prepend=0)),
    }
    if statistics.products is not None and statistics.is_sketched:  # it is not centred, so its mean is exact
        arrays["sketch"] = byte_planes.split(_rounded(statistics.products, _SKETCH_BITS))
    elif (covariance := statistics.covariance) is not None:
        arrays |= _packed_covariance(covariance)
    return arrays


def unpacked(arrays: dict[str, Any]) -> Coarse:
    """Raises ValueError, LookupError or TypeError for arrays that `of` did not make."""
    (count,), mean = arrays["count"].tolist(), byte_planes.join(arrays["mean"], np.float32).astype(np.float64)
    apart = byte_planes.join(arrays["tails"], np.int64)
    positive, negative = apart + _spread(np.cumsum(_numbers(arrays[BULK]), axis=-1), apart, count)
    products = byte_planes.join(arrays["sketch"], np.float64) if "sketch" in arrays else None
    if "factor" in arrays:
        products = count * (_covariance(arrays["deviation"], arrays["factor"]) + np.outer(mean, mean))
    low, high, next_low, next_high = byte_planes.join(arrays["extremes"], np.float32)
    histogram, signs = positive + negative, positive - negative
    return Coarse(low, high, next_low, next_high, count * mean, histogram, signs, products, packed=arrays)


def _rounded(values: NDArray[Any], bits: int) -> NDArray[Any]:
    fraction, exponent = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fraction * 2 ** (bits + 1)), exponent - bits - 1))


def _is_bulk(counts: NDArray[np.int64]) -> NDArray[np.bool_]:
    """The bins after the tail, but for the last, which holds the zeros. The tail alone gives the same."""
    return (np.cumsum(counts, axis=-1) - counts >= _TAIL) & (np.arange(BINS) < BINS - 1)


def _levels(counts: NDArray[np.int64]) -> Reals:
    return np.asarray(np.rint(_KNEE * np.arcsinh(counts / _KNEE)))


def _spread(levels: NDArray[Any], apart: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """The bulk, even within each merged bin, and scaled so that each channel has seen `count` values."""
    places = _is_bulk(apart).reshape(*levels.shape, _MERGED)
    merged = np.sinh(levels.clip(0, 40 * _KNEE) / _KNEE) / np.maximum(places.sum(axis=-1), 1)
    running = np.cumsum(np.hstack((places * merged[..., None]).reshape(apart.shape)), axis=1)
    wanted = count - apart.sum(axis=(0, 2))[:, None]
    whole = np.rint(wanted * (running / np.maximum(running[:, -1:], 1e-9)))
    return np.stack(np.hsplit(np.diff(whole, prepend=0).astype(np.int64), 2))


def _planes(numbers: NDArray[Any]) -> NDArray[np.uint8]:
    return byte_planes.split(byte_planes.fold_sign(numbers.astype(np.int32)))


def _numbers(planes: NDArray[np.uint8]) -> NDArray[np.int32]:
    return byte_planes.unfold_sign(byte_planes.join(planes, np.int32))


def _packed_covariance(covariance: Reals) -> dict[str, NDArray[Any]]:
    """A triangular factor of the correlations is what is rounded, since any such gives a valid covariance."""
    deviation = np.sqrt(covariance.diagonal().clip(0))
    inverse = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 0)
    values, vectors = np.linalg.eigh((covariance * inverse * inverse[:, None]).clip(-1, 1))
    _, factor = np.linalg.qr((vectors * np.sqrt(values.clip(0))).T)  # Cholesky would fail on a singular one
    steps = np.rint(_STEPS * factor[np.triu_indices(len(factor))])
    return {
        "deviation": deviation.astype(np.float32),
        "factor": _planes(steps),
    }


def _covariance(deviation: NDArray[Any], planes: NDArray[np.uint8]) -> Reals:
    steps, size = _numbers(planes), len(deviation)
    if steps.shape != (size * (size + 1) // 2,):
        raise ValueError("the correlations do not match the channels")
    factor = np.zeros((size, size))
    factor[np.triu_indices(size)] = steps / _STEPS
    factor *= deviation
    return factor.T @ factor
