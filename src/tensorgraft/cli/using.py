"""The commands that start from an engine file."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import tensorgraft as tg
from tensorgraft.cli import options as o
from tensorgraft.cli.output import require_writable
from tensorgraft.cli.terminal import show, working
from tensorgraft.progress import track
from tensorgraft.summary import table

_WARM_UP_CALLS = 3
_FEWEST_CALLS = 5


@dataclass(frozen=True)
class _Timing:
    batch: int
    arrays: str  # where they are
    median_ms: float
    p90_ms: float
    samples_per_second: float


def run(
    engine: o.EngineFile,
    inputs: Annotated[
        list[str], Argument(metavar="[NAME=]FILE...", help="The inputs, as .npy or .npz files.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .npz or .npy file for the outputs.")
    ] = None,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Run an engine on one batch."""
    from tensorgraft.cli.arrays import read_inputs, split_argument, write_outputs

    if output:
        require_writable(output, engine, *(split_argument(text)[1] for text in inputs))
    batch = read_inputs(inputs)
    with tg.load(engine, device, fallback=False) as loaded:
        if output and output.suffix == ".npy" and len(loaded.outputs) > 1:
            raise tg.InputError(f"The model has {len(loaded.outputs)} outputs. Write them to a .npz file.")
        results = loaded.run(batch)
    if output:
        write_outputs(output, results)
    facts = {name: _facts(value) for name, value in results.items()}
    rows = [
        (name, x["dtype"], x["shape"], *(_number(x[key]) for key in ("min", "max")))
        for name, x in facts.items()
    ]
    show(table([("Output", "Type", "Shape", "Min", "Max"), *rows]), {"outputs": facts}, as_json=as_json)


def bench(
    engine: o.EngineFile,
    batch: Annotated[list[int] | None, Option(min=1, help="A batch size to time; 1 by default.")] = None,
    inputs: Annotated[
        o.Texts, Option("--input", metavar="[NAME=]FILE", help="Inputs in place of noise.")
    ] = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each case.")] = 1.0,
    layers: Annotated[bool, Option("--layers", help="Time each kernel, beside its floor.")] = False,
    device: o.Device = "auto",
    as_json: o.Json = False,
) -> None:
    """Time an engine."""
    with tg.load(engine, device, fallback=False) as loaded, working("Timing"):
        cases = _batches(loaded, batch, inputs)
        if layers:
            profiles = [loaded.profile(arrays, seconds=seconds) for arrays in cases]
            text = "\n\n\n".join(map(str, profiles))
            fields: dict[str, Any] = {"profiles": [profile.to_json() for profile in profiles]}
        else:
            timings = [x for arrays in track(cases, "Batch sizes") for x in _timings(loaded, arrays, seconds)]
            rows = [list(map(_number, astuple(timing))) for timing in timings]
            text = table([("Batch", "Arrays on", "Median ms", "90% ms", "Samples/s"), *rows])
            fields = {"device": str(loaded.device), "timings": list(map(asdict, timings))}
    show(text, fields, as_json=as_json)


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
    from tensorgraft.runtime.engine.file import located, summaries

    preprocessing = o.preprocessing(resize, crop, mean, std)
    if html:
        require_writable(html, Path(located(engine)), data)
        with tg.load(engine, device) as loaded, working("Reporting"):
            tg.report(loaded, html, data, batch=batch, preprocessing=preprocessing, title=engine.name)
    elif data or batch or preprocessing:
        raise tg.InputError("Data and a batch size are for the report. Add --html FILE.")
    built = summaries(engine)
    text = "\n\n\n".join(summary.format(layers=layers) for summary in built) or o.NOT_BUILT
    show(text, {"builds": [summary.to_json() for summary in built]}, as_json=as_json)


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
        found = tg.compare(loaded, data, preprocessing=o.preprocessing(resize, crop, mean, std), **standard)
    show(found, {"passed": found.passed} | asdict(found), as_json=as_json)
    if not found.passed:
        raise Exit(1)


def _facts(value: Any) -> dict[str, Any]:
    if not hasattr(value, "dtype"):
        return {"dtype": type(value).__name__, "shape": [len(value)], "min": None, "max": None}
    numeric = value.size and not value.dtype.hasobject
    low, high = (float(value.min()), float(value.max())) if numeric else (None, None)
    return {"dtype": value.dtype.name, "shape": list(value.shape), "min": low, "max": high}


def _number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else str(value)


def _batches(engine: "tg.Engine", sizes: list[int] | None, files: o.Texts) -> list[dict[str, Any]]:
    from tensorgraft.cli.arrays import read_inputs
    from tensorgraft.compiler.check_data import stand_in
    from tensorgraft.runtime.inputs import host_inputs

    if files:
        if sizes:
            raise tg.InputError("--input sets the batch size; leave out --batch.")
        return [host_inputs(read_inputs(files), engine.inputs)]
    try:
        built = engine.summary().shapes
    except tg.ModelError:
        raise tg.InputError("The model leaves sizes free. Give real inputs with --input.") from None
    if sizes and all(isinstance(dim, int) for shape in built.values() for dim in shape):
        raise tg.InputError("The model has no free batch dimension; leave out --batch.")
    return [stand_in(engine.inputs, engine.summary().shapes_at(size)) for size in sizes or [1]]


def _timings(engine: "tg.Engine", arrays: dict[str, Any], seconds: float) -> Iterator[_Timing]:
    size = next((len(array) for array in arrays.values() if array.ndim), 1)
    for place, call in _calls(engine, arrays).items():
        times = _times(call, seconds)
        median, p90 = statistics.median(times), statistics.quantiles(times, n=10, method="inclusive")[-1]
        yield _Timing(size, place, 1000 * median, 1000 * p90, size / median)


def _calls(engine: "tg.Engine", arrays: dict[str, Any]) -> dict[str, Callable[[], object]]:
    """A call on NumPy arrays and, on a GPU, one on arrays that are there already."""
    calls: dict[str, Callable[[], object]] = {"host": lambda: engine.run(arrays)}
    if engine.device.gpu:
        on_device = tg.transfer.TransferManager(engine.device).to_device(arrays)
        calls["device"] = lambda: engine.run(on_device)
    return calls


def _times(call: Callable[[], object], seconds: float) -> list[float]:
    for _ in range(_WARM_UP_CALLS):
        call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < _FEWEST_CALLS or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return times
