"""Bringing a model's tensors into memory, from its own file or from external data beside it."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tensorgraft import limits, sources
from tensorgraft.errors import ModelError

_SHARED_STORE = ".huggingface-shared-blobs"


def load_weights(model: ir.Model, path: Path | None) -> None:
    """Replaces every tensor by an array, so that the files may change and no later read decodes it again."""
    tops = model.graph, *(function.graph for function in model.functions.values())
    graphs = [graph for top in tops for graph in (top, *top.subgraphs())]
    values = [value for graph in graphs for value in graph.initializers.values()]
    attributes = [
        (node, name, attribute.as_tensor())
        for graph in graphs
        for node in graph
        for name, attribute in node.attributes.items()
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref()
    ]
    tensors = *(value.const_value for value in values), *(tensor for _, _, tensor in attributes)
    external = [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]
    folders = list(_folders(path)) if path else []
    files = {tensor.location: _locate(tensor, path, folders) for tensor in external}
    sources.note(*files.values())
    stored = sum(file.stat().st_size for file in set(files.values()))
    limits.FILE.require(needed := sum(tensor.nbytes for tensor in external), f"The data of '{path}'")
    limits.require_growth(stored, needed, f"The data of '{path}'")  # many tensors may name the same bytes

    def in_memory(tensor: ir.TensorProtocol | None) -> ir.TensorProtocol:
        assert tensor is not None
        return (
            _read(tensor, files[tensor.location])
            if isinstance(tensor, ir.ExternalTensor)
            else _decode(tensor)
        )

    for value in values:
        value.const_value = in_memory(value.const_value)
    for node, name, tensor in attributes:
        node.attributes[name] = ir.AttrTensor(name, in_memory(tensor))


def _decode(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    try:
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
    except (ValueError, TypeError, AssertionError):
        raise ValueError(f"the data of tensor '{tensor.name}' does not fit its type and shape") from None


def _folders(path: Path) -> Iterator[Path]:
    """Where a model's data may really be.

    A download cache links both the model and its data into one other folder. Hugging Face's may link them
    on from there, into a store that all of its models share.
    """
    yield path.parent.resolve()
    if path.is_symlink():
        yield (blobs := (path.parent / path.readlink()).parent.resolve())
        yield path.resolve().parent
        if ((store := blobs.parent.parent / "blobs") / _SHARED_STORE).is_file():
            yield store.resolve()


def _locate(tensor: ir.ExternalTensor, path: Path | None, folders: list[Path]) -> Path:
    subject = _subject(tensor)
    if path is None:
        raise ModelError(f"{subject}, and a ModelProto does not say where that is. Give the model's path.")
    named = Path(os.path.normpath(path.parent.resolve() / tensor.location))
    file = Path(os.path.realpath(named))
    if not (named.is_relative_to(folders[0]) and any(map(file.is_relative_to, folders))):
        raise ModelError(f"{subject}, outside the folder of '{path}'. Keep external data beside the model.")
    if not os.path.isfile(file):  # noqa: PTH113  (Path's raises if the name is too long)
        raise ModelError(f"{subject}, which is missing. Copy that file to the folder of '{path}'.")
    if (size := file.stat().st_size) < (end := (tensor.offset or 0) + tensor.nbytes):
        raise ModelError(
            f"{subject}, which is truncated: it has {size:,} bytes, and the tensor ends at {end:,}. "
            "Export or download it again."
        )
    return file


def _read(tensor: ir.ExternalTensor, file: Path) -> ir.TensorProtocol:
    try:
        raw = np.fromfile(file, np.uint8, tensor.nbytes, offset=tensor.offset or 0)
    except OSError as error:
        raise ModelError(f"{_subject(tensor)}, which cannot be read: {error.strerror}.") from error
    return _decode(from_raw(raw.data, tensor))


def from_raw(raw: bytes | memoryview, like: ir.ExternalTensor) -> ir.TensorProtocol:
    """The tensor that these bytes of external data hold, in their memory."""
    if like.dtype.bitwidth < 8:
        return ir.PackedTensor(np.frombuffer(raw, np.uint8), like.dtype, shape=like.shape, name=like.name)
    array = np.frombuffer(raw, like.dtype.numpy()).reshape(like.shape.numpy())
    return ir.Tensor(array, like.dtype, name=like.name)


def _subject(tensor: ir.ExternalTensor) -> str:
    return f"Tensor '{tensor.name}' is stored in '{tensor.location}'"
