"""`tensorgraft build`."""

import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tensorgraft as tg
from tensorgraft.cli import options as o
from tensorgraft.cli.output import producing
from tensorgraft.cli.terminal import show, working


def build(
    model: o.Model,
    output: o.Output,
    calibration: o.Calibration = None,
    precision: Annotated[str, Option(help="auto, fp32, fp16, bf16, int8 or fp8.")] = "auto",
    device: o.Device = "auto",
    target: Annotated[str | None, Option(help="Build for this GPU, such as sm_90, without one here.")] = None,
    example: Annotated[o.Texts, Option(metavar="[NAME=]FILE", help="An example input, .npy or .npz.")] = None,
    shape: o.Shape = None,
    input_tensor: o.InputTensor = None,
    output_tensor: o.OutputTensor = None,
    tag: o.Tag = None,
    signature: o.Signature = None,
    min_segment_size: o.MinSegmentSize = 3,
    exclude_op: o.ExcludeOp = None,
    exclude_node: o.ExcludeNode = None,
    method: o.Method = "auto",
    pin: o.Pin = None,
    check: o.Check = True,
    check_data: o.CheckData = None,
    metric: o.Metric = "auto",
    tolerance: o.Tolerance = None,
    resize: o.Resize = None,
    crop: o.Crop = None,
    mean: o.Mean = None,
    std: o.Std = None,
    uint8_images: o.Uint8 = False,
    skip_padding: o.SkipPadding = False,
    lean: Annotated[bool, Option("--lean", help="Leave the float weights out of the file.")] = False,
    as_json: o.Json = False,
) -> None:
    """Compile a model into an engine file, or bring an engine file of an older format up to date."""
    from tensorgraft.cli.arrays import read_inputs
    from tensorgraft.runtime.engine.archive import is_engine_file

    unchecked: dict[str, Any] = {"precision": precision, "method": method, "metric": metric}
    with producing(output), working("Building"):
        engine = (
            _reopened(model, device)
            if is_engine_file(model)
            else tg.compile(
                o.model(model, tag, signature),
                read_inputs(example) if example else None,
                calibration=calibration,
                device=device,
                target=target,
                shapes=o.shapes(shape),
                inputs=input_tensor,
                outputs=output_tensor,
                min_segment_size=min_segment_size,
                check=check and (check_data or True),
                exclude_ops=exclude_op or (),
                exclude_nodes=exclude_node or (),
                layer_precisions=o.pins(pin),
                tolerance=tolerance,
                preprocessing=o.preprocessing(resize, crop, mean, std),
                uint8_images=uint8_images,
                skip_padding=skip_padding,
                **unchecked,
            )
        )
        engine.save(output, lean=lean)
    try:
        summary = engine.summary()
    except tg.ModelError:
        show(f"Wrote {output}. {o.NOT_BUILT}", {"notes": [o.NOT_BUILT]}, as_json=as_json)
    else:
        show(f"{summary}\n\nWrote {output}", summary.to_json(), as_json=as_json)


def _reopened(path: Path, device: str) -> "tg.Engine":
    """Saving it builds again for each of its targets, so it matters little where it would run."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return tg.load(path, device)
