"""A module's arguments and results, however they nest, as flat sequences of named tensors."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensorgraft.errors import InputError, ModelError
from tensorgraft.graph.editor import Names
from tensorgraft.integrations.pytorch.internals import pytree
from tensorgraft.integrations.pytorch.trace import Function

_VARIADIC = inspect.Parameter.VAR_KEYWORD
_EITHER_WAY = inspect.Parameter.POSITIONAL_OR_KEYWORD


class Convention:
    """How the model was called in the example. Arguments that are not arrays stay as they were there."""

    def __init__(self, model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._model, self._signature = model, inspect.signature(model.forward)
        leaves, self._nesting = pytree.tree_flatten_with_path(self._bound(args, kwargs))
        self._positional, fresh = len(args), Names(()).fresh
        self._leaves = {fresh(_joined(path)): leaf for path, leaf in leaves}
        self.example = {name: leaf for name, leaf in self._leaves.items() if is_array(leaf)}
        self._leaves |= dict.fromkeys(self.example)
        self.inputs = list(self.example)
        self._is_plain = list(self._signature.parameters) == self.inputs  # nothing but arrays, one by one
        self.outputs: list[str] = []  # known, like their nesting, once `function` has been traced

    def function(self) -> Function:
        """Tracing it settles how the results are named and nested."""

        def call(model: torch.nn.Module, *tensors: torch.Tensor) -> list[Any]:
            results, nesting = pytree.tree_flatten_with_path(self._answer(model, tensors))
            fresh = Names(self.inputs).fresh
            self._results, self.outputs = nesting, [fresh(_output_name(path)) for path, _ in results]
            return [result for _, result in results]

        return Function(call, self._model)

    def trial(self) -> Function:
        """The same for other sizes, once that is settled. It fails if the results nest otherwise."""

        def call(model: torch.nn.Module, *tensors: torch.Tensor) -> list[Any]:
            results, nesting = pytree.tree_flatten(self._answer(model, tensors))
            if nesting != self._results:
                raise ModelError("The model's results nest otherwise than for the example.")
            return results

        return Function(call, self._model)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        if self._is_plain and not kwargs and len(args) == len(self.inputs):
            return args
        try:  # nested lists of numbers, as a tokenizer gives by default, may stand for an array
            leaves = self._nesting.flatten_up_to(self._bound(args, kwargs))
        except ValueError:
            raise InputError(
                "The arguments are not arranged as in the example, which had "
                f"{', '.join(self._leaves)}. Compile the model again for the new arrangement."
            ) from None
        found = dict(zip(self._leaves, leaves, strict=True))
        for name, fixed in self._leaves.items():
            if name not in self.example and (is_array(found[name]) or found[name] != fixed):
                raise InputError(
                    f"Argument '{name}' is {found[name]!r:.40}; the engine is built for {fixed!r}. "
                    "Compile the model again with that in the example."
                )
        return [found[name] for name in self.inputs]

    def nest(self, results: Sequence[Any]) -> Any:
        return results[0] if self._results.is_leaf() else self._results.unflatten(results)

    def _answer(self, model: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        leaves = self._leaves | dict(zip(self.inputs, tensors, strict=True))
        bound = inspect.BoundArguments(self._signature, self._nesting.unflatten(leaves.values()))
        # Decorators, such as those of Hugging Face, look for options among the keywords alone.
        named = list(zip(self._signature.parameters.values(), bound.args, strict=False))[self._positional :]
        keywords = {parameter.name: x for parameter, x in named if parameter.kind is _EITHER_WAY}
        return model(*bound.args[: len(bound.args) - len(keywords)], **keywords, **bound.kwargs)

    def _bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"The model takes {self._signature}: {error}.") from None
        bound.apply_defaults()
        parameters = self._signature.parameters
        return {
            name: dict(sorted(given.items())) if parameters[name].kind is _VARIADIC else given
            for name, given in bound.arguments.items()
        }


def is_array(item: object) -> bool:
    return isinstance(item, torch.Tensor | np.ndarray) or hasattr(item, "__dlpack__")


def _joined(path: Sequence[object]) -> str:
    return ".".join(str(key).strip(".[]'") for key in path)


def _output_name(path: Sequence[object]) -> str:
    name = _joined(path)
    return name if name[:1].isalpha() else f"output_{name}".removesuffix("_")
