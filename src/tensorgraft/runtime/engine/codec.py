"""Dataclasses to JSON and back, led by their annotations. Bytes are stored apart, and named in the JSON."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from tensorgraft.runtime.variant import Blob

_TAG = "type"

_fields: Callable[[Any], dict[str, Any]] = functools.cache(get_type_hints)


def encode(value: Any, store: Callable[[str, Blob], str], field: str = "") -> Any:
    """`store` keeps the bytes of a field, and returns their name."""
    if dataclasses.is_dataclass(value):
        fields = {name: encode(getattr(value, name), store, name) for name in _fields(type(value))}
        return {_TAG: type(value).__name__, **fields}
    if isinstance(value, Mapping):
        return {key: encode(item, store, field) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item, store, field) for item in value]
    return store(field, value) if isinstance(value, bytes | memoryview) else value


def decode(kind: Any, data: Any, fetch: Callable[[str], Blob]) -> Any:
    """A value of the annotated kind. Raises ValueError or TypeError if the data is anything else."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind == Blob and isinstance(data, str):
        return fetch(data)
    if origin in (Union, UnionType):
        kind = next((option for option in arguments if _holds(data, option)), arguments[0])
        return decode(kind, data, fetch)
    if not _holds(data, kind):
        raise ValueError(f"expected {getattr(kind, '__name__', kind)}, found {data!r:.40}")
    if origin is tuple:
        kinds = arguments[:1] * len(data) if arguments[-1] is ... else arguments
        return tuple(decode(item_kind, item, fetch) for item_kind, item in zip(kinds, data, strict=True))
    if origin in (Mapping, dict):
        return {key: decode(arguments[1], item, fetch) for key, item in data.items()}
    if isinstance(data, dict):
        stored = {name: hint for name, hint in _fields(kind).items() if name in data}  # others have defaults
        return kind(**{name: decode(hint, data[name], fetch) for name, hint in stored.items()})
    return bytes(fetch(data)) if kind is bytes else data


def _holds(data: Any, kind: Any) -> bool:
    """Whether the outermost layer of some JSON is of this kind."""
    origin = get_origin(kind)
    if origin is Literal:
        return data in get_args(kind)
    if kind is float:
        return type(data) is float or (type(data) is int and abs(data) <= sys.maxsize)
    if kind is int:
        return type(data) is int and abs(data) < 2**64
    if dataclasses.is_dataclass(kind):
        return isinstance(data, dict) and data.get(_TAG) == getattr(kind, "__name__", None)
    return type(data) is {tuple: list, Mapping: dict, dict: dict, bytes: str}.get(origin or kind, kind)
