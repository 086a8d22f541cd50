"""Opening a saved engine."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorgraft.runtime.device import resolve
from tensorgraft.runtime.engine import archive
from tensorgraft.runtime.engine.contents import StoredRecipe
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.summary import Summary


def load(
    path: str | os.PathLike[str],
    device: str = "auto",
    *,
    cache_size: int | None = None,
    build_at_runtime: bool | None = None,
    fallback: bool | None = None,
) -> Engine:
    """Load an engine. If it was built for another device, its first call builds it for this one.

    Options left as None stay as they were saved. The file holds GPU code: trust it as you would a program.
    """
    with ThreadPoolExecutor(1) as thread:
        starting = thread.submit(resolve, device)  # CUDA takes longer to start than the file to read
        contents = archive.read(located(path))
    options: dict[str, Any] = {
        "cache_size": cache_size,
        "build_at_runtime": build_at_runtime,
        "fallback": fallback,
    }
    policy = replace(contents.policy, **{name: value for name, value in options.items() if value is not None})
    recipe = StoredRecipe(contents.recipe_files, path)
    return Engine(recipe, starting.result(), contents.inputs, contents.outputs, contents.built, policy)


def to_bytes(engine: Engine) -> bytes:
    """The file that `engine.save` writes."""
    with tempfile.TemporaryDirectory() as folder:
        engine.save(path := Path(folder, "model.tge"))
        return path.read_bytes()


def from_bytes(data: bytes, device: str, **options: Any) -> Engine:
    """`options` are those of `load`."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tge")).write_bytes(data)
        return load(path, device, **options)


def located(path: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The engine file that a path means. Scripts written for SavedModels name a folder."""
    return Path(path, "model.tge") if Path(path).is_dir() else path


def summaries(path: str | os.PathLike[str]) -> list[Summary]:
    """What a file's variants were built as. It needs no device, and builds nothing."""
    return [item.summary for item in archive.read(located(path)).built]
