"""Parsing a node's string attributes. One that its converter never reads is an error."""

import math
import re
import reprlib
from collections.abc import Collection

from tensorgraft.errors import ModelError
from tensorgraft.frontends.mxnet.symbol import VARIABLE, Node

# Training settings and hints, which any node may have.
_ANNOTATION = re.compile(
    r"__.*__|(.*_)?(lr_mult|wd_mult|ctx_group|force_mirroring|mirror_stage)|(cudnn|mkldnn)_.*|workspace"
)
_INTEGER = re.compile(r"([-+]?[0-9]{1,19})L?")  # Python 2 wrote (3L, 3L)
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_LARGEST_SIZE = 1 << 24


class Attributes:
    """Each reader returns its default for an absent attribute, and fails if it has none."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._unread = {key for key in node.attributes if not _ANNOTATION.fullmatch(key)}

    def error(self, problem: str) -> ModelError:
        kind = "Variable" if self.node.op == VARIABLE else f"{self.node.op} node"
        return ModelError(f"{kind} '{self.node.name}' {problem}.")

    def refusal(self, key: str, supported: str) -> ModelError:
        found = f"{key}={reprlib.repr(self.node.attributes[key])}" if self.has(key) else f"no {key}"
        return self.error(f"has {found}; tensorgraft takes {supported}")

    def ignore(self, *keys: str) -> None:
        """For attributes that cannot change the answer at inference."""
        self._unread -= set(keys)

    def require_all_read(self) -> None:
        if self._unread:
            raise self.error(
                f"has the attribute {reprlib.repr(min(self._unread))}, which tensorgraft does not support "
                "and which may change the answer. Remove it if it does not"
            )

    def has(self, key: str) -> bool:
        self.ignore(key)
        return self.node.attributes.get(key, "None").strip() != "None"

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        text = self._text(key, default)
        if text not in choices:
            raise self.refusal(key, f"one of {', '.join(choices)}")
        return text

    def flag(self, key: str, default: bool = False) -> bool:
        if (text := self._text(key, default).lower()) not in _FLAGS:
            raise self.refusal(key, "True or False")
        return _FLAGS[text]

    def require_off(self, key: str) -> None:
        if self.flag(key):
            raise self.refusal(key, "only False")

    def number(self, key: str, default: float | None = None) -> float:
        try:
            value = float(self._text(key, default))
        except ValueError:
            value = math.nan
        if math.isnan(value):
            raise self.refusal(key, "a number")
        return value

    def integer(self, key: str, default: int | None = None) -> int:
        if (value := _integer(self._text(key, default))) is None:
            raise self.refusal(key, "a whole number")
        return value

    def integers(self, key: str) -> list[int]:
        values = self.optional_integers(key)
        if None in values:
            raise self.refusal(key, "whole numbers")
        return [value for value in values if value is not None]

    def optional_integers(self, key: str) -> list[int | None]:
        items = self._text(key, "").strip("()[], ").replace(",", " ").split()
        if any(item != "None" and _integer(item) is None for item in items):
            raise self.refusal(key, "whole numbers")
        return [_integer(item) for item in items]

    def sizes(self, key: str, count: int, least: int = 1) -> list[int]:
        """A tuple of `count` sizes, each of which defaults to its minimum."""
        values = self.integers(key) or [least] * count
        if len(values) != count or not all(least <= value <= _LARGEST_SIZE for value in values):
            raise self.refusal(key, f"{count} size{'s' * (count != 1)} from {least} to {_LARGEST_SIZE:,}")
        return values

    def _text(self, key: str, default: object) -> str:
        return self.node.attributes[key].strip() if self.has(key) else str(default)


def _integer(text: str) -> int | None:
    match = _INTEGER.fullmatch(text)
    return int(match[1]) if match and abs(int(match[1])) < 2**63 else None
