"""What the caller's data yields: scales to build with, and samples to check on."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import onnx_ir as ir

from tensorgraft.compiler.building.recipe import NO_DATA, Scales
from tensorgraft.compiler.holdout import HoldOut
from tensorgraft.compiler.request import Refit, Request
from tensorgraft.compiler.variety import Variety
from tensorgraft.errors import CalibrationError
from tensorgraft.graph.signature import signature
from tensorgraft.graph.symbols import batched_inputs
from tensorgraft.quantize import saved
from tensorgraft.quantize.calibration import Calibration
from tensorgraft.quantize.data.batches import Batch, batches, count_samples
from tensorgraft.quantize.precision import EIGHT_BITS
from tensorgraft.quantize.recording.collect import Delegated, collect
from tensorgraft.runtime.inputs import Shapes, shapes_of
from tensorgraft.runtime.variant import Spec

Collector = Callable[[Iterable[Batch]], Calibration]

_RANDOM_SAMPLES = 2


@dataclass(frozen=True)
class CheckData:
    scales: Scales | None = None
    shapes: Shapes | None = None  # of the data's first batch
    samples: Sequence[Batch] = ()
    source: str = NO_DATA.detail  # what the samples are, or why there are none
    # An example may be noise too. Neither is fair to 8-bit ranges, and noise shows only gross errors.
    kind: Literal["data", "example", "noise"] = "data"
    # The model in the framework that it was exported from. Without one, ONNX Runtime gives the answers.
    reference: Callable[[Batch], Batch] | None = None


def gather(
    model: ir.Model, request: Request, own_scales: Scales | None, collector: Collector | None = None
) -> CheckData:
    """Read the calibration data and the data to check on, each once."""
    inputs = signature(model)[0]
    finished = saved.read(request.calibration, model)
    found = CheckData(scales=finished or own_scales)
    if isinstance(finished, Calibration) and finished.kept:
        samples, source = finished.kept, f"{_count(finished.kept)} of the calibration"
        found = CheckData(replace(finished, kept=()), shapes_of(samples[0]), samples, source)
    if not isinstance(request.check, bool):
        found = _checked_on(found, request.check, inputs, request)
    if request.calibration is not None and finished is None:
        found = _with_data(found, inputs, request, collector or collector_for(model, request))
    if request.needs_scales and found.scales is None:
        raise CalibrationError(
            f"{min(request.precisions.intersection(EIGHT_BITS))} needs calibration data, and none was given. "
            "Pass a hundred or so real samples as `calibration`, or use precision='fp16'."
        )
    if isinstance(found.scales, Calibration):
        found = replace(found, scales=found.scales.in_proportion_to(model))
    return replace(found, samples=(), source="the check was turned off") if request.check is False else found


def calibrated(inputs: Sequence[Spec], request: Request, collector: Collector) -> Calibration:
    """Statistics of all of the request's data, with some of its samples kept in memory to check on."""
    held, variety = HoldOut(inputs, share=1), Variety()

    def keeping(stream: Iterable[Batch]) -> Iterator[Batch]:
        for batch in variety.watch(stream):
            held.keep(batch)
            yield batch

    calibration = collector(keeping(read_batches(request.calibration, inputs, request)))
    if request.check is True:
        variety.require()
        return replace(calibration, kept=held.batches())
    return (
        calibration
        if request.check is False
        else replace(calibration, kept=samples_from(request.check, inputs, request))
    )


def samples_from(data: object, inputs: Sequence[Spec], request: Request) -> Sequence[Batch]:
    """As much of the data as an accuracy check keeps."""
    return _checked_on(CheckData(), data, inputs, request).samples


def with_stand_ins(
    found: CheckData, inputs: Sequence[Spec], example: Batch | None, shapes: Shapes, request: Request
) -> CheckData:
    """Something to check a float engine on when there is no data: the example, or else noise."""
    if example is not None and count_samples(example):
        found = _all_judge(
            found, iter([example]), inputs, "the example inputs", few=not request.may_use_16_bits
        )
        return replace(found, kind="example")
    small = {name: (_RANDOM_SAMPLES, *shapes[name][1:]) for name in batched_inputs(inputs, shapes)}
    noise = stand_in(inputs, {**shapes, **small})
    return replace(found, samples=[noise], source="random inputs, as no data was given", kind="noise")


def stand_in(inputs: Sequence[Spec], shapes: Shapes, samples: Sequence[Batch] = ()) -> Batch:
    """A batch of these shapes: real values repeated if there are any, else noise.

    Integers may be indices or masks, so matrices of them hold 0 and 1, and vectors 0.
    """
    random = np.random.default_rng(0)

    def values(spec: Spec) -> np.ndarray:
        shape = shapes[spec.name]
        if samples:
            return np.resize(samples[0][spec.name], shape)
        if "float" in spec.dtype:
            return np.asarray(random.standard_normal(shape, np.float32), spec.dtype)
        if spec.dtype == "uint8":
            return random.integers(0, 256, shape, np.uint8)
        if len(shape) > 1 and spec.dtype != "object":
            return np.broadcast_to(np.arange(shape[-1]) < 0.75 * shape[-1], shape).astype(spec.dtype)
        return np.full(shape, "0" if spec.dtype == "object" else 0, spec.dtype)

    return {spec.name: values(spec) for spec in inputs}


def collector_for(model: ir.Model, request: Request) -> Collector:
    data = request.calibration
    return partial(data.collect if isinstance(data, Delegated) else collect, model)


def read_batches(
    data: object, inputs: Sequence[Spec], request: Request, purpose: str = "calibration"
) -> Iterator[Batch]:
    if saved.load(data) is not None:
        raise CalibrationError(
            f"The {purpose} data is a finished calibration, which holds no samples. Give real samples."
        )
    if isinstance(data, Delegated):
        data = data.data(inputs)
    steps = request.preprocessing
    if steps and request.uint8_images and not (steps.resize or steps.crop):
        steps = None  # the mean and deviation are in the model by now, so arrays may be given too
    return batches(data, inputs, steps, "refit" if isinstance(request, Refit) else purpose)


def _with_data(found: CheckData, inputs: Sequence[Spec], request: Request, collector: Collector) -> CheckData:
    stream = read_batches(request.calibration, inputs, request)
    first = next(stream)
    stream = itertools.chain([first], stream)
    found = replace(found, shapes=shapes_of(first))
    must_judge = request.check is True

    if request.may_use_scales and found.scales is None:
        if not must_judge:
            return replace(found, scales=collector(stream))
        held, variety = HoldOut(inputs), Variety()
        scales = collector(held.sift(variety.watch(stream)))
        variety.require()
        samples = held.batches()
        kind = "held out from calibration" if held.independent else "of the calibration, for want of more"
        return replace(found, scales=scales, samples=samples, source=f"{_count(samples)} {kind}")

    if must_judge and (request.may_use_16_bits or found.scales):
        held = HoldOut(inputs, share=1)
        others = held.sift(stream)
        # Samples that there is no room to keep could still overflow, and their ranges will show it.
        if found.scales is None and (other := next(others, None)) is not None:
            found = replace(found, scales=collector(_then_held(other, others, held)))
        return _judging(found, held, others, "the data")
    return _all_judge(found, iter([first]), inputs, "the data", few=True) if must_judge else found


def _then_held(first: Batch, others: Iterator[Batch], held: HoldOut) -> Iterator[Batch]:
    yield first
    yield from others
    yield from held.batches()


def _checked_on(found: CheckData, data: object, inputs: Sequence[Spec], request: Request) -> CheckData:
    return _all_judge(found, read_batches(data, inputs, request, "check"), inputs, "the check data")


def _all_judge(
    found: CheckData, stream: Iterator[Batch], inputs: Sequence[Spec], name: str, *, few: bool = False
) -> CheckData:
    """`few` samples are enough to show a fault of the compiler's, which is all that fp32 can have."""
    held = HoldOut(inputs, share=1, most=_RANDOM_SAMPLES if few else None)
    return _judging(found, held, held.sift(stream), name)


def _judging(found: CheckData, held: HoldOut, unread: Iterator[Batch], name: str) -> CheckData:
    for _ in unread:
        pass
    samples = held.batches()
    shapes = found.shapes or shapes_of(samples[0])
    return replace(found, shapes=shapes, samples=samples, source=f"{_count(samples)} of {name}")


def _count(samples: Sequence[Batch]) -> str:
    count = sum(map(count_samples, samples))
    return f"{count} sample{'s' * (count != 1)}"
