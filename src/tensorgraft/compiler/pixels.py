"""Making a model take images as they are decoded: uint8, channels last."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensorgraft.errors import InputError
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.names import require_known
from tensorgraft.graph.signature import spec
from tensorgraft.preprocessing import Preprocessing

_CHANNELS = (1, 3, 4)


def take_pixels(model: ir.Model, names: Sequence[str] | None, steps: Preprocessing) -> None:
    """Prepend `(pixel / 255 - mean) / std` to the named inputs of a clean model, or to every image input."""
    inputs = {str(value.name): value for value in model.graph.inputs}
    if names is None:
        names = [name for name, value in inputs.items() if _channel_axis(value)] or list(inputs)
    require_known(names, inputs, "input")
    editor = Editor(model.graph)
    for name in names:
        _prepend(editor, inputs[name], steps)


def _channel_axis(value: ir.Value) -> int | None:
    if (
        value.shape is None
        or len(value.shape) != 4
        or value.dtype is None
        or not value.dtype.is_floating_point()
    ):
        return None
    return next((axis for axis in (1, 3) if value.shape[axis] in _CHANNELS), None)


def _prepend(editor: Editor, image: ir.Value, steps: Preprocessing) -> None:
    axis, found = _channel_axis(image), spec(image)
    if axis is None or image.shape is None or image.dtype is None or image.is_graph_output():
        raise InputError(
            f"Input '{found.name}' is {found.dtype} of shape {found.shape}; uint8_images needs floats "
            "of rank 4 with 1, 3 or 4 channels, that are not also an output."
        )
    dims, dtype = list(image.shape), image.dtype
    channels = dims[axis]
    assert isinstance(channels, int)
    mean, std = (values.reshape((-1, 1, 1) if axis == 1 else -1) for values in steps.normalisation(channels))
    first, readers = editor.graph[0], image.uses()

    def then(op: str, source: ir.Value, *constants: np.ndarray, **attributes: object) -> ir.Value:
        name = editor.names.fresh(f"{found.name}/{op}")
        output = ir.Value(name=editor.names.fresh(f"{name}/output"), type=ir.TensorType(dtype))
        output.shape = ir.Shape(dims) if op != "Cast" else image.shape
        operands = [editor.constant(f"{name}/input", array.astype(dtype.numpy())) for array in constants]
        first.prepend(ir.node(op, [source, *operands], attributes, outputs=[output], name=name))  # type: ignore[arg-type]
        return output

    image.type = ir.TensorType(ir.DataType.UINT8)
    image.shape = ir.Shape([dims[0], *dims[2:], dims[1]] if axis == 1 else dims)
    value = then("Cast", image, to=int(dtype))
    if axis == 1:
        value = then("Transpose", value, perm=[0, 3, 1, 2])
    value = then("Add", then("Mul", value, 1 / (255 * std)), -mean / std)
    for reader, index in readers:
        reader.replace_input_with(index, value)
