"""`tensorgraft calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import tensorgraft as tg
from tensorgraft.cli import options as o
from tensorgraft.cli.output import producing
from tensorgraft.cli.terminal import show, working


def calibrate(
    model: o.Model,
    output: o.Output,
    calibration: Annotated[Path, Option(help=o.DATA)],
    input_tensor: o.InputTensor = None,
    output_tensor: o.OutputTensor = None,
    tag: o.Tag = None,
    signature: o.Signature = None,
    resize: o.Resize = None,
    crop: o.Crop = None,
    mean: o.Mean = None,
    std: o.Std = None,
    uint8_images: o.Uint8 = False,
    skip_padding: o.SkipPadding = False,
    check: o.Check = True,
    check_data: o.CheckData = None,
    as_json: o.Json = False,
) -> None:
    """Collect statistics once, for many builds, and check the default int8 ones."""
    with producing(output), working("Reading the model"):
        found = tg.calibrate(
            o.model(model, tag, signature),
            calibration,
            inputs=input_tensor,
            outputs=output_tensor,
            preprocessing=o.preprocessing(resize, crop, mean, std),
            uint8_images=uint8_images,
            skip_padding=skip_padding,
            check=check and (check_data or True),
        )
        found.save(output)
    fields = {"model": found.model, "samples": found.samples, "tensors": len(found.statistics)}
    show(f"Wrote {output}: {fields['tensors']} tensors, {found.samples} samples", fields, as_json=as_json)
