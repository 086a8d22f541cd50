"""Tells a finished calibration from data, and checks that it belongs to the model."""

import os
import warnings
from pathlib import Path

import onnx_ir as ir

from tensorgraft import files, limits
from tensorgraft.errors import CalibrationError
from tensorgraft.quantize.calibration import MAGIC, Calibration
from tensorgraft.quantize.interchange import tensorrt
from tensorgraft.quantize.interchange.fixed import FixedScales
from tensorgraft.quantize.recording.taps import taps

_NAMES_SHOWN = 5
_ANY_SIZE = limits.Limit(2**63, "bytes")  # data is streamed


def read(source: object, model: ir.Model) -> Calibration | FixedScales | None:
    """What `load` finds, checked against the model."""
    found = load(source)
    if isinstance(found, Calibration):
        found.require_model(model)
    elif found is not None:
        _report_unmatched(found, model)
    return found


def load(source: object) -> Calibration | FixedScales | None:
    """The calibration or the scales that `source` is or names. None means that it is data."""
    if isinstance(source, str | os.PathLike) and Path(source).is_file():
        with files.reading(source, _ANY_SIZE) as file:
            start = file.read(256)
        if start.startswith(MAGIC):
            return Calibration.load(source)
        if tensorrt.is_cache(start):
            return tensorrt.read_cache(source)
    return source if isinstance(source, Calibration | FixedScales) else None


def _report_unmatched(scales: FixedScales, model: ir.Model) -> None:
    wanted = [str(value.name) for value, _ in taps(model)]
    if wanted and not any(name in scales.activations for name in wanted):
        raise CalibrationError(
            f"No scale matches the model: the scales are for {_listed(list(scales.activations))}, "
            f"and the model has {_listed(wanted)}. Use the model they were made for, or calibrate on data."
        )
    values = ir.convenience.create_value_mapping(model.graph)
    if unmatched := [name for name in scales.activations if name not in values]:
        warnings.warn(
            f"{len(unmatched)} of {len(scales.activations)} scales match no tensor of the model, "
            f"or one that was folded away: {_listed(unmatched)}.",
            stacklevel=2,
        )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return (", ".join(map(repr, names[:_NAMES_SHOWN])) or "nothing") + more
