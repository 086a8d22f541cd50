"""Opening a saved engine."""

import os
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorgraft import sources
from tensorgraft.errors import DeviceError
from tensorgraft.runtime.device import Device, choose, resolve, why_unbuildable
from tensorgraft.runtime.engine import archive
from tensorgraft.runtime.engine.contents import Policy
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.engine.stored import StoredRecipe
from tensorgraft.summary import Summary


@sources.recording()
def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    *,
    cache_size: int | None = None,
    build_at_runtime: bool | None = None,
    fallback: bool | None = None,
) -> Engine:
    """Load an engine. If it was built for another device, its first call builds it for this one.

    Options left as None stay as they were saved. The file holds machine code: trust it as a program.
    """
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_start_cuda, device)  # it takes longer than reading the file
        contents = archive.read(located(path))
    options: dict[str, Any] = {
        "cache_size": cache_size,
        "build_at_runtime": build_at_runtime,
        "fallback": fallback,
    }
    policy = replace(contents.policy, **{name: value for name, value in options.items() if value is not None})
    recipe = StoredRecipe(contents, path)
    place = _place(path, device, {item.target for item in contents.built}, policy)
    engine = Engine(
        recipe, place, contents.inputs, contents.outputs, contents.built, policy, contents.preprocessing
    )
    engine.file = Path(located(path)).absolute()
    if contents.mapped:  # from now on, only rebuilding and saving read the file
        engine.load_builds()
    return engine


def _start_cuda(device: str) -> None:
    """Any failure recurs, and is raised, when the engine is placed."""
    if gpu := resolve(device).gpu:
        _ = gpu.context


def _place(path: object, device: str, targets: set[str], policy: Policy) -> Device:
    """The device for an engine that is built for these targets. One for a GPU never gets the CPU unasked."""
    place = resolve(device, targets)
    if place.target in targets:
        return place
    built = f"'{path}' is built for {', '.join(sorted(targets)) or 'no device yet'}"
    if place.gpu and (reason := why_unbuildable(place.gpu)):
        raise DeviceError(f"{built}, and cannot be built for {reason}")
    if any(target.startswith("sm_") for target in targets):
        if device == "auto" and not place.gpu:
            warnings.warn(f"{built}, but will run on the CPU. {choose()[1]}", stacklevel=3)
        elif place.gpu and policy.fallback and not policy.build_at_runtime:
            warnings.warn(
                f"{built}, not {place.target}, and build_at_runtime is off: the float model will answer on "
                "the CPU until engine.prepare is called.",
                stacklevel=3,
            )
    return place


def to_bytes(engine: Engine) -> bytes:
    """The file that `engine.save` writes."""
    with tempfile.TemporaryDirectory() as folder:
        engine.save(path := Path(folder, "model.tge"))
        return path.read_bytes()


def from_bytes(data: bytes, device: str, **options: Any) -> Engine:
    """`options` are those of `load`."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tge")).write_bytes(data)
        engine = load(path, device, **options)
    engine.file, engine.made_from = None, set()
    return engine


def located(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The engine file that a path means. Scripts written for SavedModels name a folder."""
    return Path(path, "model.tge") if Path(path).is_dir() else path


def summaries(path: str | os.PathLike[str]) -> list[Summary]:
    """What a file's variants were built as. It needs no device, and builds nothing."""
    return [item.summary for item in archive.read(located(path)).built]
