"""TensorRT's calibration cache: a header, then `name: scale` lines, each scale as a float32's bits in hex."""

import io
import os
import re
import struct

import numpy as np

from tensorgraft import files, limits
from tensorgraft.errors import FileError
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.interchange.fixed import FixedScales, Scale
from tensorgraft.quantize.scaling.ranges import Method, kept_fraction

HEADER = "TRT-8600-EntropyCalibration2"


def is_cache(start: bytes) -> bool:
    """Whether a file that starts with these bytes is a cache."""
    return start.decode("utf-8-sig", "replace").lstrip().startswith("TRT-")


def read_cache(path: str | os.PathLike[str]) -> FixedScales:
    data = files.read(path, limits.TEXT)
    limits.NODES._replace(unit="lines").require(
        max(data.count(b"\n"), data.count(b"\r")), f"'{path}'", FileError
    )
    if not is_cache(data):
        raise FileError(f"'{path}' is not a TensorRT calibration cache: it does not start like '{HEADER}'.")
    lines = enumerate(io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace"), start=1)
    entries = ((number, line.strip()) for number, line in lines if line.strip())
    next(entries)  # the header
    scales: dict[str, Scale] = {}
    for number, line in entries:
        entry = re.fullmatch(r"(.*\S)\s*:\s*([0-9a-fA-F]{8}|0)", line)
        if not entry:
            raise FileError(
                f"Line {number} of '{path}' is {line[:60]!r}, not a name, a colon and eight hex digits. "
                "The cache is damaged or truncated; write it again."
            )
        (scale,) = struct.unpack(">f", bytes.fromhex(entry[2].zfill(8)))
        # Anything else marks a tensor that has no usable range.
        if 0 < scale < np.inf and scales.setdefault(entry[1], Scale(scale)).scale != scale:
            raise FileError(
                f"Line {number} of '{path}' gives {entry[1][:60]!r} a second scale. Delete one of them."
            )
    return FixedScales(scales)


def write_cache(
    path: str | os.PathLike[str], scales: Calibration | FixedScales, method: Method = "auto"
) -> None:
    """Write one symmetric scale for each tensor. `method` chooses those of a calibration."""
    activations = _symmetric_scales(scales, method) if isinstance(scales, Calibration) else scales.activations
    for name in activations:
        if not re.fullmatch(r"\S([^\r\n]*\S)?", name):
            raise FileError(f"A TensorRT cache cannot hold the name {name!r}. Rename that tensor.")
    lines = [
        f"{name}: {struct.pack('>f', scale.symmetric().scale).hex()}" for name, scale in activations.items()
    ]
    with files.replacing(path) as file:
        file.write("\n".join([HEADER, *lines, ""]).encode())


def _symmetric_scales(calibration: Calibration, method: Method) -> dict[str, Scale]:
    scales = {}
    for origin, statistics in calibration.statistics.items():
        if reach := statistics.largest:
            kept = kept_fraction(statistics, np.full(statistics.channels, reach), 127, method)
            scales[origin.value] = Scale(kept * reach / 127)
    return scales
