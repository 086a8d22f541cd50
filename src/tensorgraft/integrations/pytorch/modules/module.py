"""The `nn.Module` that `tensorgraft.compile` returns in place of a module."""

import copy
import inspect
import os
from collections.abc import Iterator
from typing import Any, NoReturn, Self

import torch

from tensorgraft.compiler.grafted import GraftedModel
from tensorgraft.errors import InputError, ModelError
from tensorgraft.integrations.pytorch import internals
from tensorgraft.integrations.pytorch.modules.runner import Runner
from tensorgraft.runtime.engine.engine import Engine

_OF_THE_ENGINE = ("recipe", "preprocessing")


@Engine.register
class CompiledModule(torch.nn.Module, GraftedModel):
    """Stands in for a module, and has the methods of an `Engine` too.

    Calls go to the engines. Weights and submodules are the original's own, and other attributes are read
    from it and written to it. Its other methods, such as `generate`, run the original in PyTorch.
    """

    def __init__(self, original: torch.nn.Module, runner: Runner) -> None:
        torch.nn.Module.__init__(self)
        forward = torch.compiler.disable(runner.call)
        forward.__signature__ = inspect.signature(original.forward)  # libraries pass only what it names
        own: Any = vars(self)
        own.update(internals.registries(original), original=original, forward=forward)
        own.update(grafted=runner.program.grafted, _runner=runner)
        own.update(state_dict=original.state_dict, load_state_dict=original.load_state_dict)
        del own["training"]

    def run(self, inputs: Any, *, out: Any = None) -> dict[str, Any]:
        """Run on a dict of arrays by name. Returns the outputs by name."""
        if out is not None:
            raise InputError("A compiled module allocates its results. For `out`, save it and load the file.")
        return self._runner.run(inputs)

    def save(self, path: str | os.PathLike[str], *, lean: bool = False) -> None:
        """Write an ordinary engine file, which runs without PyTorch."""
        self._runner.require_current()
        self.grafted.save(path, self._runner.with_conditions, lean=lean)

    def train(self, mode: bool = True) -> Self:
        self.original.train(mode)
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pipelines choose what to do with a model by `isinstance`, and by the name of its class."""
        return type(self.original)

    def __getattr__(self, name: str) -> Any:
        original = vars(self).get("original")
        if name in ("device", "dtype") and not hasattr(original, name):
            return getattr(self._runner.program, name)
        if name in _OF_THE_ENGINE and self.grafted.is_whole and not hasattr(original, name):
            return getattr(self.grafted.whole(), name)
        return getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "original" not in vars(self):
            object.__setattr__(self, name, value)
        else:
            setattr(self.original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.original, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self.original), "original"})

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.original)

    def __getitem__(self, key: Any) -> Any:
        return self.original[key]

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModule":
        self._runner.require_current()
        original = copy.deepcopy(self.original, memo)
        return CompiledModule(original, self._runner.for_copy(original, memo))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise ModelError("A compiled module cannot be pickled. Call its save(), or pickle its `original`.")

    def __repr__(self) -> str:
        return f"CompiledModule({self.original!r})"
