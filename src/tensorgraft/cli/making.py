"""The commands that start from a model."""

from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import tensorgraft as tg
from tensorgraft.cli import options as o
from tensorgraft.cli.output import require_writable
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
    as_json: o.Json = False,
) -> None:
    """Compile a model into an engine file."""
    from tensorgraft.cli.arrays import read_inputs, split_argument

    require_writable(
        output, model, calibration, check_data, *(split_argument(text)[1] for text in example or ())
    )
    unchecked: dict[str, Any] = {"precision": precision, "method": method, "metric": metric}
    with working("Building"):
        engine = tg.compile(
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
            **unchecked,
        )
        engine.save(output)
    try:
        summary = engine.summary()
    except tg.ModelError:
        show(f"Wrote {output}. {o.NOT_BUILT}", {"notes": [o.NOT_BUILT]}, as_json=as_json)
    else:
        show(f"{summary}\n\nWrote {output}", summary.to_json(), as_json=as_json)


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
    as_json: o.Json = False,
) -> None:
    """Collect statistics once, for many builds."""
    require_writable(output, model, calibration)
    with working("Reading the model"):
        found = tg.calibrate(
            o.model(model, tag, signature),
            calibration,
            inputs=input_tensor,
            outputs=output_tensor,
            preprocessing=o.preprocessing(resize, crop, mean, std),
            uint8_images=uint8_images,
        )
        found.save(output)
    fields = {"model": found.model, "samples": found.samples, "tensors": len(found.statistics)}
    show(f"Wrote {output}: {fields['tensors']} tensors, {found.samples} samples", fields, as_json=as_json)


def export(
    source: Annotated[Path, Argument(metavar="MODEL|ENGINE", help="A model, or an INT8 engine.")],
    output: o.Output,
    calibration: o.Calibration = None,
    form: Annotated[str, Option("--format", help="onnx (Q/DQ) or tensorrt-cache.")] = "onnx",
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
    """Write Q/DQ ONNX or a TensorRT calibration cache."""
    from tensorgraft.compiler.request import Request
    from tensorgraft.runtime.engine.archive import is_engine_file

    require_writable(output, source, calibration, check_data)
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
    with working("Exporting"):
        loaded = tg.load(source, "cpu") if is_engine_file(source) else o.model(source, tag, signature)
        summary = tg.export(loaded, output, format=cast(Any, form), symmetric=symmetric, **given)
    show(f"{summary}\n\nWrote {output}", summary.to_json(), as_json=as_json)
