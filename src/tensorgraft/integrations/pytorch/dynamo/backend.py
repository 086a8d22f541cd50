"""`torch.compile(model, backend="tensorgraft")`."""

import dataclasses
import logging
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import fx

from tensorgraft.compiler.build import Placement
from tensorgraft.compiler.hosted import failed_region
from tensorgraft.compiler.request import Request
from tensorgraft.errors import CalibrationError, FileError, InputError, TensorgraftError
from tensorgraft.integrations.pytorch.dynamo.breaks import trace_recurrent_modules, trace_tensor_fill_values
from tensorgraft.integrations.pytorch.dynamo.graph import NEEDS_GRADIENTS, DynamoGraph
from tensorgraft.integrations.pytorch.exporting.regions import PartitionedTrace
from tensorgraft.integrations.pytorch.graft import GraftedTrace
from tensorgraft.integrations.pytorch.inductor import Compiler, eager, inductor
from tensorgraft.integrations.pytorch.tracing.trace import TraceError, tensor_places, trace
from tensorgraft.integrations.pytorch.weights import is_capturing, own_memory
from tensorgraft.partition.regions import region_failed
from tensorgraft.quantize.data.batches import count_samples
from tensorgraft.runtime import fork
from tensorgraft.summary import Summary
from tensorgraft.validation import require_choice, require_count

log = logging.getLogger(__name__)

_MOST_BUILDS = 8  # of one graph for one model, before PyTorch is left to run it
_USERS_ERRORS = (CalibrationError, FileError, InputError)  # in the options or their data
_PLAIN = (type(None), bool, str, os.PathLike)
_REMAINDERS: Mapping[str, Compiler] = {"inductor": inductor, "eager": eager}
_programs: weakref.WeakValueDictionary[int, GraftedTrace] = weakref.WeakValueDictionary()


def backend(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: dict[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Each graph that Dynamo captures is built at its first call, when its weights can be seen.

    `mode` has no effect: engines are always tuned, and replayed as CUDA graphs.
    """
    settings = _Settings.of(options or {})
    capture = DynamoGraph(graph, example_inputs, keep_attributes=bool(settings.data))
    if reason := capture.refusal():
        _leave(reason)
        return settings.remainder(graph)
    if capture.is_fragment and capture.operations < settings.request.min_segment_size:
        return settings.remainder(graph)
    return _Compiled(capture, settings).answer


# `torch.compile` imports this module before it traces.
trace_tensor_fill_values()
trace_recurrent_modules(backend)


def summaries() -> list[Summary]:
    """The summary of each graph that has been built for `torch.compile`, oldest first."""
    return [program.grafted.summary for program in _programs.values()]


class _Data:
    """Wraps data in the options. Dynamo compares options with `==`, which raises for arrays."""

    __array_ufunc__ = None

    def __init__(self, source: object) -> None:
        self.source = list(source) if isinstance(source, Iterator) else source  # for every build


@dataclass(frozen=True)
class _Settings:
    request: Request
    placing: Mapping[str, Any]  # the options that are fields of `Placement`
    live_calibration: int | None  # how many samples
    remainder: Compiler  # for what no engine runs

    @classmethod
    def of(cls, options: dict[str, Any]) -> "_Settings":
        asking, placing = ({f.name for f in dataclasses.fields(kind)} for kind in (Request, Placement))
        known = sorted((asking | placing | {"live_calibration", "remainder"}) - {"example_inputs", "shapes"})
        for name in options:
            require_choice("An option", name, known)
        if (live := options.get("live_calibration")) is not None:
            require_count("live_calibration", live)
        require_choice("remainder", remainder := options.get("remainder", "inductor"), list(_REMAINDERS))
        given = {name: options[name] for name in asking & options.keys()}
        for name in (name for name in ("calibration", "check") if not isinstance(given.get(name), _PLAIN)):
            options[name] = data = given[name] if isinstance(given[name], _Data) else _Data(given[name])
            given[name] = data.source
        request = Request(**given)
        placed = {name: options[name] for name in placing & options.keys()}
        settings = cls(request, placed, live, _REMAINDERS[remainder])
        settings.placement(torch.device("cpu"))  # an option that names a missing device is an error at once
        return settings

    def placement(self, device: torch.device) -> Placement:
        """Unless the options name a device, it is that of the graph's tensors."""
        asked = self.placing.get("device", "auto")
        return Placement(**{**self.placing, "device": str(device) if asked == "auto" else asked})

    @property
    def data(self) -> list[Any]:
        given = self.request.calibration, self.request.check
        return [data for data in given if data is not None and not isinstance(data, bool)]

    def require_data_to_reach(self, capture: DynamoGraph) -> None:
        advice = "Or pass the option live_calibration=128 in its place, and call the model on real data."
        for data in self.data:
            if not capture.is_outermost:
                raise CalibrationError(
                    f"The data cannot reach the graphs after a graph break. Mend the break. {advice}"
                )
            first = data[0] if isinstance(data, Sequence) and data else data
            if len(capture.names) > 1 and not isinstance(first, Mapping):
                raise CalibrationError(
                    "Dynamo orders a model's inputs by their use, so give the data as a list of dicts with "
                    f"the keys {', '.join(capture.names.values())}. {advice}"
                )


@dataclass(eq=False)
class _Instance:
    """The builds of a graph for one instance of a model."""

    owner: weakref.ref[object]  # its callback frees the engines with the model
    programs: dict[object, GraftedTrace | None] = field(
        default_factory=dict
    )  # by the graph's sizes and numbers
    built: list[tuple[object, GraftedTrace]] = field(default_factory=list)  # each with its numbers
    samples: list[dict[str, torch.Tensor]] = field(default_factory=list)
    builds: int = 0


class _Compiled:
    """Runs one graph. Dynamo's guards cover types, devices and modes, but not the weights' values."""

    def __init__(self, capture: DynamoGraph, settings: _Settings) -> None:
        self._capture, self._settings = capture, settings
        self._without_engines: Callable[..., Sequence[Any]] = settings.remainder(capture.eager)
        self._with_weights = capture.defer_weights()
        self._instances: dict[int, _Instance] = {}  # by the identity of the first weight
        self._lock = fork.safe(threading.RLock())

    def answer(self, *given: Any) -> Sequence[Any]:
        capture = self._capture
        instance = self._instances.get(id(capture.owner(given)))
        program = instance and instance.programs.get(capture.signature(given))
        # First, so that the GPU works while the weights are found and checked.
        outputs = None
        if program and program.repeatable:
            with suppress(Exception):  # it is tried again below
                outputs = program(capture.arguments(given))
        given = self._with_weights(given)
        arguments = capture.arguments(given)
        if capture.needs_gradients(given):
            _leave(NEEDS_GRADIENTS)
            return self._without_engines(*given)
        if outputs is not None and program and program.is_current(arguments):
            return outputs
        with self._lock:
            instance = self._instance(capture.owner(given))
            program = self._program(instance, given)
        if program is None and capture.signature(given) in instance.programs:  # no build is still to come
            return self._without_engines(*given)
        if program is None or program.changes_shared_memory(arguments):
            return capture.eager(*given)
        try:
            return program(arguments)
        except Exception as error:
            failure = _message(error)
        outputs = capture.eager(*given)  # if the inputs are at fault, this raises, and the engine is kept
        instance.programs[capture.signature(given)] = None
        _leave(f"Its engine failed on inputs of these sizes. {failure}")
        return outputs

    def _instance(self, owner: object) -> _Instance:
        if id(owner) not in self._instances:
            self._instances[id(owner)] = _Instance(
                weakref.ref(owner, partial(self._instances.pop, id(owner)))
            )
        return self._instances[id(owner)]

    def _program(self, instance: _Instance, given: Sequence[Any]) -> GraftedTrace | None:
        arguments, key = self._capture.arguments(given), self._capture.signature(given)
        if key not in instance.programs:
            if is_capturing(arguments) or self._is_calibrating(instance, given):
                return None
            instance.programs[key] = self._find(instance, given) or self._build(instance, given)
        program = instance.programs[key]
        if program is None or program.is_current(arguments):
            return program
        warnings.warn("The model's weights have changed, so tensorgraft builds it again.", stacklevel=2)
        instance.programs, instance.built, instance.samples = {}, [], []
        return self._program(instance, given)

    def _is_calibrating(self, instance: _Instance, given: Sequence[Any]) -> bool:
        if sum(map(count_samples, instance.samples)) >= (self._settings.live_calibration or 0):
            return False
        batch = {name: t.detach().to("cpu", copy=True) for name, t in self._capture.inputs(given).items()}
        if all(tensor.isfinite().all() for tensor in batch.values()):
            instance.samples.append(batch)
        return True

    def _find(self, instance: _Instance, given: Sequence[Any]) -> GraftedTrace | None:
        shapes, numbers = _shapes(self._capture.inputs(given)), self._capture.numbers(given)
        return next(
            (program for n, program in instance.built if n == numbers and program.holds(shapes)), None
        )

    def _build(self, instance: _Instance, given: Sequence[Any]) -> GraftedTrace | None:
        capture = self._capture
        self._settings.require_data_to_reach(capture)
        if instance.builds >= _MOST_BUILDS:
            _leave(f"It has tried {_MOST_BUILDS} builds, for new weights, sizes or numbers.")
            return None
        instance.builds += 1
        try:
            program = self._compile(instance, given)
        except _USERS_ERRORS:
            raise
        except Exception as error:  # PyTorch can run the graph, whatever went wrong here
            log.debug("A graph could not be built.", exc_info=True)
            _leave(_message(error))
            return None
        instance.built.append((capture.numbers(given), program))
        _programs[id(program)] = program
        log.info("Built a graph for torch.compile:\n%s", program.grafted.summary)
        return program

    def _compile(self, instance: _Instance, given: Sequence[Any]) -> GraftedTrace:
        capture, request = self._capture, self._settings.request
        arguments, inputs = capture.arguments(given), capture.inputs(given)
        device = next((tensor.device for tensor in arguments if tensor.is_cuda), torch.device("cpu"))
        placement = self._settings.placement(device)
        own_memory(capture.weights(given))
        traced = trace(capture.function(given), arguments, capture.free)
        outputs = {place: f"output_{n}" for n, place in enumerate(tensor_places(traced.outputs))}
        partitioned = PartitionedTrace(traced, arguments, capture.names, outputs, request)
        if instance.samples:
            fitting = [batch for batch in instance.samples if partitioned.holds(_shapes(batch))]
            request = replace(request, calibration=fitting or [inputs])
        request = replace(request, example_inputs=inputs)
        while True:
            try:
                return GraftedTrace(partitioned, arguments, request, placement, self._settings.remainder)
            except Exception as error:
                if (region := failed_region(error)) is None or isinstance(error, CalibrationError):
                    raise
                log.debug("A region could not be built.", exc_info=True)
                warnings.warn(f"tensorgraft leaves a region to PyTorch. {_message(error)}", stacklevel=2)
                partitioned.leave_region(region, region_failed(error))


def _shapes(tensors: Mapping[str, torch.Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors.values()]


def _message(error: Exception) -> str:
    if isinstance(error, TraceError):
        return f"torch.export cannot trace it: {error.reason}"
    return str(error) if isinstance(error, TensorgraftError) else repr(error)


def _leave(reason: str) -> None:
    warnings.warn(f"tensorgraft leaves a graph to PyTorch. {reason}", stacklevel=2)
