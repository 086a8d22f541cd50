"""Which precisions a checked model may be built in for another target, and what can then be claimed."""

from dataclasses import replace

from tensorgraft.backends.base import Backend
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.precision import Precisions
from tensorgraft.summary import Check

NOT_NEEDED = Check("not needed", "no layer has a lower precision than in the model")


def recorded(scales: object, backend: Backend) -> tuple[Precisions, Check] | None:
    """The int8 build that `tensorgraft.calibrate` checked for this backend's scheme, if it did."""
    if not isinstance(scales, Calibration) or not (verdict := scales.verdicts.get(backend.scheme.name)):
        return None
    return Precisions("int8", verdict.raised, outliers=verdict.outliers), verdict.check


def carried_over(
    precisions: Precisions, check: Check, scales: object, checked_for: Backend, backend: Backend
) -> tuple[Precisions, Check]:
    """Schemes choose different scales, so a verdict on 8 bits holds only within its own."""
    ours, theirs = checked_for.scheme, backend.scheme
    uses_float8 = precisions.mixed or "fp8" in precisions.used
    same_scales = ours.name == theirs.name and (ours.float8 == theirs.float8 or not uses_float8)
    if same_scales and ours.float_precision == theirs.float_precision:
        return precisions, check
    origin = f"it was compiled for {checked_for.target}, and is rebuilt for {backend.target}"
    eight_bits = "int8" in precisions.used or ("fp8" in precisions.used and theirs.float8)
    if not eight_bits or check.status != "passed":
        return precisions, Check("unchecked", f"{origin} with other arithmetic", raised=check.raised)
    if same_scales and theirs.float_precision == "fp32":  # the same integers, and more bits for the rest
        return precisions, check
    if precisions.default == "int8" and (found := recorded(scales, backend)):
        return found
    if same_scales:
        return replace(checked_for.supported(precisions), wide=True), check
    detail = f"{origin} in its own types, as 8 bits with other scales would need data to be checked on"
    return Precisions(None), replace(NOT_NEEDED, detail=detail)
