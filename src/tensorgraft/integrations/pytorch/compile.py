"""`tensorgraft.compile` for a `torch.nn.Module` or a `.pt2` file."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from tensorgraft.compiler import grafted
from tensorgraft.compiler.build import Placement
from tensorgraft.compiler.request import Request
from tensorgraft.errors import InputError, ModelError
from tensorgraft.integrations.pytorch.exporting.hosted_trace import HostedTrace
from tensorgraft.integrations.pytorch.exporting.regions import PartitionedTrace, Tensors, as_tensor
from tensorgraft.integrations.pytorch.graft import GraftedTrace
from tensorgraft.integrations.pytorch.modules.arrangements import Arrangements
from tensorgraft.integrations.pytorch.modules.dimensions import ties
from tensorgraft.integrations.pytorch.modules.free_sizes import FreeSizes, trace_free
from tensorgraft.integrations.pytorch.modules.module import CompiledModule
from tensorgraft.integrations.pytorch.modules.runner import Runner
from tensorgraft.integrations.pytorch.modules.small_sizes import small_size_conditions
from tensorgraft.integrations.pytorch.tracing import archive
from tensorgraft.integrations.pytorch.tracing.calls import Call, UnknownOutput
from tensorgraft.integrations.pytorch.tracing.trace import Trace, tensor_places
from tensorgraft.integrations.pytorch.weights import own_memory
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.runtime import foreign
from tensorgraft.runtime.conditions import Conditions


@dataclass(frozen=True, eq=False)
class _Traced:
    call: Call
    example: Tensors
    wanted: Collection[str] | None  # the outputs that were asked for, unless they are submodules
    partitioned: PartitionedTrace
    fixed: Mapping[str, str]  # why each of these dimensions is not free


def compile(model: Any, request: Request, placement: Placement) -> CompiledModule:
    on_gpu = placement.place.gpu and torch.cuda.is_available()
    traced = _trace(model, request, str(placement.place) if on_gpu else "cpu")
    call, given, partitioned = traced.call, traced.example, traced.partitioned
    guards = call.model.guards if isinstance(call.model, archive.Archived) else ()
    small = small_size_conditions(partitioned, call.settled(traced.wanted), given)
    conditions = Conditions([*guards, *partitioned.conditions.texts, *small])
    shapes = {name: tuple(t.shape) for name, t in zip(call.inputs.values(), given, strict=True)}
    if broken := conditions.broken_by(shapes):
        raise InputError(
            f"The model computes something else for the example's shapes {shapes} than for others: it is "
            f"traced for {broken:.200}. Give a larger example, or fix the size with `shapes`."
        )
    if request.example_inputs is not None:
        request = replace(request, example_inputs=given)
    elif request.shapes is None:
        request = replace(request, shapes=shapes)
    program = GraftedTrace(partitioned, given, replace(request, outputs=None), placement)
    program.grafted.note_fixed(traced.fixed)
    arrangements = Arrangements(call, given, partitioned, traced.wanted)
    return CompiledModule(call.model, Runner(arrangements, program, conditions))


def calibrate(model: Any, request: Request) -> Calibration:
    partitioned = _trace(model, request, "cpu").partitioned
    return grafted.calibrate(HostedTrace(partitioned), replace(request, outputs=None))


def _trace(model: Any, request: Request, device: str) -> _Traced:
    """A file's weights are read onto `device`."""
    model, example = _opened(model, request.example_inputs, device)
    own_memory([*model.parameters(), *model.buffers()])
    wanted = request.ends[1]
    try:
        return _trace_call(model, example, request, wanted, ())
    except UnknownOutput:
        if wanted is None or not {name for name, _ in model.named_modules()}.issuperset(wanted):
            raise
        return _trace_call(model, example, request, None, wanted)


def _trace_call(
    model: torch.nn.Module, example: Any, request: Request, wanted: Sequence[str] | None, taps: Sequence[str]
) -> _Traced:
    args = example if isinstance(example, tuple | list) else (example,)
    call, arrays = Call.of(model, ((), example) if isinstance(example, Mapping) else (args, {}), taps=taps)
    given, names = _beside(model, arrays), list(call.inputs.values())

    def partition(traced: Trace) -> PartitionedTrace:
        results = list(call.results.names.values())
        outputs = {place: results[place] for place in tensor_places(traced.outputs)}
        traced = replace(traced, source=call.settled(wanted))
        return PartitionedTrace(traced, given, dict(enumerate(names)), outputs, request)

    if isinstance(model, archive.Archived):
        return _Traced(
            call, given, wanted, partition(trace_free(call.function(wanted), model.example, model.free)), {}
        )
    call.ties = list(ties(dict(zip(call.inputs, given, strict=True))))
    sizes = FreeSizes(call.function(wanted), call.settled(wanted), names, given, request.shapes)
    return _Traced(call, given, wanted, *sizes.partition(partition))


def _opened(model: Any, example: Any, device: str) -> tuple[torch.nn.Module, Any]:
    if isinstance(model, str | os.PathLike):
        model = archive.read(Path(model), torch.device(device))
        example = model.example if example is None else example
    elif isinstance(model, CompiledModule):
        model = model.original
    elif not isinstance(model, torch.nn.Module):
        raise ModelError(f"The model is a {type(model).__name__}; give a torch.nn.Module or a .pt2 file.")
    if any(module.training for module in model.modules()):
        raise ModelError("The model is in training mode, and an engine only infers. Call its eval() first.")
    if example is None:
        raise InputError("A torch.nn.Module does not declare its inputs. Pass `example_inputs`.")
    return model, example


def _beside(model: torch.nn.Module, arrays: Collection[Any]) -> Tensors:
    """The arrays as tensors. Those of other libraries go to where the model's weights are."""
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), torch.device("cpu"))
    if not arrays:
        raise InputError("`example_inputs` holds no array. Give a tensor, a tuple of arguments or a dict.")
    return tuple(
        array
        if isinstance(array, torch.Tensor)
        else as_tensor(foreign.host_view(array, "An input")).to(device)
        for array in arrays
    )
