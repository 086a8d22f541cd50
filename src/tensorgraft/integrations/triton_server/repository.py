"""Writing an engine into a model repository."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tensorgraft import files, limits
from tensorgraft.errors import FileError, InputError
from tensorgraft.integrations.serving.probe import probe
from tensorgraft.integrations.triton_server.config import configuration
from tensorgraft.integrations.triton_server.model import BATCHING_FILE, ENGINE_FILE
from tensorgraft.runtime.engine import archive, codec
from tensorgraft.runtime.engine.file import load, located
from tensorgraft.summary import Summary
from tensorgraft.validation import require_count

_SCRIPT = "from tensorgraft.serving import TritonPythonModel\n"
_ALONE = "Each request runs alone: the model fixes its batch size, or its rows depend on each other."


def export(
    source: Any, repository: str | os.PathLike[str], *, name: str | None = None, max_batch_size: int = 128
) -> Summary:
    """Add an engine, or its file, to a repository as the next version of a model."""
    require_count("max_batch_size", max_batch_size)
    file = Path(located(source)) if isinstance(source, str | os.PathLike) else None
    if not (archive.is_engine_file(file) if file else hasattr(source, "summary")):
        raise InputError(f"Triton serves an engine, and {source!s:.80} is none. Build one first.")
    named_after = file or getattr(source, "file", None)
    name = name or (named_after.stem if named_after else "model")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(
            f"A model cannot be named '{name}'. Give a name of letters, digits, '_', '-' and '.'."
        )
    folder = Path(repository, name)
    try:
        folder.parent.mkdir(exist_ok=True)
        # A server that polls the repository skips hidden folders, so it never sees half a version.
        with tempfile.TemporaryDirectory(prefix=".tensorgraft-", dir=folder.parent) as scratch:
            (version := Path(scratch, "version")).mkdir()
            if file:
                shutil.copyfile(file, version / ENGINE_FILE)
            else:
                source.save(version / ENGINE_FILE)
            config, summary = _describe(version, max_batch_size)
            _install(version, folder, config)
    except OSError as error:
        raise FileError(f"Cannot write the repository '{repository}': {error.strerror or error}.") from error
    return summary


def _describe(version: Path, max_batch_size: int) -> tuple[str, Summary]:
    """Write the other files of a version beside its engine. Returns the configuration."""
    with load(version / ENGINE_FILE, "cpu") as engine:
        summary = engine.summary()
        inputs = [s if s.shape else replace(s, shape=summary.shapes.get(s.name)) for s in engine.inputs]
        configuration(inputs, engine.outputs, 0, gpu=False)  # which refuses types before the probe meets them
        batching = probe(engine)
    (version / "model.py").write_text(_SCRIPT)
    (version / BATCHING_FILE).write_text(json.dumps(codec.encode(batching, lambda field, _: field)))
    size = max_batch_size if batching.by_rows else 0
    note = f"Triton batches up to {size} samples." if size else _ALONE
    if batching.padding:
        note += f" Requests of different lengths are padded under the mask '{batching.padding.mask}'."
    config = configuration(inputs, engine.outputs, size, gpu=summary.device.startswith("sm_"))
    return config, replace(summary, notes=(*summary.notes, note))


def _install(version: Path, folder: Path, config: str) -> None:
    """A configuration that was derived from the same signature stays, with whatever was edited in it."""
    stamp = f"# tensorgraft configuration {hashlib.sha256(config.encode()).hexdigest()[:16]}\n"
    path = folder / "config.pbtxt"
    if path.exists() and stamp.encode() not in files.read(path, limits.TEXT):
        raise FileError(
            f"'{path}' describes a model with other inputs, outputs or batching. "
            "Export under another name, or delete that model's folder."
        )
    folder.mkdir(exist_ok=True)
    if not path.exists():
        with files.replacing(path) as file:
            file.write((stamp + config).encode())
    newest = max((int(each.name) for each in folder.iterdir() if each.name.isdecimal()), default=0)
    version.rename(folder / str(newest + 1))
