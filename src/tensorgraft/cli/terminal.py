"""Results go to standard output. Progress, warnings and errors go to standard error."""

import functools
import json
import logging
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import typer

from tensorgraft import progress
from tensorgraft.errors import TensorgraftError
from tensorgraft.summary import printable

T = TypeVar("T")


def reported(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with an error of the user's as one message and exit status 1."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: _tell("Warning", message)
                command(*args, **kwargs)
        except TensorgraftError as error:
            _tell("Error", error)
            raise typer.Exit(1) from None

    return run


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        serious = record.levelno >= logging.WARNING
        _tell("Warning" if serious else f"{record.relativeCreated / 1000:6.1f} s", self.format(record))


@contextmanager
def logging_at(verbosity: int) -> Iterator[None]:
    """Show the library's warnings; at 1 its steps as well, and at 2 everything."""
    logger, handler = logging.getLogger("tensorgraft"), _Log()
    level = logger.level
    logger.setLevel(max(logging.WARNING - 10 * verbosity, logging.DEBUG))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def show(text: object, fields: object, *, as_json: bool) -> None:
    print(json.dumps(_finite(fields), indent=2) if as_json else text)


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else str(value)


@contextmanager
def working(description: str) -> Iterator[None]:
    """Draw a bar for each stretch of long work, if a person is watching."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)

    def track(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
        task = bars.add_task(description, total=total)
        try:
            for done, item in enumerate(items, start=1):
                yield item
                bars.update(
                    task, completed=done, description=f"{description} ({done}{f'/{total}' if total else ''})"
                )
        finally:
            bars.remove_task(task)

    with bars, progress.reporting(track):
        bars.add_task(description, total=None)
        yield


def _tell(kind: str, message: object) -> None:
    print(f"{kind}:", "\n".join(map(printable, str(message).splitlines())), file=sys.stderr)


def _finite(value: Any) -> Any:
    """JSON has no infinity or NaN: they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
