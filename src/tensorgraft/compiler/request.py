"""What the caller asked for, checked as far as it can be without the model."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Literal, Self, get_args

import numpy as np

from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.compiler.checking.scorer import Metric, Tolerance
from tensorgraft.compiler.checking.tasks.recognition import MetricName
from tensorgraft.errors import InputError
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.quantize.precision import EIGHT_BITS, Precision
from tensorgraft.quantize.scaling.ranges import Method
from tensorgraft.runtime.inputs import Shapes
from tensorgraft.validation import require_choice, require_count

Names = str | Sequence[str]

_SPELLINGS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float8": "fp8", "kl": "entropy"}


@dataclass(frozen=True, kw_only=True)
class Request:
    """`tensorgraft.compile` describes the fields."""

    example_inputs: Any = None
    calibration: Any = None
    precision: Precision | Literal["auto"] = "auto"
    shapes: Any = None
    inputs: Names | None = None
    outputs: Names | None = None
    min_segment_size: int = 3
    check: Any = True
    exclude_ops: Names = ()
    exclude_nodes: Names = ()
    method: Method = "auto"
    layer_precisions: Mapping[str, Precision] = field(default_factory=dict)
    metric: Metric = "auto"
    tolerance: float | None = None
    preprocessing: Preprocessing | None = None
    uint8_images: bool | Names = False
    skip_padding: bool = False

    def __post_init__(self) -> None:
        settle = partial(object.__setattr__, self)
        settle("precision", _chosen("precision", self.precision, ("auto", *get_args(Precision))))
        settle("method", _chosen("method", self.method, get_args(Method)))
        if self.check is None or isinstance(self.check, int | np.bool_):
            settle("check", self.check is None or bool(self.check))
        if isinstance(self.uint8_images, int | np.bool_):
            settle("uint8_images", bool(self.uint8_images))
        if not isinstance(self.skip_padding, int | np.bool_):
            raise InputError(f"skip_padding is {self.skip_padding!r}; give True or False.")
        settle("skip_padding", bool(self.skip_padding))
        require_count("min_segment_size", self.min_segment_size)
        settle("min_segment_size", int(self.min_segment_size))
        if not isinstance(self.layer_precisions, Mapping):
            raise InputError(f"layer_precisions is {self.layer_precisions!r}; give a dict by node name.")
        pins = {
            node: _chosen(f"The precision of '{node}'", precision, get_args(Precision))
            for node, precision in self.layer_precisions.items()
        }
        settle("layer_precisions", pins)
        if not callable(self.metric):
            require_choice("metric", self.metric, get_args(MetricName))
        elif self.tolerance is None:
            raise InputError("A metric of your own needs a `tolerance`: the most that it may return.")
        if self.tolerance is not None:
            if not (isinstance(self.tolerance, numbers.Real) and 0 <= self.tolerance < math.inf):
                raise InputError(f"tolerance is {self.tolerance!r}; give a finite number, 0 or more.")
            settle("tolerance", float(self.tolerance))  # JSON takes none of NumPy's numbers
        if not isinstance(self.preprocessing, Preprocessing | None):
            raise InputError(f"preprocessing is {self.preprocessing!r}; give a tensorgraft.Preprocessing.")

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """From keyword arguments that no signature has checked."""
        for name in options:
            require_choice("An option", name, [each.name for each in fields(cls)])
        return cls(**options)

    @property
    def standard(self) -> Tolerance:
        return Tolerance(self.metric, self.tolerance)

    @property
    def precisions(self) -> set[str]:
        return {self.precision, *self.layer_precisions.values()}

    @property
    def ends(self) -> tuple[Sequence[str] | None, Sequence[str] | None]:
        """The tensors to start and to end at. None keeps the model's own."""
        inputs, outputs = (
            None if names is None else as_names(names) for names in (self.inputs, self.outputs)
        )
        return inputs, outputs

    @property
    def is_default_int8(self) -> bool:
        """Whether it asks for the very build that `tensorgraft.calibrate` checks."""
        defaults = self.method == self.metric == "auto" and self.tolerance is None
        whole = not (self.layer_precisions or self.exclude_ops or self.exclude_nodes)
        return self.precision in ("auto", "int8") and defaults and whole

    @property
    def needs_scales(self) -> bool:
        return not self.precisions.isdisjoint(EIGHT_BITS)

    @property
    def may_use_scales(self) -> bool:
        return self.needs_scales or self.precision == "auto"

    @property
    def may_use_16_bits(self) -> bool:
        return not self.precisions.isdisjoint(("fp16", "bf16"))


@dataclass(frozen=True, kw_only=True)
class Refit(Request):
    """A request to build a model as an earlier one of the same architecture was built."""

    previous: Recipe
    built: Shapes | None  # the shapes that it was built for, if it was
    repair: bool = True


def as_names(names: Names | None) -> tuple[str, ...]:
    if names is None:
        return ()
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def _chosen(what: str, value: object, choices: Collection[str]) -> str:
    """The choice that is meant, in any letter case or under its other common name."""
    name = _SPELLINGS.get(str(value).lower(), str(value).lower())
    if name not in choices:
        require_choice(what, value, choices)
    return name
