"""The steps of TF-TRT's `TrtGraphConverterV2`, on `tensorgraft.compile`."""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorgraft import sources
from tensorgraft.compiler.build import Placement
from tensorgraft.compiler.request import Request
from tensorgraft.errors import InputError, TensorgraftError
from tensorgraft.frontends.tensorflow.source import SavedModel
from tensorgraft.runtime.engine import archive, file
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import host_inputs, shapes_of
from tensorgraft.summary import Summary
from tensorgraft.validation import require_choice

if TYPE_CHECKING:
    from tensorgraft.integrations.tensorflow.calls import EngineFunction

InputFunction = Callable[[], Iterable[Any]]

_PRECISIONS = ("AUTO", "FP32", "FP16", "BF16", "INT8")
_STRATEGIES = ("range", "optimal", "range+optimal", "implicitbatchmodecompatible")
_OWN_NAMES = {
    "calibration": "convert(calibration_input_fn)",
    "precision": "precision_mode",
    "min_segment_size": "minimum_segment_size",
    "cache_size": "maximum_cached_engines",
    "build_at_runtime": "allow_build_at_runtime",
}


class OrderError(TensorgraftError, RuntimeError):
    """The steps were not taken in order: convert, then build if at all, then save."""


class Converter:
    """Call `convert`, then `build` if some shapes should be ready beforehand, then `save`.

    The arguments are those of `TrtGraphConverterV2`, and `options` are those of `tensorgraft.compile`.
    `use_dynamic_shape`, its strategy and the workspace size have no effect: an engine takes any batch, builds
    for other shapes as they come, and needs no workspace.
    """

    def __init__(
        self,
        input_saved_model_dir: str | os.PathLike[str],
        input_saved_model_tags: Collection[str] | None = None,
        input_saved_model_signature_key: str | None = None,
        use_dynamic_shape: bool | None = None,
        dynamic_shape_profile_strategy: str | None = None,
        max_workspace_size_bytes: int | None = None,
        precision_mode: str = "FP32",
        minimum_segment_size: int = 3,
        maximum_cached_engines: int = Placement.cache_size,
        use_calibration: bool = True,
        allow_build_at_runtime: bool = True,
        conversion_params: Any = None,
        **options: Any,
    ) -> None:
        if conversion_params is not None:
            precision_mode = conversion_params.precision_mode
            minimum_segment_size = conversion_params.minimum_segment_size
            maximum_cached_engines = conversion_params.maximum_cached_engines
            use_calibration = conversion_params.use_calibration
            allow_build_at_runtime = conversion_params.allow_build_at_runtime
        precision: Any = str(precision_mode).lower()
        require_choice("precision_mode", precision.upper(), _PRECISIONS)
        if dynamic_shape_profile_strategy is not None:
            require_choice("The profile strategy", str(dynamic_shape_profile_strategy).lower(), _STRATEGIES)
        if minimum_segment_size == -1:
            raise InputError(
                "minimum_segment_size=-1 skips the main graph, and all is inlined into that. Give 1 or more."
            )
        asked, placed = _sorted_options(options)
        self._model = SavedModel(
            input_saved_model_dir, input_saved_model_tags, input_saved_model_signature_key
        )
        self._request = Request(precision=precision, min_segment_size=minimum_segment_size, **asked)
        self._placement = Placement(
            cache_size=maximum_cached_engines, build_at_runtime=allow_build_at_runtime, **placed
        )
        self._calibrates = precision == "int8" and use_calibration
        self._engine: Engine | None = None
        self._built = False

    @sources.recording()
    def convert(self, calibration_input_fn: InputFunction | None = None) -> "EngineFunction":
        """The converted function. The batches are arrays, or lists, tuples or dicts of them."""
        from tensorgraft.integrations.tensorflow.compile import convert

        if self._engine is not None:
            raise OrderError("convert() was already called. Make another Converter.")
        if self._calibrates and calibration_input_fn is None:
            raise InputError(
                "INT8 needs `calibration_input_fn`: a function that yields batches of real data."
            )
        if calibration_input_fn is not None and not self._calibrates and self._request.precision != "auto":
            raise InputError(
                "`calibration_input_fn` was given, but only INT8 with use_calibration=True is calibrated. "
                "Leave it out, or set precision_mode."
            )
        data = (
            None if calibration_input_fn is None else _batches("calibration_input_fn", calibration_input_fn)
        )
        self._engine, function = convert(
            self._model, replace(self._request, calibration=data), self._placement
        )
        return function

    def build(self, input_fn: InputFunction) -> None:
        """Build for the shapes of these batches now, so that no call with them waits or falls back."""
        engine = self._converted("build")
        if self._built:
            raise OrderError("build() was already called. Let one `input_fn` yield every shape.")
        for batch in _batches("input_fn", input_fn):
            engine.prepare(shapes_of(host_inputs(batch, engine.inputs)))
            self._built = True
        if not self._built:
            raise InputError("`input_fn` yielded nothing. Yield a batch of each shape to build for.")

    def summary(
        self,
        line_length: int | None = None,
        detailed: bool = True,
        print_fn: Callable[[str], object] | None = None,
    ) -> Summary:
        """Print the summary, a line a call of `print_fn`, and return it. It has one width and one detail."""
        summary = self._converted("summary").summary()
        for line in str(summary).splitlines():
            (print_fn or print)(line)
        return summary

    def save(
        self,
        output_saved_model_dir: str | os.PathLike[str],
        save_gpu_specific_engines: bool = True,
        options: None = None,
    ) -> None:
        """Write a file for `load`. If the whole model was converted, `tensorgraft.load` runs it too."""
        from tensorgraft.integrations.tensorflow.file import write
        from tensorgraft.integrations.tensorflow.graft import GraftedGraph

        engine = self._converted("save")
        if options is not None:
            raise InputError("`options` are for a SavedModel, and save() writes an engine file. Omit them.")
        path = file.located(output_saved_model_dir)
        if isinstance(engine, GraftedGraph):
            write(path, engine.staged, engine.grafted.engines)
        else:
            engine.save(path)

    def _converted(self, step: str) -> Engine:
        if self._engine is None:
            raise OrderError(f"Call convert() before {step}().")
        return self._engine


def load(path: str | os.PathLike[str], device: str = "auto") -> "EngineFunction":
    """A saved engine as a function like the one that `Converter.convert` returns."""
    from tensorgraft.integrations.tensorflow.calls import EngineFunction, as_op
    from tensorgraft.integrations.tensorflow.file import read

    try:
        engine = file.load(path, device)
    except archive.NeedsTensorFlowError:
        return read(file.located(path), device)
    return EngineFunction(engine.inputs, engine.outputs, partial(as_op, engine.run))


def _sorted_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options split into those of `Request` and those of `Placement`."""
    asked, placed = ({field.name for field in fields(kind)} for kind in (Request, Placement))
    for name in options:
        if name in _OWN_NAMES:
            raise InputError(f"A Converter takes `{name}` as `{_OWN_NAMES[name]}`.")
        require_choice("An option", name, sorted((asked | placed) - _OWN_NAMES.keys()))
    return {n: v for n, v in options.items() if n in asked}, {n: v for n, v in options.items() if n in placed}


def _batches(name: str, function: InputFunction) -> Iterable[Any]:
    if not callable(function):
        raise InputError(f"`{name}` is a {type(function).__name__}; give a function that yields batches.")
    return (tuple(batch) if isinstance(batch, list) else batch for batch in function())
