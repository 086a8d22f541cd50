"""Answering the calls of a compiled module: checking arguments, running engines, nesting results."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensorgraft.errors import InputError, ModelError
from tensorgraft.integrations.pytorch.exporting.regions import Tensors, as_tensor
from tensorgraft.integrations.pytorch.graft import GraftedTrace
from tensorgraft.integrations.pytorch.modules.arrangements import Arrangements
from tensorgraft.integrations.pytorch.modules.structure import StructureGuard
from tensorgraft.integrations.pytorch.tracing.calls import Arguments
from tensorgraft.integrations.pytorch.tracing.nesting import Path, flatten
from tensorgraft.integrations.pytorch.tracing.trace import has_no_values
from tensorgraft.runtime import foreign
from tensorgraft.runtime.conditions import Conditions
from tensorgraft.runtime.device import resolve
from tensorgraft.runtime.inputs import check_shapes, host_input, named, require_conditions
from tensorgraft.runtime.variant import Spec, SpecWithConditions

_REMEMBERED_SHAPES = 1024


class Runner:
    """It refuses to answer once the module is no longer what was compiled."""

    def __init__(self, arrangements: Arrangements, program: GraftedTrace, conditions: Conditions) -> None:
        self.program, self._arrangements, self._conditions = program, arrangements, conditions
        call = arrangements.call
        self._paths, self._structure = list(call.inputs), StructureGuard(call.model)
        self._inputs = tuple(program.grafted.hosted.inputs)
        returned = {spec.name for spec in program.grafted.hosted.outputs}
        self._places = {name: i for i, name in enumerate(call.results.names.values()) if name in returned}
        self._accepted: set[object] = set()
        self._refused: deque[object] = deque(maxlen=_REMEMBERED_SHAPES)

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        """As the module is called."""
        given = args, kwargs
        if torch.compiler.is_exporting() and _is_traced(given):  # a module that holds this one is compiled
            return self._arrangements.call.model(*args, **kwargs)
        arrangement, arrays = self._arrangements.find(given)
        outputs, followed = self._answer([arrays[path] for path in self._paths])
        if followed:
            arrangement, arrays = self._arrangements.find(given)
        if arrangement.conditions:
            shapes = {
                spec.name: np.shape(arrays[p]) for spec, p in zip(self._inputs, self._paths, strict=True)
            }
            require_conditions(shapes, arrangement.conditions)
        results = arrangement.results
        values = {path: outputs[place] for path, place in arrangement.places.items()}
        return results.deliver(values, arrangement.call.by_path(given) if results.changed else {}, arrays)

    def run(self, inputs: Any) -> dict[str, Any]:
        """From arrays by name to arrays by name."""
        outputs, _ = self._answer(list(named(inputs, self._inputs).values()))
        return {name: outputs[place] for name, place in self._places.items()}

    def for_copy(self, model: torch.nn.Module, memo: dict[int, Any]) -> "Runner":
        """A runner for a deep copy of the module, which was made with this `memo`."""
        arrangements = self._arrangements.for_copy(model)
        return Runner(arrangements, self.program.for_copy(memo), self._conditions)

    def with_conditions(self, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
        """The inputs of a saved engine, which refuses the shapes that the trace does not hold for."""
        *others, last = inputs
        if self._conditions.texts:
            last = SpecWithConditions(last.name, last.shape, last.dtype, self._conditions.texts)
        return (*others, last)

    def require_current(self) -> bool:
        """Returns whether attributes of the module have changed in a way that leaves the engine right."""
        if not self._is_current():
            with self._arrangements.lock:  # another thread may be tracing the module
                if not self._is_current():
                    raise ModelError(
                        "The module's weights, device or mode have changed since it was compiled. Compile it "
                        "again, or compile a copy.deepcopy of it to keep an engine that does not follow it."
                    )
        return self._arrangements.follow_settings()

    def _is_current(self) -> bool:
        return self._structure.unchanged() and self.program.is_current((None,) * len(self._inputs))

    def _answer(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], bool]:
        program = self.program
        program.grafted.require_open()
        tensors = tuple(map(_tensor, arrays, self._inputs))
        self._require_fit(tensors)
        if program.repeatable and all(tensor.device == tensors[0].device for tensor in tensors[1:]):
            outputs = program(tensors)  # first, so that the GPU works while the module is checked
            followed = self.require_current()
        else:
            followed = self.require_current()
            outputs = self._on_own_device(tensors)
        if not isinstance(arrays[0], torch.Tensor):
            outputs = [_like(arrays[0], item) if isinstance(item, torch.Tensor) else item for item in outputs]
        return outputs, followed

    def _on_own_device(self, tensors: Tensors) -> Sequence[Any]:
        """PyTorch's part runs where the module is. Results go back to where the first input was."""
        program = self.program
        if program.changes_shared_memory(tensors):
            raise InputError("The model changes an input that shares memory with another. Clone one of them.")
        outputs = program(tuple(map(torch.Tensor.to, tensors, program.input_devices)))
        if tensors[0].device == program.input_devices[0]:
            return outputs
        return [item.to(tensors[0].device) if isinstance(item, torch.Tensor) else item for item in outputs]

    def _require_fit(self, tensors: Tensors) -> None:
        key = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        if key in self._accepted:
            return
        shapes = {spec.name: tuple(t.shape) for spec, t in zip(self._inputs, tensors, strict=True)}
        check_shapes(shapes, self._inputs)
        for spec, tensor in zip(self._inputs, tensors, strict=True):
            if (found := foreign.dtype_of(tensor).name) != spec.dtype:
                raise InputError(f"Input '{spec.name}' has type {found}; the model expects {spec.dtype}.")
        if self._conditions.broken_by(shapes):
            self.require_current()
            if key in self._refused or not self._arrangements.admits(tensors):
                self._refused.append(key)
                require_conditions(shapes, self._conditions)
        if len(self._accepted) >= _REMEMBERED_SHAPES:
            self._accepted.clear()
        self._accepted.add(key)


def _is_traced(given: Arguments) -> bool:
    leaves: dict[Path, Any] = {}
    flatten(given, (), leaves)
    return any(isinstance(t, torch.Tensor) and has_no_values(t) for t in leaves.values())


def _tensor(array: Any, spec: Spec) -> torch.Tensor:
    if not isinstance(array, torch.Tensor):
        return torch.from_dlpack(array) if foreign.on_device(array) else as_tensor(host_input(array, spec))
    if array.requires_grad and torch.is_grad_enabled():
        raise InputError(
            f"Input '{spec.name}' needs gradients, and an engine has none. Detach it, or use the module."
        )
    return array


def _like(example: Any, tensor: torch.Tensor) -> Any:
    if foreign.on_device(example):
        return foreign.like(example, foreign.device_view(tensor, resolve(tensor.device), 0, "A result"))
    return foreign.like(example, foreign.host_view(tensor, "A result"))
