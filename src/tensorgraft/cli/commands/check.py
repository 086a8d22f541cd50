"""`tensorgraft check`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import tensorgraft as tg
from tensorgraft.cli import options as o
from tensorgraft.cli.terminal import show, working


def check(
    engine: o.EngineFile,
    data: Annotated[Path, Option(help=o.DATA)],
    device: o.Device = "auto",
    metric: o.Metric = "auto",
    tolerance: o.Tolerance = None,
    resize: o.Resize = None,
    crop: o.Crop = None,
    mean: o.Mean = None,
    std: o.Std = None,
    as_json: o.Json = False,
) -> None:
    """Compare an engine with its float model, layer by layer. Exits with 1 if it fails."""
    standard: dict[str, Any] = {"metric": metric, "tolerance": tolerance}
    with tg.load(engine, device) as loaded, working("Checking"):
        steps = o.preprocessing(resize, crop, mean, std, loaded.preprocessing)
        found = tg.compare(loaded, data, preprocessing=steps, **standard)
    show(found, {"passed": found.passed} | asdict(found), as_json=as_json)
    if not found.passed:
        raise Exit(1)
