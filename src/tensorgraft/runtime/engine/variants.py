"""Choosing a variant for a call's shapes, and building those that are missing."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

from tensorgraft.errors import InputError, ModelError, OutOfMemoryError, TensorgraftError
from tensorgraft.runtime import fork
from tensorgraft.runtime.cpu import isa
from tensorgraft.runtime.device import CPU
from tensorgraft.runtime.engine.contents import Built, Policy, Recipe
from tensorgraft.runtime.engine.resources import Resources
from tensorgraft.runtime.engine.runner import Runner
from tensorgraft.runtime.inputs import Shape, Shapes
from tensorgraft.runtime.plan import Plan
from tensorgraft.runtime.threads import Threads
from tensorgraft.runtime.variant import Spec, Variant

logger = logging.getLogger(__name__)

_REMEMBERED_FAILURES = 1024


@dataclass(eq=False)
class _Entry:
    built: Built
    evictable: bool
    runner: Runner | None = None


class Variants:
    """Those the engine came with stay. Those built later form a cache that drops the least recently used."""

    def __init__(
        self,
        recipe: Recipe,
        resources: Resources,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        built: Sequence[Built],
        policy: Policy,
        on_eviction: Callable[[], None],
    ) -> None:
        self.resources = resources
        self._recipe = recipe
        self._target = resources.device.target
        self._inputs = inputs
        self._outputs = [spec.name for spec in outputs]
        self._policy = policy
        self._on_eviction = on_eviction
        self._entries = [_Entry(item, evictable=False) for item in built]  # replaced, never changed in place
        self._failures: OrderedDict[tuple[Shape, ...], tuple[type[TensorgraftError], str]] = OrderedDict()
        self._queued: dict[tuple[Shape, ...], Future[None]] = {}
        self._fallback: Runner | None = None
        self._lock = fork.safe(threading.Lock())  # for all of the above
        self._loading = fork.safe(threading.Lock())
        self._building = fork.safe(threading.Lock())  # by a caller, who must not queue
        self._background = Threads(1, "build")
        fork.reset_in_child(self, lambda variants: variants._queued.clear())  # the child queues its own
        # Drops the builds that have not begun. Not a method, so that a finalizer holding it holds no variant.
        self.stop = partial(self._background.shutdown, cancel_futures=True)

    @property
    def built(self) -> tuple[Built, ...]:
        return tuple(entry.built for entry in self._entries)

    def runner(self, shapes: Shapes) -> Runner:
        """What answers a call of these shapes: a variant, or the float model on the host."""
        if runner := self.find(shapes):
            return runner
        policy = self._policy
        if self._is_declared(shapes) or (policy.build_at_runtime and not policy.fallback):
            return self.prepare(shapes)
        if not policy.fallback and not self._is_like_the_host():
            needs = (item.variant.misfit(shapes) for item in self.built if item.target == self._target)
            raise InputError(
                f"The engine is not built for {_describe(shapes)} on {self.resources.device}, and may "
                "neither build nor fall back. Declare the shape with shapes=, or call engine.prepare first."
                + next((f" Its build needs {need}." for need in needs), "")
            )
        if policy.build_at_runtime:
            self._queue(shapes)
        return self._host()

    def prepare(self, shapes: Shapes) -> Runner:
        """The variant for these shapes, built now if need be."""
        if queued := self._queued.get(tuple(shapes.values())):
            queued.result()
        with self._building:
            return self.find(shapes) or self._build(shapes)

    def prepare_for(self, target: str, shapes: Shapes) -> None:
        """As `prepare`, for a GPU that need not be here. Nothing is timed, and nothing loaded."""
        with self._building:
            if not any(item.target == target and _fits(item.variant, shapes) for item in self.built):
                self._add(_Entry(Built(target, *self._recipe.build(target, None, shapes)), evictable=False))

    def renewed(self) -> tuple[Built, ...]:
        """All builds, after those from a file of an older format have been made again."""
        for entry in self._entries:
            self._renew(entry)
        return self.built

    def _renew(self, entry: _Entry) -> None:
        with self._loading:
            target, variant, summary = entry.built
            if variant.outdated or (target == self._target and self._is_for_another_processor(variant)):
                logger.info("Building again for %s: the file is for another format or processor", target)
                gpu = self.resources.device.gpu if target == self._target else None
                entry.built = Built(target, *self._recipe.build(target, gpu, summary.shapes_at(1)))

    def _is_for_another_processor(self, variant: Variant) -> bool:
        targets = {step.target for step in variant.steps if isinstance(step, Plan)}
        return self.resources.device.kind == "cpu" and not all(map(isa.is_chosen, targets))

    def find(self, shapes: Shapes) -> Runner | None:
        """The variant for these shapes, if one is built."""
        for entry in self._entries:
            if not entry.runner and entry.built.target == self._target:
                self._renew(entry)
            if entry.built.target == self._target and _fits(entry.built.variant, shapes):
                runner = entry.runner or self._runner_of(entry)
                runner.used = time.monotonic()
                return runner
        return None

    def load_all(self) -> None:
        for entry in self._entries:
            if entry.built.target == self._target:
                self._renew(entry)
                self._runner_of(entry)

    def _runner_of(self, entry: _Entry) -> Runner:
        with self._loading:
            entry.runner = entry.runner or self._load(entry.built.variant)
            return entry.runner

    def _load(self, variant: Variant) -> Runner:
        with fork.postponed():
            return Runner(variant, self._outputs, self.resources)

    def _host(self) -> Runner:
        if self._fallback is None:
            with self._loading, fork.postponed():
                self._fallback = self._fallback or self._load(self._recipe.host())
        return self._fallback

    def _is_like_the_host(self) -> bool:
        """Whether it runs in float32 on the CPU, so that the float model is as good and no fallback."""
        own = [item.summary for item in self.built if item.target == self._target == CPU.target]
        return any({each.precision, *(layer.precision for layer in each.layers)} == {"fp32"} for each in own)

    def _is_declared(self, shapes: Shapes) -> bool:
        """Whether the user asked for these shapes, so that the float model must not answer in their place."""
        built, policy = self.built, self._policy
        in_range = bool(policy.ranges) and all(
            self._in_range(spec, shapes[spec.name]) for spec in self._inputs
        )
        if in_range and any(item.target == self._target for item in built):
            return True
        return policy.build_at_runtime and (
            in_range or not built or any(_fits(item.variant, shapes) for item in built)
        )

    def _in_range(self, spec: Spec, shape: Shape) -> bool:
        if spec.name not in self._policy.ranges:
            return True
        smallest, largest = self._policy.ranges[spec.name]
        return len(shape) == len(smallest) and all(
            low <= size <= high for low, size, high in zip(smallest[1:], shape[1:], largest[1:], strict=True)
        )

    def _queue(self, shapes: Shapes) -> None:
        key = tuple(shapes.values())

        def build() -> None:
            try:
                if not self.find(shapes):  # an earlier build may serve every batch size
                    self._build(shapes)
            except TensorgraftError as error:
                logger.warning("The host keeps answering: %s", str(error))
            finally:
                with self._lock:
                    del self._queued[key]

        with self._lock:
            if key in self._queued or key in self._failures or len(self._queued) >= self._policy.cache_size:
                return
            logger.info("Building for %s; the host answers meanwhile", _describe(shapes))
            with suppress(RuntimeError):  # the engine has just been closed
                self._queued[key] = self._background.submit(build)

    def _build(self, shapes: Shapes) -> Runner:
        key = tuple(shapes.values())
        if failure := self._failures.get(key):
            raise failure[0](failure[1])
        try:
            filled = {name: shape and (shape[0] or 1, *shape[1:]) for name, shape in shapes.items()}
            gpu = self.resources.device.gpu
            # A GPU build can take minutes, and is of no use to a child.
            with nullcontext() if gpu else fork.postponed():
                variant, summary = self._recipe.build(self._target, gpu, filled)
            if not _fits(variant, shapes):
                raise InputError("the model does not take these shapes.")
            runner = self._load(variant)
        except OutOfMemoryError:
            raise  # it may pass, so it is not remembered
        except Exception as error:
            kind = type(error) if isinstance(error, TensorgraftError) else ModelError
            message = f"Cannot build for {_describe(shapes)} on {self.resources.device}: {error}"
            self._remember(key, kind, message)
            raise kind(message) from error
        runner.used = time.monotonic()
        self._add(_Entry(Built(self._target, variant, summary), evictable=True, runner=runner))
        return runner

    def _remember(self, key: tuple[Shape, ...], kind: type[TensorgraftError], message: str) -> None:
        # Not the error itself, whose traceback would keep the whole build in memory.
        with self._lock:
            self._failures[key] = kind, message
            if len(self._failures) > _REMEMBERED_FAILURES:
                self._failures.popitem(last=False)

    def _add(self, entry: _Entry) -> None:
        """An evicted variant's memory is freed when the last call that uses it ends."""
        with self._lock:
            entries = [*self._entries, entry]
            cached = [entry for entry in entries if entry.evictable]
            if len(cached) > self._policy.cache_size:
                entries.remove(min(cached, key=lambda entry: entry.runner.used if entry.runner else 0))
                self._on_eviction()
            self._entries = entries


def _fits(variant: Variant, shapes: Shapes) -> bool:
    return variant.misfit(shapes) is None


def _describe(shapes: Shapes) -> str:
    return ", ".join(f"'{name}' of shape {shape}" for name, shape in shapes.items())
