"""`tensorgraft.compile`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from tensorgraft import sources
from tensorgraft.compiler.build import Placement, build
from tensorgraft.compiler.checking.scorer import Metric
from tensorgraft.compiler.frameworks import hosting
from tensorgraft.compiler.grafted import GraftedModel
from tensorgraft.compiler.prepared_model import Model, prepare
from tensorgraft.compiler.request import Names, Request
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.quantize.precision import Precision
from tensorgraft.quantize.scaling.ranges import Method
from tensorgraft.runtime.engine.engine import Engine


@sources.recording()
def compile(
    model: Model | Any,
    example_inputs: Any = None,
    *,
    calibration: Any = None,
    precision: Precision | Literal["auto"] = "auto",
    device: str = "auto",
    target: str | None = None,
    shapes: Any = None,
    inputs: Names | None = None,
    outputs: Names | None = None,
    min_segment_size: int = 3,
    check: Any = True,
    exclude_ops: Names = (),
    exclude_nodes: Names = (),
    method: Method = "auto",
    layer_precisions: Mapping[str, Precision] | None = None,
    metric: Metric = "auto",
    tolerance: float | None = None,
    preprocessing: Preprocessing | None = None,
    uint8_images: bool | Names = False,
    skip_padding: bool = False,
    cache_size: int = 8,
    build_at_runtime: bool = True,
    fallback: bool = True,
) -> Engine:
    """Build an engine from a model.

    Args:
        model: The path of an ONNX file or of MXNet's `-symbol.json` or `.params`, or an `onnx.ModelProto`.
            A `torch.nn.Module` or `.pt2` file. A SavedModel, a Keras model or its file, or a frozen `.pb`.
        example_inputs: One batch: an array, a tuple of arrays, or a dict by input name.
        calibration: Real data: an iterable of batches, an array, a `.npy` or `.npz` file, or a folder of
            those or of images. Or scales: a `Calibration`, its file, or a TensorRT calibration cache.
        precision: "auto" is the fastest that passes the check, or the model's own types without calibration.
        device: "auto", "cpu", "cuda", "cuda:N", or "interpreter", which runs the GPU's kernels on the CPU.
        target: A GPU such as "sm_90" to build for without timing anything on it. It need not be here.
        shapes: For each input, by name or in order, a shape or `(smallest, usual, largest)`. It narrows
            the sizes that the build serves and is tuned for; by default it serves all that the model allows.
        inputs: Tensors to start the model at, in place of its own inputs.
        outputs: Tensors to end it at.
        min_segment_size: Segments with fewer nodes stay with the host.
        check: False skips the accuracy check. Data, in any form that `calibration` takes, is checked on in
            place of samples held out from calibration.
        exclude_ops: Operator types to leave to the host.
        exclude_nodes: Names of nodes to leave to the host.
        method: How int8 ranges are chosen: "auto", "minmax", "percentile", "entropy" or "mse".
        layer_precisions: By node name, a precision that the check will not change.
        metric: "auto" recognises the task. "top1", "detection", "segmentation", "embedding", "psnr" or
            "relative" names it. Or `metric(expected, actual)`, which returns an error.
        tolerance: The largest error that passes; for "psnr", the fewest decibels.
        preprocessing: How image files become inputs. The engine keeps it.
        uint8_images: Make the image inputs, or the named ones, uint8 with channels last. The engine then
            applies the mean and deviation of `preprocessing`.
        skip_padding: Make per-token outputs zero at padded tokens, so that a GPU need not compute those.
        cache_size: How many builds for undeclared shapes the engine keeps.
        build_at_runtime: Whether the engine may build for a shape that it has not seen.
        fallback: Whether the float model may answer on the host while there is no build for a shape.
    """
    request = Request(
        example_inputs=example_inputs, calibration=calibration, precision=precision, shapes=shapes,
        inputs=inputs, outputs=outputs, min_segment_size=min_segment_size, check=check,
        exclude_ops=exclude_ops, exclude_nodes=exclude_nodes, method=method,
        layer_precisions=layer_precisions or {}, metric=metric, tolerance=tolerance,
        preprocessing=preprocessing, uint8_images=uint8_images, skip_padding=skip_padding,
    )  # fmt: skip
    placement = Placement(
        device=device,
        target=target,
        cache_size=cache_size,
        build_at_runtime=build_at_runtime,
        fallback=fallback,
        preprocessing=preprocessing,
    )
    if host := hosting(model):
        compiled = host.compile(model, request, placement)
        if isinstance(compiled, GraftedModel):
            compiled.grafted.origin = replace(request, calibration=None, check=True), placement
        engine: Engine = compiled
        return engine
    prepared = prepare(model, request, placement.wanted)  # frontends, graph, calibration
    return build(prepared, placement)  # partition, layers, quantize, accuracy check, backends
