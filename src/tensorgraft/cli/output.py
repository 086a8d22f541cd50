"""Finding out before the work if the output cannot be written or would replace an input."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from tensorgraft import files, limits
from tensorgraft.errors import FileError

_MXNET = {".json", ".params"}


def require_writable(output: Path, *sources: Path | None) -> None:
    try:
        if output.is_dir():
            raise FileError(f"Cannot write '{output}': it is a folder. Give the name of a file.")
        if output.exists():
            if any(source and source.exists() and _is_part_of(source, output) for source in sources):
                raise FileError(f"The output '{output}' is also an input. Choose another name.")
            if not output.is_file() or not os.access(output, os.W_OK):
                raise FileError(f"Cannot write '{output}': it is read-only, or not a plain file.")
        tempfile.TemporaryFile(dir=output.resolve().parent).close()
    except OSError as error:
        raise FileError(f"Cannot write '{output}': {error.strerror}.") from error


def _is_part_of(source: Path, file: Path) -> bool:
    """Whether reading a model or some data reads this file."""
    from tensorgraft.frontends.tensorflow.source import SAVED_MODEL_FILES, is_saved_model
    from tensorgraft.quantize.data.batches import is_data

    if file.samefile(source):
        return True
    if is_saved_model(source):
        folder = source if source.is_dir() else source.parent
        parts = [*(folder / name for name in SAVED_MODEL_FILES), *folder.glob("variables/*")]
    elif source.is_dir():
        return is_data(file) and file.parent.resolve().is_relative_to(source.resolve())
    elif source.suffix.lower() in _MXNET:
        parts = [path for path in source.parent.iterdir() if {path.suffix, source.suffix} == _MXNET]
    else:
        parts = _external_data(source) if source.suffix.lower() == ".onnx" else []
    return any(os.path.realpath(part) == os.path.realpath(file) for part in parts)


def _external_data(model: Path) -> list[Path]:
    import onnx
    from google.protobuf.message import DecodeError

    with suppress(FileError, DecodeError):  # the frontend will say what is wrong with it
        tensors = onnx.load_model_from_string(files.read(model, limits.PROTOBUF)).graph.initializer
        names = {
            entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"
        }
        return [model.parent / name for name in names if isinstance(name, str) and name.isprintable()]
    return []
