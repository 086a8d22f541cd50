"""Checks on the arguments of public functions."""

import difflib
import numbers
from collections.abc import Collection

from tensorgraft.errors import InputError


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        nearest = difflib.get_close_matches(str(value).lower(), choices, n=1)
        hint = f" Did you mean '{nearest[0]}'?" if nearest else ""
        raise InputError(f"{what} is {value!r}; it must be one of {', '.join(choices)}.{hint}")


def require_count(what: str, value: object) -> None:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{what} is {value!r}; give a whole number, 1 or more.")
