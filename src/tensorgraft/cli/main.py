"""The `tensorgraft` command."""

from typing import Annotated

import typer

from tensorgraft.cli.commands import bench, build, cache, calibrate, check, doctor, export, inspect, run
from tensorgraft.cli.terminal import logging_at, reported

app = typer.Typer(
    help="Compile models into fast, calibrated engines.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

for command in (
    build.build,
    run.run,
    bench.bench,
    inspect.inspect,
    check.check,
    calibrate.calibrate,
    export.export,
    cache.cache,
    doctor.doctor,
):
    app.command()(reported(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata

        versions = (found.version for found in metadata.distributions(name="tensorgraft"))
        print("tensorgraft", next(versions, "(not installed)"))
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    verbose: Annotated[
        int,
        typer.Option(
            "--verbose", "-v", count=True, show_default=False, help="Log each step; twice for detail."
        ),
    ] = 0,
) -> None:
    context.with_resource(logging_at(verbose))
