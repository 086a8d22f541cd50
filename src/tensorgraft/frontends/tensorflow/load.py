"""From any form of TensorFlow model to one flat graph for inference, between the tensors that were named."""

import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorgraft.errors import InputError, ModelError, TensorgraftError
from tensorgraft.frontends.tensorflow import graph_def, keras_model, saved_model
from tensorgraft.frontends.tensorflow.bounds import require_no_files
from tensorgraft.frontends.tensorflow.frozen import Frozen, tensor_name, upstream
from tensorgraft.frontends.tensorflow.quiet import problem, quietly, tf
from tensorgraft.frontends.tensorflow.simplify import simplify
from tensorgraft.frontends.tensorflow.source import KERAS_SUFFIXES, SavedModel, is_saved_model
from tensorgraft.frontends.tensorflow.state import require_inference

Names = Sequence[str] | None

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_BEFORE_CONVOLUTIONS = ("Add", "AddV2", "Cast", "Identity", "Mul", "Pad", "MirrorPad", "RealDiv", "Sub")


def load(model: Any, inputs: Names = None, outputs: Names = None, example: Any = None) -> Frozen:
    try:
        with quietly(), tf.init_scope():
            frozen = _cut(_open(model, example), inputs, outputs)
            require_no_files(frozen.definition.node, frozen.definition.library)  # folding would run them
            frozen = simplify(frozen)
    except TensorgraftError:
        raise
    except (tf.errors.OpError, KeyError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        what = f"'{getattr(model, 'path', model)}'" if _is_file(model) else "the model"
        raise ModelError(f"TensorFlow cannot make a frozen graph of {what}: {problem(error)}.") from error
    require_inference(frozen)
    return frozen


def _is_file(model: Any) -> bool:
    return isinstance(model, str | os.PathLike | SavedModel)


def _open(model: Any, example: Any) -> Frozen:
    if isinstance(model, str | os.PathLike):
        path = Path(model)
        if is_saved_model(path):
            return saved_model.read(SavedModel(path))
        if path.suffix.lower() in KERAS_SUFFIXES:
            return keras_model.read(keras_model.open_file(path), example)
        return graph_def.read(graph_def.open_file(path))
    if isinstance(model, SavedModel):
        return saved_model.read(model)
    if isinstance(model, tf.compat.v1.GraphDef):
        return graph_def.read(model)
    if hasattr(model, "get_build_config"):
        return keras_model.read(model, example)
    raise ModelError(
        f"The model is a {type(model).__name__}; give a Keras model or a GraphDef, or save it with "
        "`tf.saved_model.save` and give the folder."
    )


def _cut(frozen: Frozen, inputs: Names, outputs: Names) -> Frozen:
    ends = frozen.outputs if outputs is None else _find(frozen, outputs, frozen.outputs)
    starts = frozen.inputs if inputs is None else _find(frozen, inputs, frozen.inputs)
    if not ends:
        raise InputError("The model has no outputs. Name at least one tensor in `outputs`.")
    read = {f"{node.name}:0" for node in upstream(frozen.definition, ends.values(), (), control=False)}
    if inputs is None and (outputs is not None or all(name == tensor for name, tensor in starts.items())):
        starts = {name: tensor for name, tensor in starts.items() if tensor in read}
    needed = upstream(frozen.definition, ends.values(), starts.values(), control=False)
    if missing := [f"{node.name}:0" for node in needed if node.op == "Placeholder"]:
        name = next((name for name, tensor in frozen.inputs.items() if tensor == missing[0]), missing[0])
        raise InputError(f"The outputs also depend on input '{name}'. Add it to `inputs`.")
    shapes = {name: _inferred_shape(frozen.tensor(tensor)) for name, tensor in starts.items()}
    # An output cannot have an input's name in ONNX.
    ends = {f"{name}_output" if name in starts else name: tensor for name, tensor in ends.items()}
    return frozen.part(starts, ends, shapes)


def _find(frozen: Frozen, names: Sequence[str], declared: Mapping[str, str]) -> dict[str, str]:
    """The tensors of these names, which are the model's own or a node's, with or without ':0'."""
    tensors = {tensor.name for op in frozen.graph.get_operations() for tensor in op.outputs}
    for name in names:
        if name not in declared and tensor_name(name) not in tensors:
            nearest = difflib.get_close_matches(name, [*declared, *sorted(tensors)], n=1, cutoff=0)
            raise InputError(f"The model has no tensor named '{name}'. Did you mean '{nearest[0]}'?")
    return {name: declared.get(name, tensor_name(name)) for name in names}


def _inferred_shape(tensor: Any) -> Any:
    """Infer an undeclared input's rank from the first convolution, as TensorFlow 1 graphs often need."""
    if tensor.shape.rank is not None:
        return tensor.shape
    reader = tensor
    while len(ops := reader.consumers()) == 1 and ops[0].type in _BEFORE_CONVOLUTIONS:
        reader = ops[0].outputs[0]
    for op in ops:
        if op.type in _CONVOLUTIONS and op.inputs[0] is reader:
            layout = op.get_attr("data_format").decode()
            channels = op.inputs[1].shape[-2] if reader is tensor else None
            return [channels if axis == "C" else None for axis in layout]
    return None
