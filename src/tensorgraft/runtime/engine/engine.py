"""The engine: a built model that answers calls."""

import os
from abc import ABC
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tensorgraft import sources
from tensorgraft.errors import DeviceError, ModelError
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.profile import Profile
from tensorgraft.runtime.device import Device
from tensorgraft.runtime.engine import archive, weights
from tensorgraft.runtime.engine.contents import Built, Contents, Policy, Recipe
from tensorgraft.runtime.engine.dispatch import Dispatcher
from tensorgraft.runtime.engine.stored import StoredRecipe, with_coarse_scales
from tensorgraft.runtime.inputs import arguments, as_shape, check_shapes, named
from tensorgraft.runtime.variant import Spec, Variant
from tensorgraft.summary import Summary
from tensorgraft.transfer.future import Future, in_order
from tensorgraft.validation import require_count


class Engine(ABC):  # noqa: B024 - a framework's compiled model registers as a virtual subclass
    """Made by `tensorgraft.compile` and `tensorgraft.load`. Any number of threads may call one engine.

    Results come back in the array type that went in, on its device, and in memory of their own.
    """

    def __init__(
        self,
        recipe: Recipe,
        device: Device,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec],
        built: Sequence[tuple[str, Variant, Summary]] = (),
        policy: Policy | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        self.recipe = recipe
        self.device = device
        self.target: str | None = None  # the GPU that `compile` was asked to build for
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)
        self.preprocessing = preprocessing  # how image files become its input, if that was stated
        self.made_from = sources.current()  # the files that were read to make it
        self.file: Path | None = None  # the one that it was loaded from
        self._output_names = [spec.name for spec in outputs]
        self._policy = policy or Policy()
        self._dispatcher: Dispatcher | None = Dispatcher(
            recipe, device, self.inputs, self.outputs, [Built(*item) for item in built], self._policy
        )

    def __call__(self, /, *inputs: Any, out: Any = None, **by_name: Any) -> Any:
        """Run on arrays in the model's order or by name. Returns one array, or a tuple of several."""
        if by_name:
            inputs = arguments(inputs, by_name, self.inputs)
        results = self._open().answer(inputs, () if out is None else self._destinations(out))
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, inputs: Any, *, out: Any = None) -> dict[str, Any]:
        """Run on a dict of arrays by name. Returns the outputs by name, in the model's order.

        `out` gives an array for each output to be written into, by name or in order.
        """
        arrays = tuple(named(inputs, self.inputs).values())
        results = self._open().answer(arrays, () if out is None else self._destinations(out))
        return dict(zip(self._output_names, results, strict=True))

    def submit(self, inputs: Any) -> Future[Any]:
        """Copy the inputs, which may then be reused, and run in the background. The future can be awaited.

        A dict gives what `run` would; an array or a tuple gives what calling the engine would.
        """
        names, by_name = self._output_names, isinstance(inputs, Mapping)

        def pack(results: Sequence[Any]) -> Any:
            if by_name:
                return dict(zip(names, results, strict=True))
            return results[0] if len(results) == 1 else tuple(results)

        return self._open().submit(named(inputs, self.inputs), pack)

    def stream(self, batches: Iterable[Any], *, depth: int = 4) -> Iterator[Any]:
        """Yield results in order, overlapping the upload, compute and download of `depth` batches."""
        require_count("depth", depth)
        return in_order(map(self.submit, batches), depth)

    def prepare(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Build for these input shapes now, unless that is done, so that no call waits or falls back.

        An engine that was compiled with `target` builds for that.
        """
        checked = {name: as_shape(shape) for name, shape in named(shapes, self.inputs).items()}
        check_shapes(checked, self.inputs)
        if self.target is None:
            self._open().variants.prepare(checked)
        else:
            self._open().variants.prepare_for(self.target, checked)

    def summary(self) -> Summary:
        """The first build for this device or, until there is one, for the target it was built for."""
        built = self.builds
        if not built:
            raise ModelError("Nothing is built yet. Call the engine, or engine.prepare, with some shapes.")
        return next((item for item in built if item.target == self.device.target), built[0]).summary

    def profile(self, inputs: Any, *, seconds: float = 0.5) -> Profile:
        """Time each kernel of a call on these inputs, for about so long, beside the least it could take."""
        return self._open().profile(named(inputs, self.inputs), seconds)

    @property
    def builds(self) -> tuple[Built, ...]:
        """Everything that is built so far, for any device."""
        return self._open().variants.built

    def refit(
        self,
        model: Any,
        *,
        check: Any = True,
        calibration: Any = None,
        metric: Any = "auto",
        tolerance: float | None = None,
        example_inputs: Any = None,
    ) -> None:
        """Take the weights of a model of the same architecture, and keep the precisions and the kernels.

        The arguments are as in `tensorgraft.compile`. Calls in flight finish on the old weights. If it fails,
        the engine stays as it was.
        """
        from tensorgraft.compiler.refit import refit_engine

        options = {
            "check": check,
            "calibration": calibration,
            "metric": metric,
            "tolerance": tolerance,
            "example_inputs": example_inputs,
        }
        with sources.recording():
            recipe, built = refit_engine(self, model, options)
            dispatcher = Dispatcher(recipe, self.device, self.inputs, self.outputs, built, self._policy)
            dispatcher.variants.load_all()
            self._open()
            # The old dispatcher is freed when the last call that holds it ends.
            self.recipe, self._dispatcher = recipe, dispatcher
            self.made_from = self.made_from | sources.current()

    def load_builds(self) -> None:
        """Put the weights and kernels on the device now, and not in the first call."""
        self._open().variants.load_all()

    def save(self, path: str | os.PathLike[str], *, lean: bool = False) -> None:
        """Write everything built so far, and the recipe for other devices and shapes.

        A `lean` file has the same builds, but its recipe holds rounded weights in place of the float ones.
        """
        built, recipe = self._open().variants.renewed(), self.recipe.to_files()
        if lean or not (self.file and sources.is_same(path, self.file)):  # else nothing of its file is lost
            sources.require_apart(path, self.made_from)
        contents = Contents(self.inputs, self.outputs, self._policy, built, recipe, self.preprocessing)
        archive.write(path, with_coarse_scales(weights.stored(contents, lean=lean)))

    def close(self) -> None:
        """Finish submitted work and free all device memory. Results stay valid."""
        dispatcher, self._dispatcher = self._dispatcher, None
        if dispatcher:
            dispatcher.close()

    def __deepcopy__(self, memo: object) -> "Engine":
        """An engine with device memory of its own. The recipe and the builds never change, and are shared."""
        built = self.builds
        if isinstance(self.recipe, StoredRecipe):
            self.recipe.require_intact()
        copy = Engine(
            self.recipe, self.device, self.inputs, self.outputs, built, self._policy, self.preprocessing
        )
        copy.file, copy.made_from = self.file, set(self.made_from)
        copy.load_builds()
        return copy

    def __copy__(self) -> "Engine":
        return self.__deepcopy__({})

    def __reduce__(self) -> tuple[Any, ...]:
        """An engine goes to another process as the bytes of its file."""
        from tensorgraft.runtime.engine.file import from_bytes, to_bytes  # which import this module

        return from_bytes, (to_bytes(self), str(self.device))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        inputs = ", ".join(spec.name for spec in self.inputs)
        return f"<Engine on {self.device}: ({inputs}) -> ({', '.join(self._output_names)})>"

    def _open(self) -> Dispatcher:
        dispatcher = self._dispatcher
        if dispatcher is None:
            raise DeviceError("The engine is closed. Load or compile it again.")
        return dispatcher

    def _destinations(self, out: Any) -> tuple[Any, ...]:
        return tuple(named(out, self.outputs, "output").values())
