"""Bringing a model's tensors into memory, from its own file or from external data beside it."""

from pathlib import Path

import onnx_ir as ir

from tensorgraft.errors import ModelError


def load_weights(model: ir.Model, path: Path | None) -> None:
    """Replaces every tensor by an array, so that the files may change and no later read decodes it again."""
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (top, *top.subgraphs()):
            for value in graph.initializers.values():
                assert value.const_value is not None
                value.const_value = _in_memory(value.const_value, path)
            for node in graph:
                for name, attribute in list(node.attributes.items()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        node.attributes[name] = ir.AttrTensor(name, _in_memory(attribute.as_tensor(), path))


def _in_memory(tensor: ir.TensorProtocol, path: Path | None) -> ir.TensorProtocol:
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    if isinstance(tensor, ir.ExternalTensor):
        return _read_external(tensor, path)
    try:
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name)
    except (ValueError, TypeError, AssertionError):
        raise ValueError(f"the data of tensor '{tensor.name}' does not fit its type and shape") from None


def _read_external(tensor: ir.ExternalTensor, path: Path | None) -> ir.TensorProtocol:
    subject = f"Tensor '{tensor.name}' is stored in '{tensor.location}'"
    if path is None:
        raise ModelError(f"{subject}, and a ModelProto does not say where that is. Give the model's path.")
    file = (path.parent / tensor.location).resolve()
    # Download caches link both the model and its data into one other folder.
    if not any(map(file.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
        raise ModelError(f"{subject}, outside the folder of '{path}'. Keep external data beside the model.")
    if not file.is_file():
        raise ModelError(f"{subject}, which is missing. Copy that file to the folder of '{path}'.")
    offset = tensor.offset or 0
    if (size := file.stat().st_size) < offset + tensor.nbytes:
        raise ModelError(
            f"{subject}, which is truncated: it has {size:,} bytes, and the tensor ends at "
            f"{offset + tensor.nbytes:,}. Export or download it again."
        )
    checked = ir.ExternalTensor(
        file, offset, tensor.nbytes, tensor.dtype, shape=tensor.shape, name=tensor.name or ""
    )
    try:
        return ir.Tensor(checked.numpy().copy(), tensor.dtype, name=tensor.name)
    except OSError as error:
        raise ModelError(f"{subject}, which cannot be read: {error.strerror}.") from error
