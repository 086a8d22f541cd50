"""The engine file: a zip archive, which docs/file-formats.md describes."""

import functools
import hashlib
import json
import os
import struct
import zipfile
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tensorgraft import files, limits
from tensorgraft.errors import CalibrationError, FileError
from tensorgraft.preprocessing import Preprocessing
from tensorgraft.runtime.engine import codec, container, format_2, repeats
from tensorgraft.runtime.engine.contents import Built, Contents, Policy, damaged, plans
from tensorgraft.runtime.variant import Blob, Spec, SpecWithConditions, Variant
from tensorgraft.summary import Summary

FORMAT = "tensorgraft-engine"
TENSORFLOW = "tensorgraft-tensorflow"  # the same container, around a graph and several engine files
VERSION = 3

_MANIFEST = "engine.json"
_MEMBER_NAMES = {"code": "kernels/{}.cubin", "weights": "weights/{}.bin", "onnx": "host/{}.onnx"}
_WITHOUT_REPEATS = ".once"  # ends the name of weights in the form of `repeats.py`
# Members that are copied when they are read anyway, if they take no noticeable time to inflate.
_DEFLATED, _MOST_DEFLATED = (_MANIFEST, ".cubin", ".onnx", _WITHOUT_REPEATS), 8 * limits.MIB


class NeedsTensorFlowError(FileError):
    """The file holds a model of which TensorFlow runs a part."""


def write(path: str | os.PathLike[str], contents: Contents, kind: str = FORMAT) -> None:
    members = {f"recipe/{name}": data for name, data in contents.recipe_files.items()}
    names = {hashlib.sha256(data).digest(): name for name, data in members.items()}
    owners = {id(plan.weights): plan for plan in plans(contents.built)}

    def store(field: str, data: Blob) -> str:
        if (digest := hashlib.sha256(data).digest()) not in names:
            name = _MEMBER_NAMES[field].format(len(members))
            if id(data) in owners and (shorter := repeats.without_repeats(owners[id(data)])):
                name, data = name + _WITHOUT_REPEATS, shorter
            names[digest], members[name] = name, data
        return names[digest]

    manifest = {
        "format": kind,
        "version": VERSION,
        "inputs": codec.encode(contents.inputs, store),
        "outputs": codec.encode(contents.outputs, store),
        "policy": codec.encode(contents.policy, store),
        "preprocessing": contents.preprocessing and asdict(contents.preprocessing),
        "recipe": list(contents.recipe_files),
        "built": [
            {
                "target": target,
                "variant": codec.encode(variant, store),
                "summary": codec.encode(summary, store),
            }
            for target, variant, summary in contents.built
        ],
    }
    members = {_MANIFEST: json.dumps(manifest, separators=(",", ":")).encode(), **members}
    # What could not be loaded again is not written.
    limits.TEXT.require(len(members[_MANIFEST]), f"The manifest for '{path}'", FileError)
    limits.FILE.require(sum(map(len, members.values())), f"The engine for '{path}'", FileError)
    deflated = {n for n, data in members.items() if n.endswith(_DEFLATED) and len(data) <= _MOST_DEFLATED}
    with files.replacing(path) as file:
        container.write(file, members, deflated)


def read(path: str | os.PathLike[str], kind: str = FORMAT) -> Contents:
    """All of a file, checked. The weights of a large one are views of its mapping."""
    with files.reading(path, limits.FILE) as file:
        try:
            if file.read(len(container.MAGIC)) != container.MAGIC:
                raise _foreign(path)
            return _contents(path, container.Reader(file, path), kind)
        except (
            zipfile.BadZipFile,
            zlib.error,
            struct.error,
            CalibrationError,
            OSError,
            EOFError,
            RuntimeError,
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            OverflowError,
        ) as error:
            raise damaged(path, error) from error


def is_engine_file(path: str | os.PathLike[str]) -> bool:
    """PyTorch, Keras and MXNet write zip archives too."""
    try:
        if not Path(path).is_file():
            return False
        with zipfile.ZipFile(path) as archive:
            return _MANIFEST in archive.namelist()
    except (OSError, zipfile.BadZipFile, RuntimeError, ValueError):
        return False


def _contents(path: object, archive: container.Reader, kind: str) -> Contents:
    if _MANIFEST not in archive.sizes:
        raise _foreign(path)
    limits.TEXT.require(archive.sizes[_MANIFEST], f"The manifest of '{path}'", FileError)

    @functools.cache
    def fetch(name: str) -> Blob:
        data = archive.read(name)
        return repeats.with_repeats(data) if name.endswith(_WITHOUT_REPEATS) else data

    manifest = json.loads(bytes(archive.read(_MANIFEST)))
    _check_format(path, manifest, kind)
    return Contents(
        inputs=codec.decode(tuple[Spec | SpecWithConditions, ...], manifest["inputs"], fetch),
        outputs=codec.decode(tuple[Spec, ...], manifest["outputs"], fetch),
        policy=codec.decode(Policy, manifest["policy"], fetch),
        built=tuple(
            Built(
                codec.decode(str, item["target"], fetch),
                codec.decode(Variant, item["variant"], fetch),
                codec.decode(Summary, item["summary"], fetch),
            )
            if manifest["version"] == VERSION
            else format_2.migrated(item, fetch)
            for item in manifest["built"]
        ),
        recipe_files={
            name: fetch(f"recipe/{name}") for name in codec.decode(tuple[str, ...], manifest["recipe"], fetch)
        },
        preprocessing=(steps := manifest.get("preprocessing")) and Preprocessing(**steps),
        mapped=archive.mapped,
    )


def _check_format(path: object, manifest: Any, kind: str) -> None:
    if manifest.get("format") == TENSORFLOW != kind:
        raise NeedsTensorFlowError(
            f"'{path}' runs partly in TensorFlow. Open it with tensorgraft.tensorflow.load."
        )
    if manifest.get("format") != kind:
        raise _foreign(path)
    if codec.decode(int, manifest["version"], str.encode) not in (2, VERSION):
        raise FileError(
            f"'{path}' is an engine file of format {manifest['version']}; this tensorgraft reads "
            f"formats 2 and {VERSION}. Upgrade tensorgraft, or rebuild the engine."
        )


def _foreign(path: object) -> FileError:
    return FileError(f"'{path}' is not an engine file. If it is a model, build it with 'tensorgraft build'.")
