"""How image files become a model's input. An engine keeps this, so it needs no image library."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorgraft.errors import CalibrationError


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes an input: resized, cropped at its centre, then `(pixel / 255 - mean) / std`.

    The crop defaults to the model's size. Without a resize or a crop, the image is scaled to cover that.
    `mean` and `std` have no default, because a wrong guess gives wrong answers that no check can see.
    """

    resize: int | tuple[int, int] | None = None  # the shorter side, or height and width
    crop: int | tuple[int, int] | None = None
    mean: Sequence[float] | float | None = None  # one value, or one for each channel
    std: Sequence[float] | float | None = None

    def __post_init__(self) -> None:
        settle = partial(object.__setattr__, self)
        settle("resize", _sides("resize", self.resize))
        settle("crop", _sides("crop", self.crop))
        settle("mean", _by_channel("mean", self.mean))
        settle("std", _by_channel("std", self.std))
        if self.mean is not None and np.abs(self.mean).max() > 1:
            raise CalibrationError(
                f"mean is {self.mean}, and pixels run from 0 to 1 here. Divide the mean and the std by 255."
            )
        if self.std is not None and not np.all(self.std):
            raise CalibrationError(f"std is {self.std}; pixels are divided by it, so it cannot be 0.")

    def normalisation(self, channels: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The mean and the deviation for a float input of so many channels. Both must have been stated."""
        if missing := [name for name in ("mean", "std") if getattr(self, name) is None]:
            raise CalibrationError(
                f"Images for a float input need the {' and '.join(missing)} that the model was trained with, "
                "as in (pixel / 255 - mean) / std. Give both in tg.Preprocessing, or as --mean and --std. "
                "ImageNet's are 0.485,0.456,0.406 and 0.229,0.224,0.225; "
                "for pixels from 0 to 1, they are 0 and 1."
            )
        mean, std = np.array(self.mean, np.float64), np.array(self.std, np.float64)
        for name, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, channels):
                raise CalibrationError(
                    f"{name} has {len(values)} values for the model's {channels} channels."
                )
        return mean, std


def _sides(name: str, given: object) -> int | tuple[int, ...] | None:
    if given is None:
        return None
    sides = np.asarray(given)
    if sides.dtype.kind not in "iu" or sides.shape not in ((), (2,)) or sides.min() < 1:
        raise CalibrationError(
            f"{name} is {given!r}; give a number of pixels, or a height and a width, in whole numbers."
        )
    return tuple(sides.tolist()) if sides.ndim else int(sides)


def _by_channel(name: str, given: Any) -> tuple[float, ...] | None:
    """Programs often keep these shaped to broadcast, as (3, 1, 1)."""
    if given is None:
        return None
    values = np.ravel(given)
    if values.dtype.kind not in "iuf" or not values.size or not np.isfinite(values).all():
        raise CalibrationError(f"{name} is {given!r}; give a finite number, or one for each channel.")
    return tuple(values.astype(float).tolist())
