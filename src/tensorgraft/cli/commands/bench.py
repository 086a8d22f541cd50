"""`tensorgraft bench`."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, astuple, dataclass
from typing import Annotated, Any

from typer import Option

import tensorgraft as tg
from tensorgraft.cli import options as o
from tensorgraft.cli.terminal import number, show, working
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
            rows = [list(map(number, astuple(timing))) for timing in timings]
            text = table([("Batch", "Arrays on", "Median ms", "90% ms", "Samples/s"), *rows])
            fields = {"device": str(loaded.device), "timings": list(map(asdict, timings))}
    show(text, fields, as_json=as_json)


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
