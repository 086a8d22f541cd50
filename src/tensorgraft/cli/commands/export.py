"""`tensorgraft export`."""

from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import tensorgraft as tg
from tensorgraft.cli import options as o
from tensorgraft.cli.output import producing
from tensorgraft.cli.terminal import show, working


def export(
    source: Annotated[Path, Argument(metavar="MODEL|ENGINE", help="A model, or an engine.")],
    output: Annotated[Path, Option("--output", "-o", help="The file to write, or the Triton repository.")],
    calibration: o.Calibration = None,
    form: Annotated[str, Option("--format", help="onnx (Q/DQ), tensorrt-cache or triton.")] = "onnx",
    name: Annotated[str | None, Option(help="Triton: the model's name; by default the file's.")] = None,
    max_batch_size: Annotated[
        int | None, Option(min=1, help="Triton: the most samples in a call; 128.")
    ] = None,
    symmetric: Annotated[bool, Option("--symmetric", help="The form that TensorRT requires.")] = False,
    shape: o.Shape = None,
    tag: o.Tag = None,
    signature: o.Signature = None,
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
    as_json: o.Json = False,
) -> None:
    """Write Q/DQ ONNX, a TensorRT calibration cache, or a model for Triton Inference Server."""
    from tensorgraft.compiler.request import Request
    from tensorgraft.runtime.engine.archive import is_engine_file

    arguments: dict[str, Any] = {
        "calibration": calibration,
        "shapes": o.shapes(shape),
        "exclude_ops": exclude_op or (),
        "exclude_nodes": exclude_node or (),
        "method": method,
        "layer_precisions": o.pins(pin),
        "check": check and (check_data or True),
        "metric": metric,
        "tolerance": tolerance,
        "preprocessing": o.preprocessing(resize, crop, mean, std),
    }
    given = {name: value for name, value in arguments.items() if value != getattr(Request(), name)}
    given |= {key: value for key, value in (("name", name), ("max_batch_size", max_batch_size)) if value}
    with producing(None if form == "triton" else output), working("Exporting"):
        opens = form != "triton" and is_engine_file(source)
        loaded = tg.load(source, "cpu") if opens else o.model(source, tag, signature)
        summary = tg.export(loaded, output, format=cast(Any, form), symmetric=symmetric, **given)
    show(f"{summary}\n\nWrote {output}", summary.to_json(), as_json=as_json)
