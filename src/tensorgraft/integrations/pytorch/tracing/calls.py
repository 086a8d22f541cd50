"""A call of a module as a function from named tensors to named tensors, which can be traced."""

import enum
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from tensorgraft.errors import InputError, ModelError
from tensorgraft.graph.editor import Names
from tensorgraft.graph.names import require_known
from tensorgraft.integrations.pytorch import internals
from tensorgraft.integrations.pytorch.tracing import nesting
from tensorgraft.integrations.pytorch.tracing.nesting import Branch, Constant, Layout, Path, dotted
from tensorgraft.integrations.pytorch.tracing.trace import FlatModule

Arguments = tuple[Sequence[Any], Mapping[str, Any]]  # positional, and by keyword
Axis = tuple[Path, int]

_PLAIN = (type(None), int, float, complex, str, bytes, type, enum.Enum, torch.dtype, torch.device)
# The first element of a slot's path in `Results`.
_RETURNED, _CHANGED, _ARGUMENT, _INPUT = "returned", "changed", "argument", "input"


class UnknownOutput(InputError):
    """`outputs` has a name that is not among those of the module's results."""


@dataclass(frozen=True)
class Results:
    """What a call returns, and what it leaves in those arguments that it changes, such as a cache."""

    returned: Layout
    changed: Mapping[Path, Layout]
    names: Mapping[Path, str]  # of the slots that are outputs of the trace, in their order

    def deliver(
        self, values: Mapping[Path, Any], arguments: Mapping[Path, Any], inputs: Mapping[Path, Any]
    ) -> Any:
        """Update the arguments and build the result. An output that `values` lacks becomes None."""

        def value_at(path: Path) -> Any:
            if path[0] in (_ARGUMENT, _INPUT):
                return (arguments if path[0] == _ARGUMENT else inputs)[path[1:]]
            return values.get(path)

        for path, layout in self.changed.items():
            nesting.assign(arguments[path], nesting.build(layout, value_at))
        return nesting.build(self.returned, value_at)


@dataclass(eq=False)
class Call:
    """One arrangement of a module's arguments. Those that are not arrays are constants of it.

    An argument's path starts with its parameter's name, whether it is given by position or by keyword.
    """

    model: torch.nn.Module
    paths: Sequence[Path]  # of the arguments as they were given, the positional ones first
    keywords: tuple[str, ...]
    layouts: Sequence[Layout]
    inputs: Mapping[Path, str]  # the name of each array, in the order of the signature
    taps: Sequence[str] = ()  # submodules whose results are returned in place of the module's
    ties: Sequence[tuple[Axis, Axis, int]] = ()  # in each, the first size is the second plus the number
    results: Results = field(init=False)  # set when `function` is traced

    @classmethod
    def of(
        cls, model: torch.nn.Module, given: Arguments, arrays: Collection[Path] = (), taps: Sequence[str] = ()
    ) -> tuple["Call", list[Any]]:
        """The call, and its arrays. At the paths in `arrays`, a number or a list counts as one."""
        args, kwargs = given
        paths = _paths(inspect.signature(model.forward), args, kwargs)
        values = [*args, *kwargs.values()]
        found: dict[Path, Any] = {}
        layouts = {
            place: nesting.flatten(values[place], path, found, arrays) for place, path in paths.items()
        }
        fresh, order = Names(()).fresh, range(len(values))
        inputs = {path: fresh(dotted(path)) for path in found}
        call = cls(model, [paths[i] for i in order], tuple(kwargs), [layouts[i] for i in order], inputs, taps)
        return call, list(found.values())

    def match(self, given: Arguments) -> dict[Path, Any] | None:
        """The arrays, if the arguments are arranged as in this call and have its constants."""
        args, kwargs = given
        if len(args) + len(kwargs) != len(self.layouts) or tuple(kwargs) != self.keywords:
            return None
        found: dict[Path, Any] = {}
        for layout, value in zip(self.layouts, (*args, *kwargs.values()), strict=True):
            if not nesting.match(layout, value, found):
                return None
        return found

    def by_path(self, given: Arguments) -> dict[Path, Any]:
        return dict(zip(self.paths, (*given[0], *given[1].values()), strict=True))

    def differences(self, other: "Call") -> list[Path]:
        """The arguments that are not the same in the two calls, once defaults are filled in."""
        ours, theirs = self.with_defaults(), other.with_defaults()
        return [path for path in ours | theirs if ours.get(path) != theirs.get(path)]

    def with_defaults(self) -> dict[Path, Layout]:
        parameters = inspect.signature(self.model.forward).parameters.values()
        defaults: dict[Path, Layout] = {
            (p.name,): nesting.flatten(p.default, (p.name,), {})
            for p in parameters
            if p.default is not p.empty
        }
        return defaults | dict(zip(self.paths, self.layouts, strict=True))

    def function(self, wanted: Collection[str] | None = None) -> FlatModule:
        """A function of the arrays, which returns the `wanted` outputs. Running it sets `results`."""

        def call(model: torch.nn.Module, *tensors: torch.Tensor) -> list[Any]:
            self.results, values = self._run(model, tensors, wanted)
            return values

        return FlatModule(call, self.model)

    def settled(self, wanted: Collection[str] | None = None) -> FlatModule:
        """The same once `results` is set. It fails if the results are nested in another way."""

        def call(model: torch.nn.Module, *tensors: torch.Tensor) -> list[Any]:
            results, values = self._run(model, tensors, wanted, like=self.results)
            if results != self.results:
                raise ModelError("The model's results are nested in another way than for the example.")
            return values

        return FlatModule(call, self.model)

    def _run(
        self,
        model: torch.nn.Module,
        tensors: Sequence[torch.Tensor],
        wanted: Collection[str] | None,
        like: Results | None = None,
    ) -> tuple[Results, list[Any]]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        for first, second, offset in self.ties:
            size, other = (inputs[path].shape[axis] for path, axis in (first, second))
            if isinstance(size, torch.SymInt) and isinstance(other, torch.SymInt):
                internals.assume(size == other + offset)
        values = [nesting.build(layout, inputs.__getitem__) for layout in self.layouts]
        split = len(values) - len(self.keywords)
        with _tapped(model, self.taps) as tapped:
            result = model(*values[:split], **dict(zip(self.keywords, values[split:], strict=True)))
        if self.taps:
            result = tuple(map(tapped.get, self.taps))
        return _Flattening(self, inputs, values, like).of(result, wanted)


class _Flattening:
    """Works out the `Results` of one run. Where `like` has a slot, a number that is not traced fills it."""

    def __init__(
        self, call: Call, inputs: Mapping[Path, Any], arguments: Sequence[Any], like: Results | None
    ) -> None:
        self._call, self._inputs = call, inputs
        self._arguments = dict(zip(call.paths, arguments, strict=True))
        self._slots = like.names if like else ()
        self._found: dict[Path, Any] = {}

    def of(self, result: Any, wanted: Collection[str] | None) -> tuple[Results, list[Any]]:
        call = self._call
        changed = [
            p for p, layout in zip(call.paths, call.layouts, strict=True) if self._is_changed(p, layout)
        ]
        aliases = {id(self._arguments[path]): (_ARGUMENT, *path) for path in changed}
        returned = nesting.flatten(result, (_RETURNED,), self._found, self._slots, aliases)
        aliases = {id(tensor): (_INPUT, *path) for path, tensor in self._inputs.items()}
        after = {
            path: nesting.flatten(self._arguments[path], (_CHANGED, *path), self._found, self._slots, aliases)
            for path in changed
        }
        self._require_plain([returned, *after.values()])
        if call.taps and isinstance(returned, Branch) and len(call.taps) == 1:
            returned = returned.children[0]
        fresh = Names(call.inputs.values()).fresh
        names = {path: fresh(self._name(path)) for path in self._found}
        if wanted is not None:
            names = _selected(names, wanted)
        return Results(returned, after, names), [self._found[path] for path in names]

    def _is_changed(self, path: Path, layout: Layout) -> bool:
        now: dict[Path, Any] = {}
        same = nesting.match(layout, self._arguments[path], now)
        return not same or any(tensor is not self._inputs[place] for place, tensor in now.items())

    def _name(self, path: Path) -> str:
        role, *rest = path
        if role == _CHANGED:
            return f"{dotted(path[1:])}/new"
        if self._call.taps:
            return dotted((self._call.taps[int(str(rest[0]))], *rest[1:]))
        name = dotted(path[1:])
        return name if name[:1].isalpha() else f"output_{name}".removesuffix("_")

    def _require_plain(self, layouts: Sequence[Layout]) -> None:
        """Any other constant could hide a tensor of this very run."""
        given = {id(leaf.value) for leaf in _constants(self._call.layouts)}
        for leaf in _constants(layouts):
            if not isinstance(leaf.value, _PLAIN) and id(leaf.value) not in given:
                raise ModelError(
                    f"The model returns a {type(leaf.value).__name__}, which an engine cannot rebuild. "
                    "Wrap the model in one that returns tensors."
                )


def _constants(layouts: Sequence[Layout]) -> Iterator[Constant]:
    return (part for layout in layouts for _, part in nesting.walk(layout, ()) if isinstance(part, Constant))


def _selected(names: Mapping[Path, str], wanted: Collection[str]) -> dict[Path, str]:
    """The wanted outputs, with the new contents of changed arguments. A name selects all beneath it."""
    prefixes = {
        path: {name, *(name[:i] for i, c in enumerate(name) if c == ".")} for path, name in names.items()
    }
    try:
        require_known(wanted, set().union(*prefixes.values()), "output or submodule")
    except InputError as error:
        raise UnknownOutput(f"{error} Its outputs are {', '.join(names.values()):.200}.") from None
    return {path: name for path, name in names.items() if path[0] == _CHANGED or prefixes[path] & set(wanted)}


@contextmanager
def _tapped(model: torch.nn.Module, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Collects what these submodules return, copied since a later operation may work in place."""
    found: dict[str, Any] = {}

    def record(name: str, _module: object, _inputs: object, result: Any) -> None:
        if name in found:
            raise InputError(f"`outputs` names the submodule '{name}', which the model calls more than once.")
        tensors: dict[Path, Any] = {}
        found[name] = nesting.build(nesting.flatten(result, (), tensors), lambda path: tensors[path].clone())

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(model.get_submodule(name).register_forward_hook(partial(record, name)))
        yield found
    if missing := [name for name in names if name not in found]:
        raise InputError(f"`outputs` names the submodule '{missing[0]}', which the model does not call.")


def _paths(signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, Path]:
    """The path of each argument by its place in the call, in the order of the signature."""
    try:
        bound = signature.bind(*range(len(args)), **{key: i for i, key in enumerate(kwargs, len(args))})
    except TypeError as error:
        raise InputError(f"The model takes ({', '.join(signature.parameters)}): {error}.") from None
    paths: dict[int, Path] = {}
    for name, places in bound.arguments.items():
        if isinstance(places, int):
            paths[places] = (name,)
        elif isinstance(places, dict):  # `**kwargs`, whose keys are names in their own right
            paths |= {place: (key,) for key, place in sorted(places.items())}
        else:
            paths |= {place: (name, index) for index, place in enumerate(places)}
    return paths
