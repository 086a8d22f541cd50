"""A trace with engines in place of its regions."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tensorgraft.compiler.build import Placement
from tensorgraft.compiler.grafted import graft
from tensorgraft.compiler.request import Request
from tensorgraft.integrations.pytorch.exporting.hosted_trace import HostedTrace
from tensorgraft.integrations.pytorch.exporting.regions import PartitionedTrace, Tensors, as_traced
from tensorgraft.integrations.pytorch.inductor import Compiler
from tensorgraft.integrations.pytorch.tracing.trace import share_memory, value
from tensorgraft.integrations.pytorch.weights import WeightGuard


class GraftedTrace:
    """Runs a trace with its engines, on the caller's device and stream."""

    def __init__(
        self,
        partitioned: PartitionedTrace,
        given: Sequence[torch.Tensor],
        request: Request,
        placement: Placement,
        compiler: Compiler | None = None,
    ) -> None:
        trace, self.device = partitioned.trace, partitioned.operations.device
        self.holds = partitioned.holds
        self.input_devices = [tensor.device for tensor in given]
        floats = (tensor.dtype for tensor in (*trace.held, *given) if tensor.is_floating_point())
        self.dtype = next(floats, torch.float32)
        self._held = tuple(trace.held)
        self._kept = partitioned.kept_weights()
        self._weight_guard = WeightGuard((*given, *self._held), self._kept)
        self.placement = _near(self.device, placement)
        self.grafted = graft(HostedTrace(partitioned), _for_types(partitioned, request), self.placement)
        self._changed = [trace.arguments.index(node) for node in trace.changes]
        self._code = partitioned.code((list(trace.outputs), list(trace.changes.values())), compiler)
        self._engines = self.grafted.engines
        # Nothing but an engine runs, so an answer from stale weights can be thrown away.
        self.repeatable = self.grafted.is_whole and not self._changed

    def __call__(self, given: Tensors) -> Sequence[Any]:
        arguments = given + self._held
        if self.repeatable:
            return self._code(self._engines, arguments)[0]
        with as_traced(self.device):
            outputs, values = self._code(self._engines, arguments)
            # A new value may be a view of another argument's old one.
            values = [tensor.clone() for tensor in values] if len(values) > 1 else values
            for place, tensor in zip(self._changed, values, strict=True):
                arguments[place].copy_(tensor)
        return outputs

    def for_copy(self, memo: dict[int, Any]) -> "GraftedTrace":
        """The program for a deep copy of the module, which was made with this `memo`."""
        other = copy.copy(self)
        other._held = copy.deepcopy(self._held, memo)
        other._weight_guard = WeightGuard((None,) * len(self.input_devices) + other._held, self._kept)
        other._engines = copy.deepcopy(self._engines, memo)
        other.grafted = replace(self.grafted, engines=other._engines)
        return other

    def is_current(self, given: tuple[Any, ...]) -> bool:
        """Whether the weights are still those that the engines were built from."""
        return self._weight_guard.unchanged(given + self._held)

    def changes_shared_memory(self, given: Tensors) -> bool:
        """Whether an argument that is changed in place aliases another. The trace assumes none does."""
        arguments = given + self._held
        return any(sum(share_memory(arguments[place], t) for t in arguments) > 1 for place in self._changed)


def _near(device: torch.device, placement: Placement) -> Placement:
    if device.type != "cuda":
        return placement
    if placement.device in ("auto", "cuda"):
        placement = replace(placement, device=str(device))
    # ONNX Runtime answering for a new shape would move the tensors through the host.
    return replace(placement, fallback=placement.fallback and not placement.build_at_runtime)


def _for_types(partitioned: PartitionedTrace, request: Request) -> Request:
    """The ONNX form of a bfloat16 model is float32, so its own type has to be asked for."""
    types = {getattr(value(node), "dtype", None) for node in partitioned.operations.nodes}
    if torch.bfloat16 in types and request.precision == "auto" and request.calibration is None:
        return replace(request, precision="bf16")
    return request
