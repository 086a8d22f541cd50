"""The `tensorgraft` command."""

from importlib import metadata
from typing import Annotated

import typer

from tensorgraft.cli import cache, making, using
from tensorgraft.cli.terminal import reported

app = typer.Typer(
    help="Compile models into fast, calibrated engines.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

for command in (
    making.build,
    using.run,
    using.bench,
    using.inspect,
    using.check,
    making.calibrate,
    making.export,
    cache.cache,
):
    app.command()(reported(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        versions = (found.version for found in metadata.distributions(name="tensorgraft"))
        print("tensorgraft", next(versions, "(not installed)"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    pass
