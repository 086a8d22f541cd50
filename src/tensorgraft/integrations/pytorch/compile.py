"""`tensorgraft.compile` for a `torch.nn.Module` or a `.pt2` file."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tensorgraft.compiler import grafted
from tensorgraft.compiler.build import Placement
from tensorgraft.compiler.grafted import GraftedModel
from tensorgraft.compiler.request import Request
from tensorgraft.compiler.shapes import declared_ranges
from tensorgraft.errors import InputError, ModelError
from tensorgraft.integrations.pytorch import archive
from tensorgraft.integrations.pytorch.batch import divide_with_batch, divide_with_length, trace_free
from tensorgraft.integrations.pytorch.calls import Convention
from tensorgraft.integrations.pytorch.domain import small_size_conditions
from tensorgraft.integrations.pytorch.graft import Program
from tensorgraft.integrations.pytorch.regions import Division, HostedTrace, Tensors, as_tensor
from tensorgraft.integrations.pytorch.structure import Structure
from tensorgraft.integrations.pytorch.trace import Trace, tensor_places
from tensorgraft.integrations.pytorch.weights import own_memory
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.runtime import foreign
from tensorgraft.runtime.conditions import Conditions
from tensorgraft.runtime.device import resolve
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.inputs import UNNAMED, check_shapes, host_input, named, require_conditions
from tensorgraft.runtime.variant import Spec, SpecWithConditions

_REMEMBERED_SHAPES = 1024


def compile(model: Any, request: Request, placement: Placement) -> "CompiledModule":
    on_gpu = placement.place.gpu and torch.cuda.is_available()
    model, convention, given, division = _divided(model, request, str(placement.place) if on_gpu else "cpu")
    guards = model.guards if isinstance(model, archive.Archived) else ()
    small = small_size_conditions(division, convention.trial(), given)
    conditions = Conditions([*guards, *division.conditions.texts, *small])
    shapes = {name: tuple(t.shape) for name, t in zip(convention.inputs, given, strict=True)}
    if broken := conditions.broken_by(shapes):
        raise InputError(
            f"The model computes something else for the example's shapes {shapes} than for others: it is "
            f"traced for {broken:.200}. Give a larger example, or fix the size with `shapes`."
        )
    if request.example_inputs is not None:
        request = replace(request, example_inputs=given)
    elif request.shapes is None:
        request = replace(request, shapes=shapes)
    program = Program(division, given, request, placement)
    return CompiledModule(model, convention, division, conditions, program)


def calibrate(model: Any, request: Request) -> Calibration:
    *_, division = _divided(model, request, "cpu")
    return grafted.calibrate(HostedTrace(division), request)


def _divided(
    model: Any, request: Request, device: str
) -> tuple[torch.nn.Module, Convention, Tensors, Division]:
    """The module, how it is called, its example and its regions. A file's weights are read onto `device`."""
    example = request.example_inputs
    if isinstance(model, str | os.PathLike):
        model = archive.read(Path(model), torch.device(device))
        example = model.example if example is None else example
    elif not isinstance(model, torch.nn.Module):
        raise ModelError(f"The model is a {type(model).__name__}; give a torch.nn.Module or a .pt2 file.")
    if any(module.training for module in model.modules()):
        raise ModelError("The model is in training mode, and an engine only infers. Call its eval() first.")
    if example is None:
        raise InputError("A torch.nn.Module does not declare its inputs. Pass `example_inputs`.")

    own_memory([*model.parameters(), *model.buffers()])
    args = example if isinstance(example, tuple | list) else (example,)
    convention = (
        Convention(model, (), example) if isinstance(example, Mapping) else Convention(model, args, {})
    )
    given = _beside(model, convention.example.values())

    def divide(traced: Trace) -> Division:
        outputs = {place: convention.outputs[place] for place in tensor_places(traced.outputs)}
        return Division(traced, given, dict(enumerate(convention.inputs)), outputs, request)

    if isinstance(model, archive.Archived):
        division = divide(trace_free(convention.function(), model.example, model.free))
    else:
        free = _declared_axes(request, convention.inputs, given)
        found = divide_with_length(convention, given, divide) if request.shapes is None else None
        division = found or divide_with_batch(convention, given, free, divide)
    return model, convention, given, division


@Engine.register
class CompiledModule(GraftedModel):
    """Called as the module is. It refuses to answer once the module is no longer what was compiled."""

    def __init__(
        self,
        model: torch.nn.Module,
        convention: Convention,
        division: Division,
        conditions: Conditions,
        program: Program,
    ) -> None:
        self.grafted = program.grafted
        self._convention, self._program, self._structure = convention, program, Structure(model)
        self._device, self._conditions = division.operations.device, conditions
        self._places = {convention.outputs[place]: place for place in tensor_places(division.trace.outputs)}
        self._accepted: set[object] = set()

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        return self._convention.nest(self._answer(self._convention.flatten(inputs, named)))

    def run(self, inputs: Any, *, out: Any = None) -> dict[str, Any]:
        if out is not None:
            raise InputError("A compiled module allocates its results. For `out`, save it and load the file.")
        results = self._answer(list(named(inputs, self.inputs).values()))
        return {name: results[place] for name, place in self._places.items()}

    def save(self, path: str | os.PathLike[str], *, lean: bool = False) -> None:
        self._require_current((torch.empty(0),) * len(self.inputs))
        self.grafted.save(path, self._with_conditions, lean=lean)

    def _with_conditions(self, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
        *others, last = inputs
        if self._conditions.texts:
            last = SpecWithConditions(last.name, last.shape, last.dtype, self._conditions.texts)
        return (*others, last)

    def _answer(self, arrays: Sequence[Any]) -> Sequence[Any]:
        self.grafted.require_open()
        program = self._program
        tensors = tuple(map(self._tensor, arrays, self.inputs))
        self._require_fit(tensors)
        if program.repeatable:
            results = program(tensors)  # first, so that the GPU works while the weights are checked
            self._require_current(tensors)
        else:
            self._require_current(tensors)
            results = self._at_home(tensors)
        if isinstance(arrays[0], torch.Tensor):
            return results
        return [
            _like(arrays[0], result) if isinstance(result, torch.Tensor) else result for result in results
        ]

    def _at_home(self, tensors: Tensors) -> Sequence[Any]:
        """PyTorch's part runs where the module is. Results go back to where the inputs were."""
        if self._program.changes_shared_memory(tensors):
            raise InputError("The model changes an input that shares memory with another. Clone one of them.")
        if any(tensor.device == self._device for tensor in tensors):
            return self._program(tensors)
        results = self._program(tuple(tensor.to(self._device) for tensor in tensors))
        return [r.to(tensors[0].device) if isinstance(r, torch.Tensor) else r for r in results]

    def _tensor(self, array: Any, spec: Spec) -> torch.Tensor:
        if not isinstance(array, torch.Tensor):
            return (
                torch.from_dlpack(array) if foreign.on_device(array) else as_tensor(host_input(array, spec))
            )
        if array.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"Input '{spec.name}' needs gradients, and an engine has none. Detach it, or use the module."
            )
        return array

    def _require_fit(self, tensors: Tensors) -> None:
        key = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        if key in self._accepted:
            return
        shapes = {spec.name: tuple(t.shape) for spec, t in zip(self.inputs, tensors, strict=True)}
        check_shapes(shapes, self.inputs)
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            if (found := foreign.dtype_of(tensor).name) != spec.dtype:
                raise InputError(f"Input '{spec.name}' has type {found}; the model expects {spec.dtype}.")
        require_conditions(shapes, self._conditions)
        if len(self._accepted) < _REMEMBERED_SHAPES:
            self._accepted.add(key)

    def _require_current(self, tensors: Tensors) -> None:
        if not (self._structure.unchanged() and self._program.is_current(tensors)):
            raise ModelError(
                "The module's weights, device or mode have changed since it was compiled. Compile it again, "
                "or compile a copy.deepcopy of it to keep an engine that does not follow it."
            )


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


def _declared_axes(request: Request, names: Sequence[str], tensors: Tensors) -> list[list[int]]:
    """The axes of each input that `shapes` gives other sizes than the example has."""
    specs = [Spec(name, (UNNAMED,) * t.ndim, "") for name, t in zip(names, tensors, strict=True)]
    ranges = declared_ranges(request.shapes, specs)
    sizes = (zip(t.shape, *ranges.get(name, ()), strict=True) for name, t in zip(names, tensors, strict=True))
    return [[axis for axis, along in enumerate(axes) if len(set(along)) > 1] for axes in sizes]


def _like(example: Any, tensor: torch.Tensor) -> Any:
    if foreign.on_device(example):
        return foreign.like(example, foreign.device_view(tensor, resolve(tensor.device), 0, "A result"))
    return foreign.like(example, foreign.host_view(tensor, "A result"))
