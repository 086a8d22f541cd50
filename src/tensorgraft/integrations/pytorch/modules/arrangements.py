"""Answering calls whose arguments are arranged otherwise than the example's, such as `return_dict=False`.

Each new arrangement is traced once. If it computes values that the engine computes, the engine serves it.
"""

import copy
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorgraft.errors import InputError, ModelError, TensorgraftError
from tensorgraft.integrations.pytorch.exporting.regions import PartitionedTrace, Tensors, as_tensor
from tensorgraft.integrations.pytorch.modules.free_sizes import trace_free
from tensorgraft.integrations.pytorch.modules.guard_misses import computes_the_same
from tensorgraft.integrations.pytorch.modules.structure import AttributeGuard
from tensorgraft.integrations.pytorch.tracing.archive import Archived
from tensorgraft.integrations.pytorch.tracing.calls import Arguments, Call, Results
from tensorgraft.integrations.pytorch.tracing.equivalence import Fingerprint
from tensorgraft.integrations.pytorch.tracing.nesting import (
    Branch,
    Constant,
    Layout,
    Path,
    Slot,
    dotted,
    walk,
)
from tensorgraft.integrations.pytorch.tracing.sizes import GuardPrinter, free_axes, shape_text
from tensorgraft.integrations.pytorch.tracing.trace import value
from tensorgraft.runtime import foreign, fork
from tensorgraft.runtime.conditions import Conditions

_KEPT = 32  # arrangements besides the example's


@dataclass(frozen=True, eq=False)
class Arrangement:
    call: Call
    results: Results
    places: Mapping[Path, int]  # among the engine's outputs, for each of the results
    conditions: Conditions | None = None  # on the shapes, beyond the engine's own


class Arrangements:
    """`wanted` names the outputs that the engine computes, if it does not compute all."""

    def __init__(
        self, call: Call, example: Tensors, partitioned: PartitionedTrace, wanted: Collection[str] | None
    ) -> None:
        self.call, self._wanted, self._known = call, wanted, set(partitioned.conditions.texts)
        self._example = dict(zip(call.inputs, example, strict=True))
        self._shapes = dict(
            zip(call.inputs, (value(node).shape for node in partitioned.inputs.values()), strict=True)
        )
        self._division: PartitionedTrace | None = None if isinstance(call.model, Archived) else partitioned
        self._fingerprint = Fingerprint.of(partitioned.trace, call.model, list(call.inputs.values()))
        kind = partitioned.operations.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        places = {path: place for place, path in enumerate(call.results.names)}
        self._all: tuple[Arrangement, ...] = (
            Arrangement(call, call.results, places),
        )  # the example's is first
        self._settings = AttributeGuard(call.model)
        self.lock = fork.safe(threading.RLock())  # held while the module is traced, which swaps its weights

    def find(self, given: Arguments) -> tuple[Arrangement, dict[Path, Any]]:
        """The arrangement of these arguments, and their arrays."""
        if found := self._lookup(given):
            return found
        with self.lock:
            if found := self._lookup(given):
                return found
            self.follow_settings()
            call, arrays = Call.of(self.call.model, given, self.call.inputs, self.call.taps)
            by_path = dict(zip(call.inputs, arrays, strict=True))
            arrangement = self._learn(call, by_path)
            self._all = (self._all[0], arrangement, *self._all[1:_KEPT])
            return arrangement, by_path

    def admits(self, tensors: Tensors) -> bool:
        """Whether the engine is right for these inputs, though their shapes break its guards."""
        with self.lock, torch.autocast(*self._autocast):
            return self._division is not None and computes_the_same(self._division, tensors)

    def for_copy(self, model: torch.nn.Module) -> "Arrangements":
        other = copy.copy(self)
        other.call = copy.copy(self.call)
        other.call.model, other._division = model, None  # its trace runs the first module
        other._all, other._settings = (replace(self._all[0], call=other.call),), AttributeGuard(model)
        return other

    def follow_settings(self) -> bool:
        """Whether an attribute or a hook has changed. Raises if the engine no longer fits the module."""
        if self._settings.unchanged():
            return False
        with self.lock:
            if changed := self._settings.changed():
                now = self._traced(replace(self.call), {})
                if now is None or now.conditions:
                    raise ModelError(
                        "The module computes something else than when it was compiled: "
                        f"{', '.join(changed):.200} changed. Undo that, or compile it again."
                    )
                self._all, self._settings = (now,), AttributeGuard(self.call.model)
        return True

    def _lookup(self, given: Arguments) -> tuple[Arrangement, dict[Path, Any]] | None:
        for arrangement in self._all:
            if (arrays := arrangement.call.match(given)) is not None:
                return arrangement, arrays
        return None

    def _learn(self, call: Call, arrays: Mapping[Path, Any]) -> Arrangement:
        if missing := [name for path, name in self.call.inputs.items() if path not in call.inputs]:
            raise InputError(
                f"The call has no array for '{missing[0]}', and the example had one. Pass it, or compile the "
                "model again with an example that lacks it."
            )
        if not (different := call.differences(self.call)):
            return replace(self._all[0], call=call)
        if found := self._traced(call, arrays):
            self._settings = AttributeGuard(
                call.model
            )  # tracing runs the module's code, which may keep notes
            return found
        culprits = (path for path in different[:-1] if self._matters(call, path, arrays))
        culprit = next(culprits, different[-1])
        name, given, built = _difference(culprit, call.with_defaults(), self.call.with_defaults())
        raise InputError(
            f"Argument '{name}' is {given}; the engine is built for {built}, and the model computes "
            "something else with it. Compile the model again with that in the example. A number that varies "
            "must be a tensor there."
        )

    def _matters(self, call: Call, path: Path, arrays: Mapping[Path, Any]) -> bool:
        """Whether the engine would not serve the example with only this argument taken from the call."""
        base, layout = self.call, call.with_defaults().get(path)
        if layout is None:
            return True
        layouts = {**dict(zip(base.paths, base.layouts, strict=True)), path: layout}
        keywords = base.keywords if path in base.paths else (*base.keywords, str(path[-1]))
        slots = (part.path for _, part in walk(layout, path) if isinstance(part, Slot))
        inputs = {**{slot: dotted(slot) for slot in slots}, **base.inputs}
        return not self._traced(
            Call(base.model, [*layouts], keywords, [*layouts.values()], inputs, base.taps), arrays
        )

    def _traced(self, call: Call, arrays: Mapping[Path, Any]) -> Arrangement | None:
        """None if the engine cannot serve the call. Arrays that the example lacks must go unused."""
        tensors = [
            self._example[path] if path in self._example else _tensor(arrays[path]) for path in call.inputs
        ]
        free = [free_axes(self._shapes.get(path, ())) for path in call.inputs]
        call.ties = self.call.ties
        try:
            with torch.autocast(*self._autocast):
                traced = trace_free(call.function(), tuple(tensors), free)
        except TensorgraftError:
            return None
        ours, theirs = self._fingerprint, Fingerprint.of(traced, call.model, list(call.inputs.values()))
        computed = {hashed: place for place, hashed in reversed(list(enumerate(ours.outputs)))}
        places = {
            p: computed[h] for p, h in zip(call.results.names, theirs.outputs, strict=True) if h in computed
        }
        served = (
            len(places) == len(theirs.outputs)
            if self._wanted is None
            else computed.keys() <= {*theirs.outputs}
        )
        if not served or ours.changes != theirs.changes:
            return None
        shapes = {path: value(node).shape for path, node in zip(call.inputs, traced.arguments, strict=False)}
        texts = [shape_text(name, self._shapes[path]) for path, name in self.call.inputs.items()]
        extra = set(GuardPrinter([shapes[path] for path in self._shapes], texts).assumptions()) - self._known
        return Arrangement(call, call.results, places, Conditions(sorted(extra)) if extra else None)


def _difference(
    path: Path, given: Mapping[Path, Layout], built: Mapping[Path, Layout]
) -> tuple[str, str, str]:
    """The first place within an argument at which two calls differ, and what each has there."""
    ours, theirs = (dict(walk(layouts[path], path)) if path in layouts else {} for layouts in (given, built))
    places = [place for place in ours if ours[place] != theirs.get(place)] or [path]
    leaves = [place for place in places if place in theirs and not isinstance(ours.get(place), Branch)]
    place = leaves[0] if leaves else path
    return dotted(place), _described(ours.get(place)), _described(theirs.get(place))


def _described(layout: Layout | None) -> str:
    if isinstance(layout, Constant):
        return f"{layout.value!r:.40}"
    if isinstance(layout, Branch):
        return f"a {layout.kind.__name__} of {len(layout.keys)}"
    return "an array" if layout else "its absence"


def _tensor(array: Any) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) else as_tensor(foreign.host_view(array, "An argument"))
