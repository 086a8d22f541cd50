"""Running the JSON graph of a `.pt2` file, so that it can be traced. It can call operators, and no Python."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensorgraft.integrations.pytorch import internals

# The numbers of torch.export's schema.
DTYPES = dict(
    enumerate(
        (
            *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
            *(torch.float16, torch.float32, torch.float64),
            *(torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.bfloat16),
        ),
        start=1,
    )
)
_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_LAYOUTS = {7: torch.strided}
_KEYWORD = 2

_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ lshift rshift"
_ON_SIZES = "sym_int sym_float sym_ite sym_max sym_min sym_not sym_sqrt"


def _without_gradients(enabled: bool, graph: Callable[..., Any], *args: Any) -> Any:
    return graph(*args)


def _autocast(
    device: str, dtype: Any, enabled: bool, cache: Any, graph: Callable[..., Any], *args: Any
) -> Any:
    with torch.autocast(device, dtype, enabled):
        return graph(*args)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.{name}": getattr(torch, name) for name in _ON_SIZES.split()},
    "math.trunc": math.trunc,
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _without_gradients,
    "torch.ops.higher_order.wrap_with_autocast": _autocast,
}
# An operator that takes text could take a path. These take the name of a mode, or an equation.
_TEXTS = {"approximate", "assert_msg", "equation", "indexing", "interpolation", "mode", "norm", "ord"}
_TEXTS |= {"padding", "reduce", "rounding_mode", "side", "UPLO"}


class Unreadable(Exception):
    """The file is sound, but holds something that is not read."""


def tagged(union: Mapping[str, Any]) -> tuple[str, Any]:
    (pair,) = union.items()
    return pair


class Replay:
    """What the file places on `home`, the device of its first input, goes to `device`."""

    def __init__(self, home: Mapping[str, Any], device: torch.device) -> None:
        self._home, self._device = home["type"], device

    def verify(self, graph: Mapping[str, Any]) -> None:
        for node in graph["nodes"]:
            _function(node["target"])
            for item in node["inputs"]:
                kind, content = tagged(item["arg"])
                if kind == "as_graph":
                    self.verify(content["graph"])
                elif kind == "as_string" and item["name"] not in _TEXTS:
                    raise Unreadable(f"it calls {node['target']} with a text for '{item['name']}'")

    def run(self, graph: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[Any]:
        values = dict(inputs)
        for node in graph["nodes"]:
            given = [(item, self._argument(item["arg"], values)) for item in node["inputs"]]
            args = [argument for item, argument in given if item.get("kind") != _KEYWORD]
            kwargs = {item["name"]: argument for item, argument in given if item.get("kind") == _KEYWORD}
            result = _function(node["target"])(*args, **kwargs)
            several = isinstance(result, tuple) or len(node["outputs"]) > 1
            for output, item in zip(node["outputs"], result if several else [result], strict=False):
                _store(output, item, values)
        return [self._argument(output, values) for output in graph["outputs"]]

    def _argument(self, argument: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
        match tagged(argument):
            case "as_none", _:
                return None
            case "as_tensor", tensor:
                return values[tensor["name"]]
            case "as_name", name:
                return values[name]
            case "as_tensors", tensors:
                return [values[tensor["name"]] for tensor in tensors]
            case "as_int" | "as_ints" | "as_int_lists" | "as_bool" | "as_bools" | "as_string", plain:
                return plain
            case "as_float", number:
                return float(number)  # infinities are written as text
            case "as_floats", numbers:
                return list(map(float, numbers))
            case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor", inner:
                return self._argument(inner, values)
            case "as_sym_ints" | "as_sym_bools" | "as_sym_floats" | "as_optional_tensors", items:
                return [self._argument(item, values) for item in items]
            case "as_scalar_type", number:
                return DTYPES[number]
            case "as_memory_format", number:
                return _FORMATS[number]
            case "as_layout", number:
                return _LAYOUTS[number]
            case "as_device", device:
                return self._device if device["type"] == self._home else torch.device("cpu")
            case "as_graph", inner:
                return functools.partial(self._call, inner["graph"])
        raise Unreadable(f"it has an argument of the kind '{tagged(argument)[0]}'")

    def _call(self, graph: Mapping[str, Any], *args: Any) -> tuple[Any, ...]:
        values: dict[str, Any] = {}
        for declared, argument in zip(graph["inputs"], args, strict=True):
            _store(declared, argument, values)
        return tuple(self.run(graph, values))


def _function(target: str) -> Callable[..., Any]:
    if target in _FUNCTIONS:
        return _FUNCTIONS[target]
    parts = target.removeprefix("torch.ops.").split(".")
    if len(parts) == 3 and not any(part.startswith("__") for part in (parts[0], parts[2])):
        found = functools.reduce(lambda owner, name: getattr(owner, name, None), parts, torch.ops)
        if isinstance(found, internals.OpOverload):
            return found
    raise Unreadable(f"it calls '{target}', which is no operator, or whose library has not been imported")


def _store(output: Mapping[str, Any], result: Any, values: dict[str, Any]) -> None:
    match tagged(output):
        case "as_tensor", tensor:
            values[tensor["name"]] = result
        case "as_tensors", tensors:
            values.update(zip((tensor["name"] for tensor in tensors), result, strict=True))
        case "as_sym_int" | "as_sym_bool" | "as_sym_float", {"as_name": name}:
            values[name] = result
