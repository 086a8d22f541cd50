"""`tensorgraft inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import tensorgraft as tg
from tensorgraft.cli import options as o
from tensorgraft.cli.output import producing
from tensorgraft.cli.terminal import show, working


def inspect(
    engine: o.EngineFile,
    layers: Annotated[bool, Option("--layers", help="List every fused layer.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a report, as one web page.")] = None,
    data: Annotated[Path | None, Option(help=f"For each layer's error in the report. {o.DATA}")] = None,
    batch: Annotated[int | None, Option(min=1, help="The batch size that the report times.")] = None,
    device: o.Device = "auto",
    resize: o.Resize = None,
    crop: o.Crop = None,
    mean: o.Mean = None,
    std: o.Std = None,
    as_json: o.Json = False,
) -> None:
    """Show what an engine file holds. It needs no GPU."""
    from tensorgraft.runtime.engine.file import summaries

    if html:
        with producing(html), tg.load(engine, device) as loaded, working("Reporting"):
            steps = o.preprocessing(resize, crop, mean, std, loaded.preprocessing)
            tg.report(loaded, html, data, batch=batch, preprocessing=steps, title=engine.name)
    elif data or batch or o.preprocessing(resize, crop, mean, std):
        raise tg.InputError("Data and a batch size are for the report. Add --html FILE.")
    built = summaries(engine)
    text = "\n\n\n".join(summary.format(layers=layers) for summary in built) or o.NOT_BUILT
    show(text, {"builds": [summary.to_json() for summary in built]}, as_json=as_json)
