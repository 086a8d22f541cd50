"""`tensorgraft.compile` for a SavedModel, a Keras model or a frozen graph."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

from tensorgraft.compiler.build import Placement, build
from tensorgraft.compiler.check_data import stand_in
from tensorgraft.compiler.prepared_model import prepare
from tensorgraft.compiler.request import Request
from tensorgraft.compiler.shapes import declared_ranges
from tensorgraft.errors import InputError, ModelError
from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.load import load
from tensorgraft.frontends.tensorflow.probe import Arrays, Probe
from tensorgraft.frontends.tensorflow.read import whole
from tensorgraft.frontends.tensorflow.translate import NoOnnxForm
from tensorgraft.integrations.tensorflow.calls import EngineFunction, as_op
from tensorgraft.integrations.tensorflow.graft import GraftedGraph
from tensorgraft.integrations.tensorflow.reference import reference
from tensorgraft.integrations.tensorflow.regions import PartitionedGraph
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import host_inputs, shapes_of


def compile(model: Any, request: Request, placement: Placement) -> Engine:
    return _engine(_load(model, request), request, placement)


def convert(model: Any, request: Request, placement: Placement) -> tuple[Engine, EngineFunction]:
    frozen = _load(model, request)
    engine = _engine(frozen, request, placement)
    if isinstance(engine, GraftedGraph):
        return engine, EngineFunction(
            engine.inputs, frozen, lambda _, tensors: engine.staged(engine.regions, tensors)
        )
    return engine, EngineFunction(engine.inputs, frozen, partial(as_op, engine.run))


def _load(model: Any, request: Request) -> Frozen:
    return load(model, *request.ends, request.example_inputs)


def _engine(frozen: Frozen, request: Request, placement: Placement) -> Engine:
    """A model with an ONNX form is compiled as that, so that the engine has no need of TensorFlow."""
    request = replace(request, inputs=None, outputs=None)
    probe = Probe(frozen, _example(frozen, request))
    try:
        model = whole(frozen, probe)
    except NoOnnxForm as error:
        return _grafted(frozen, probe, request, placement, str(error))
    prepared = prepare(model, request, placement.wanted)
    rewritten = request.uint8_images or request.skip_padding
    return build(prepared.checked_against(None if rewritten else reference(frozen)), placement)


def _example(frozen: Frozen, request: Request) -> Arrays | None:
    specs = frozen.specs()
    if request.example_inputs is not None:
        return host_inputs(request.example_inputs, specs)
    ranges = declared_ranges(request.shapes, specs)
    return stand_in(specs, {n: r.smallest for n, r in ranges.items()}) if len(ranges) == len(specs) else None


def _grafted(frozen: Frozen, probe: Probe, request: Request, placement: Placement, why: str) -> Engine:
    if frozen.has_old_control_flow:
        raise ModelError(
            f"The model has TensorFlow 1 control flow, which cannot be divided, and as a whole {why}. "
            "Compile a part of it with `inputs` and `outputs`, or export it with TensorFlow 2."
        )
    if probe.batch is None:
        raise InputError(
            f"TensorFlow has to run part of the model, and a trial failed: {probe.failure}. "
            "Pass `example_inputs` that it can run on."
        )
    sized = all(s.shape is not None and all(isinstance(d, int) for d in s.shape[1:]) for s in frozen.specs())
    if not sized and all(
        hint is None for hint in (request.example_inputs, request.shapes, request.calibration)
    ):
        request = replace(request, shapes=shapes_of(probe.batch))
    return cast(Engine, GraftedGraph(PartitionedGraph(frozen, probe, request), request, placement))
