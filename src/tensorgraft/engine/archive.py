"""The engine file: an uncompressed zip archive, which docs/file-formats.md describes."""

import functools
import json
import os
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from tensorgraft import files
from tensorgraft.engine import codec
from tensorgraft.engine.contents import Built, Contents, Policy
from tensorgraft.errors import FileError
from tensorgraft.runtime.variant import Spec, Variant
from tensorgraft.summary import Summary

FORMAT = "tensorgraft-engine"
VERSION = 1

_MANIFEST = "engine.json"
_MEMBER_NAMES = {"code": "kernels/{}.cubin", "weights": "weights/{}.safetensors", "onnx": "host/{}.onnx"}
_ZIP_MAGIC = b"PK\x03\x04"
_REMEDY = "Copy it again, or rebuild it with 'tensorgraft build'."


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    members = {f"recipe/{name}": data for name, data in contents.recipe_files.items()}
    names = {data: name for name, data in members.items()}

    def store(field: str, data: bytes) -> str:
        if data not in names:
            name = names[data] = _MEMBER_NAMES[field].format(len(members))
            packed = field == "weights"
            members[name] = safetensors.numpy.save({field: np.frombuffer(data, np.uint8)}) if packed else data
        return names[data]

    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "inputs": codec.encode(contents.inputs, store),
        "outputs": codec.encode(contents.outputs, store),
        "policy": codec.encode(contents.policy, store),
        "recipe": list(contents.recipe_files),
        "built": [
            {"target": target, "variant": codec.encode(variant, store), "summary": summary.to_json()}
            for target, variant, summary in contents.built
        ],
    }
    with files.replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in {_MANIFEST: json.dumps(manifest).encode(), **members}.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # undated, so that equal engines give equal files


def read(path: str | os.PathLike[str]) -> Contents:
    """All of a file, checked, so that nothing depends on the file afterwards."""
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise FileError(f"Cannot read '{path}': {error.strerror}.") from error
    with file:
        try:
            if file.read(len(_ZIP_MAGIC)) != _ZIP_MAGIC:
                raise _foreign(path)
            with zipfile.ZipFile(file) as archive:
                return _contents(path, archive, os.fstat(file.fileno()).st_size)
        except (
            zipfile.BadZipFile,
            safetensors.SafetensorError,
            OSError,
            EOFError,
            RuntimeError,
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            OverflowError,
        ) as error:
            raise FileError(f"'{path}' is a damaged or truncated engine file ({error}). {_REMEDY}") from error


def _contents(path: object, archive: zipfile.ZipFile, file_size: int) -> Contents:
    if _MANIFEST not in archive.namelist():
        raise _foreign(path)
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("its members have been compressed")
    if sum(max(member.file_size, member.compress_size) for member in members) > file_size:
        raise ValueError("its members are larger than the file")

    @functools.cache
    def fetch(name: str) -> bytes:
        data = archive.read(name)  # which verifies the member's checksum
        return safetensors.numpy.load(data)["weights"].tobytes() if name.startswith("weights/") else data

    manifest = json.loads(fetch(_MANIFEST))
    _check_format(path, manifest)
    return Contents(
        inputs=codec.decode(tuple[Spec, ...], manifest["inputs"], fetch),
        outputs=codec.decode(tuple[Spec, ...], manifest["outputs"], fetch),
        policy=codec.decode(Policy, manifest["policy"], fetch),
        built=tuple(
            Built(
                item["target"],
                codec.decode(Variant, item["variant"], fetch),
                Summary.from_json(item["summary"]),
            )
            for item in manifest["built"]
        ),
        recipe_files={name: fetch(f"recipe/{name}") for name in manifest["recipe"]},
    )


def _check_format(path: object, manifest: Any) -> None:
    if manifest.get("format") != FORMAT:
        raise _foreign(path)
    if manifest["version"] > VERSION:
        raise FileError(
            f"'{path}' is an engine file of format {manifest['version']}; this tensorgraft reads up to "
            f"format {VERSION}. Upgrade tensorgraft, or rebuild the engine."
        )


def _foreign(path: object) -> FileError:
    return FileError(f"'{path}' is not an engine file. If it is a model, build it with 'tensorgraft build'.")
