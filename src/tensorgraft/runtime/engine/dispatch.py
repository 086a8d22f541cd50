"""The path of a call: check the inputs, choose a variant, run it, and hand back the results."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorgraft.errors import DeviceError
from tensorgraft.profile import Profile
from tensorgraft.runtime.device import Device
from tensorgraft.runtime.engine import direct, profiling
from tensorgraft.runtime.engine.call import Call
from tensorgraft.runtime.engine.contents import Built, Policy, Recipe
from tensorgraft.runtime.engine.direct import DirectCall
from tensorgraft.runtime.engine.libraries import Library, library_of, signature
from tensorgraft.runtime.engine.queued import QueuedCall, Replay
from tensorgraft.runtime.engine.resources import Resources
from tensorgraft.runtime.engine.runner import Runner
from tensorgraft.runtime.engine.variants import Variants
from tensorgraft.runtime.inputs import Shape, Shapes, named
from tensorgraft.runtime.platform import on_collection
from tensorgraft.runtime.streams import StreamPool
from tensorgraft.runtime.threads import Threads
from tensorgraft.runtime.variant import UNNAMED, Spec
from tensorgraft.transfer.future import Future, start

_REPLAYS = 1024
# While one waits for its results and hands them over, the others have work queued on the device.
_WORKERS = 3


class Dispatcher:
    """All that an engine holds on its device hangs from here, and is freed when this is dropped."""

    def __init__(
        self,
        recipe: Recipe,
        device: Device,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        built: Sequence[Built],
        policy: Policy,
    ) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._names = [spec.name for spec in outputs]
        self._resources = Resources(device)
        self._copy_streams = self._resources.transfers.copier.streams
        self._call_streams = StreamPool(device.platform)  # apart, as each comes to have an arena
        self._replays: dict[object, Replay | DirectCall] = {}
        self._on_cpu = device.kind == "cpu"
        self.variants = Variants(recipe, self._resources, inputs, outputs, built, policy, self._replays.clear)
        on_collection(self, partial(self.variants.stop, wait=False))
        self._workers = Threads(_WORKERS, "submit")
        # Submitted plans take turns: side by side they would end together, and idle the device together.
        self._submissions = self._resources.transfers.stream()

    def answer(self, inputs: tuple[Any, ...], out: tuple[Any, ...]) -> Sequence[Any]:
        key = direct.key(inputs) if self._on_cpu and not out else None
        if key and isinstance(known := self._replays.get(key), DirectCall):
            with self._call_streams.borrow() as stream:
                return known(inputs, self._resources.workspace(stream))
        if self._replays:
            replay = self._replays.get(signature(inputs, out))
            if isinstance(replay, Replay) and (results := replay(inputs, out)):
                return results
        arrays = named(inputs, self._inputs)
        library = library_of(inputs + out, self._resources.device)
        if not library:
            with self._call_streams.borrow() as stream:
                call = Call(self._resources, stream)
                runner = self._begin(call, arrays)
                answers = self._finish(call, runner, out)
            if key and runner and (known := DirectCall.of(runner, arrays, self._names)):
                self._remember(key, known)
            return answers
        call = QueuedCall(self._resources, library)
        if self._resources.device.platform.is_capturing(call.stream):
            return self._capture(library, arrays, out)
        runner = self._begin(call, arrays)
        results = self._finish(call, runner, out)
        outputs = dict(zip(self._names, results, strict=True))
        if runner and (replay := Replay.of(library, self._resources, runner, arrays, outputs)):
            self._remember(signature(inputs, out), replay)
        return results

    def _remember(self, key: object, replay: Replay | DirectCall) -> None:
        if len(self._replays) >= _REPLAYS:
            self._replays.clear()
        self._replays[key] = replay

    def submit(self, arrays: Mapping[str, Any], pack: Callable[[Sequence[Any]], Any]) -> Future[Any]:
        with self._copy_streams.borrow() as stream:
            call = Call(self._resources, stream)
            runner = self._begin(call, arrays)
            call.snapshot(runner.read_only_on_device if runner else ())

        def finish() -> Any:
            with self._copy_streams.borrow() as call.stream:
                call.compute_stream = self._submissions.handle
                return pack(self._finish(call, runner, ()))

        try:
            return start(self._workers, finish)
        except RuntimeError as error:
            raise DeviceError("The engine was closed during the call.") from error

    def profile(self, arrays: Mapping[str, Any], seconds: float) -> Profile:
        with self._call_streams.borrow() as stream:
            call = Call(self._resources, stream)
            shapes = call.accept(arrays, self._inputs)
            return profiling.profile(self.variants.prepare(shapes), call, shapes, self._resources, seconds)

    def close(self) -> None:
        if self._workers.is_current():  # a future's callback: its thread cannot wait for itself
            threading.Thread(target=self.close, name="tensorgraft-close").start()
            return
        self._workers.shutdown()
        self.variants.stop(wait=True)
        self._resources.transfers.close()
        self._resources.device.platform.collect()

    def _capture(self, library: Library, arrays: Mapping[str, Any], out: tuple[Any, ...]) -> Sequence[Any]:
        from tensorgraft.runtime.engine import captured

        with captured.recording(self._resources, library, (*arrays.values(), *out)) as call:
            runner = self._begin(call, arrays, lambda shapes: captured.checked(self.variants.find(shapes)))
            return self._finish(call, runner, out)

    def _begin(
        self, call: Call, arrays: Mapping[str, Any], choose: Callable[[Shapes], Runner] | None = None
    ) -> Runner | None:
        """Take the inputs and choose what runs, which for an empty batch may be nothing."""
        shapes = call.accept(arrays, self._inputs)
        if empty := self._empty_outputs(shapes):
            call.store(empty.items())
            return None
        return (choose or self.variants.runner)(shapes)

    def _finish(self, call: Call, runner: Runner | None, out: tuple[Any, ...]) -> Sequence[Any]:
        if runner:
            runner.run(call)
        if out:
            call.write(dict(zip(self._names, out, strict=True)))
            return out
        results = call.results(self._names)
        return [results[name] for name in self._names]

    def _empty_outputs(self, shapes: Mapping[str, Shape]) -> dict[str, Any]:
        """The outputs, if the model declares them empty for these inputs. Many operators would fail."""
        if not any(shape[:1] == (0,) for shape in shapes.values()):
            return {}
        sizes = {
            dim: size
            for spec in self._inputs
            for dim, size in zip(spec.shape or (), shapes[spec.name], strict=False)
            if dim != UNNAMED
        }
        outputs = {}
        for spec in self._outputs:
            shape = [dim if isinstance(dim, int) else sizes.get(dim, -1) for dim in spec.shape or ()]
            if min(shape, default=-1) != 0:
                return {}
            outputs[spec.name] = np.empty(shape, spec.dtype)
        return outputs
