"""Adds up measurements, and sees that there were enough samples behind them."""

import hashlib
import threading
import warnings
from dataclasses import replace

import numpy as np

from tensorgraft.errors import CalibrationError
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch, count_samples
from tensorgraft.runtime import fork

ENOUGH_SAMPLES = 32
_ENOUGH_RECORDED = 24  # what is left of those once the accuracy check has taken its share


class Tally:
    """Any number of threads may add to it."""

    def __init__(self) -> None:
        self.merged: Calibration | None = None  # not yet anonymous
        self._distinct: set[bytes] = set()
        self._uneven = False
        self._lock = fork.safe(threading.Lock())

    def add(self, measured: Calibration) -> None:
        with self._lock:
            self.merged = self.merged.merge(measured) if self.merged else measured

    def note(self, batch: Batch) -> None:
        """Count the different samples, until there are enough."""
        samples = count_samples(batch)
        self._uneven |= len({array.shape[:1] for array in batch.values()}) > 1
        for index in range(samples):
            if len(self._distinct) >= ENOUGH_SAMPLES:
                return
            parts = (array[index] if array.shape[:1] == (samples,) else array for array in batch.values())
            values = (p + 0 if p.dtype.kind == "f" else p for p in map(np.asarray, parts))  # -0.0 becomes 0.0
            self._distinct.add(hashlib.sha256(b"".join(value.tobytes() for value in values)).digest())

    def calibration(self) -> Calibration:
        calibration, distinct = self.merged, len(self._distinct)
        if calibration is None:
            raise CalibrationError("The calibration data is empty. Give a hundred or so real samples.")
        advice = f"Give at least {ENOUGH_SAMPLES} different samples of real data; a hundred or more is best."
        if self._uneven:
            advice += (
                " The inputs differ in their first axis, so a batch counts as one sample: give more batches."
            )
        if calibration.samples == 1:
            raise CalibrationError(f"One calibration sample is too few. {advice}")
        if distinct == 1:
            raise CalibrationError(f"The {calibration.samples} calibration samples are all alike. {advice}")
        if distinct < _ENOUGH_RECORDED:
            message = f"Calibrated on {distinct} different samples, too few for trustworthy scales. {advice}"
            warnings.warn(message, stacklevel=2)
        return replace(calibration, statistics={o: s.anonymous() for o, s in calibration.statistics.items()})
