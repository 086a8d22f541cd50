"""Image files as model inputs."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from tensorgraft.errors import CalibrationError
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.runtime.variant import Spec

_MODES: dict[int | str, str] = {1: "L", 3: "RGB", 4: "RGBA"}


def is_image(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN


def read_images(
    paths: Iterable[Path], inputs: Sequence[Spec], preprocessing: Preprocessing | None
) -> Iterator[tuple[Path, NDArray[Any]]]:
    """Each readable image as one sample, in the model's own layout."""
    spec, channels, size, channels_first = _layout(inputs)
    steps = preprocessing or Preprocessing()
    normalisation = None if np.issubdtype(spec.dtype, np.integer) else steps.normalisation(channels)
    for path in paths:
        try:
            image = _decode(path, _MODES[channels])
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            warnings.warn(f"Skipped '{path}', which is not a readable image: {error}", stacklevel=2)
            continue
        pixels = np.atleast_3d(np.asarray(_fit(image, steps, size)))
        if normalisation:
            mean, std = normalisation
            pixels = (pixels / 255 - mean) / std
        yield path, pixels.transpose(2, 0, 1) if channels_first else pixels


def _layout(inputs: Sequence[Spec]) -> tuple[Spec, int, tuple[int, int] | None, bool]:
    """The image input, its channels, its height and width if they are fixed, and whether channels lead."""
    if len(inputs) == 1 and (shape := inputs[0].shape) and len(shape) in (3, 4):
        first, middle, last = shape[-3:]
        channels_first = first in _MODES or (last not in _MODES and isinstance(first, str))
        channels, height, width = (first, middle, last) if channels_first else (last, first, middle)
        size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
        if isinstance(channels, str) or channels in _MODES:
            return inputs[0], 3 if isinstance(channels, str) else channels, size, channels_first
    found = ", ".join(f"'{spec.name}' of shape {spec.shape}" for spec in inputs)
    raise CalibrationError(
        f"Images need a model with one input of 1, 3 or 4 channels, and this one takes {found}. "
        "Give arrays, or .npy or .npz files."
    )


def _decode(path: Path, mode: str) -> Image.Image:
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    # Pillow would clip all of these to 255, not scale them. It widens some 16-bit formats to 32.
    if image.mode.startswith("I;16") or (image.mode == "I" and file.format in ("PNG", "PPM")):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError(
            "its pixels are signed, 32-bit or float, so white is unknown. Give such data as arrays"
        )
    return (image.convert("RGBA") if image.mode == "P" else image).convert(mode)


def _fit(image: Image.Image, steps: Preprocessing, size: tuple[int, int] | None) -> Image.Image:
    bilinear = Image.Resampling.BILINEAR
    if isinstance(steps.resize, int):
        image = ImageOps.cover(image, (steps.resize, steps.resize), bilinear)
    elif steps.resize is not None:
        image = image.resize((steps.resize[1], steps.resize[0]), bilinear)
    crop = (steps.crop, steps.crop) if isinstance(steps.crop, int) else steps.crop or size
    if crop is None:
        return image
    height, width = crop
    if image.height < height or image.width < width or not (steps.resize or steps.crop):
        image = ImageOps.cover(image, (width, height), bilinear)
    top, left = (image.height - height) // 2, (image.width - width) // 2
    return image.crop((left, top, left + width, top + height))
