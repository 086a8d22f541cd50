"""`tensorgraft run`."""

import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import tensorgraft as tg
from tensorgraft.cli import options as o
from tensorgraft.cli.output import producing
from tensorgraft.cli.terminal import number, show, working
from tensorgraft.files import replacing
from tensorgraft.summary import table

if TYPE_CHECKING:
    from tensorgraft.cli.folders import Spool

Facts = dict[str, dict[str, Any]]  # by output


def run(
    engine: o.EngineFile,
    inputs: Annotated[
        list[str],
        Argument(metavar="[NAME=]FILE...", help="One batch, as .npy or .npz files; or images and folders."),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A .npz or .npy file for the outputs.")
    ] = None,
    device: o.Device = "auto",
    batch: Annotated[int, Option(min=1, help="Images: how many to run in one call.")] = 32,
    resize: o.Resize = None,
    crop: o.Crop = None,
    mean: o.Mean = None,
    std: o.Std = None,
    as_json: o.Json = False,
) -> None:
    """Run an engine on one batch of arrays, or on any number of images."""
    from tensorgraft.quantize.data.images import is_image

    paths = list(map(Path, inputs))
    with producing(output), tg.load(engine, device, fallback=False) as loaded:
        if output and output.suffix == ".npy" and len(loaded.outputs) > 1:
            raise tg.InputError(f"The model has {len(loaded.outputs)} outputs. Write them to a .npz file.")
        if any(path.is_dir() or is_image(path) for path in paths):
            steps = o.preprocessing(resize, crop, mean, std, loaded.preprocessing)
            facts = _run_images(loaded, paths, output, steps, batch)
        elif o.preprocessing(resize, crop, mean, std):
            raise tg.InputError("--resize, --crop, --mean and --std apply to images, and these are arrays.")
        else:
            facts = _run_arrays(loaded, inputs, output)
    rows = [
        (name, x["dtype"], "varies" if x["shape"] is None else x["shape"], *map(number, (x["min"], x["max"])))
        for name, x in facts.items()
    ]
    show(table([("Output", "Type", "Shape", "Min", "Max"), *rows]), {"outputs": facts}, as_json=as_json)


def _run_arrays(engine: "tg.Engine", arguments: Sequence[str], output: Path | None) -> Facts:
    from tensorgraft.cli.arrays import read_inputs, write_outputs

    results = engine.run(read_inputs(arguments))
    if output:
        write_outputs(output, results)
    return {
        name: _facts([value], value.shape)
        if hasattr(value, "dtype")
        else {"dtype": type(value).__name__, "shape": [len(value)], "min": None, "max": None}
        for name, value in results.items()
    }


def _run_images(
    engine: "tg.Engine",
    paths: Sequence[Path],
    output: Path | None,
    steps: "tg.Preprocessing | None",
    batch: int,
) -> Facts:
    from tensorgraft.cli.folders import Spool, find_images, run_images

    images, names = find_images(paths), [spec.name for spec in engine.outputs]
    if output and output.suffix == ".npy" and len(images) > 1:
        raise tg.InputError("A .npy file cannot say which image gave each row. Write a .npz file.")
    try:
        with tempfile.TemporaryFile(dir=output and output.resolve().parent) as scratch, working("Loading"):
            spool = Spool(scratch)
            for path, results in run_images(engine, list(images), steps, batch):
                spool.add(images[path], results)
            if not spool.files:
                raise tg.InputError("None of the images could be read.")
            if output:
                _write(output, spool, names)
            return {name: _facts(spool.arrays(name), spool.shape(name)) for name in names}
    except OSError as error:
        raise tg.FileError(f"Cannot keep the outputs in a scratch file: {error.strerror}.") from error


def _write(path: Path, spool: "Spool", names: Sequence[str]) -> None:
    import numpy as np

    with replacing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(spool.arrays(names[0])))
            return
        with zipfile.ZipFile(file, "w") as archive:

            def member(name: str) -> Any:
                return archive.open(f"{name}.npy", "w", force_zip64=True)

            with member("input_files" if "files" in names else "files") as stream:
                np.save(stream, np.array(spool.files))
            for name in names:
                if spool.shape(name):
                    with member(name) as stream:
                        spool.write_joined(name, stream)
                    continue
                for row, array in enumerate(spool.arrays(name)):
                    with member(f"{name}/{row}") as stream:
                        np.save(stream, array)


def _facts(arrays: Iterable[Any], shape: Sequence[int] | None) -> dict[str, Any]:
    import numpy as np

    ends, dtype = [], ""
    for array in arrays:
        dtype = array.dtype.name
        if array.size and array.dtype.kind not in "OUS":
            ends += [float(array.min()), float(array.max())]
    low, high = (float(np.min(ends)), float(np.max(ends))) if ends else (None, None)
    return {"dtype": dtype, "shape": None if shape is None else list(shape), "min": low, "max": high}
