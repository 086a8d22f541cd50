"""Reading a Keras model, or its file."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorgraft import files, limits
from tensorgraft.errors import InputError, ModelError
from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.quiet import keras, problem, tf
from tensorgraft.frontends.tensorflow.variables import freeze


def open_file(path: Path) -> Any:
    """The model in a .keras file. None of the file's own code is run."""
    if not path.is_file():
        raise ModelError(f"The model file '{path}' does not exist. Check the path.")
    if path.suffix != ".keras":
        raise ModelError(
            f"'{path}' is in Keras's old format, which cannot be read safely. If you trust it, load it with "
            "Keras and give the model, or save that as a .keras file."
        )
    try:
        with files.reading(path, limits.FILE, ModelError) as file, zipfile.ZipFile(file) as archive:
            limits.require_archive(archive, f"'{path}'")
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise ModelError(
            f"'{path}' is not a .keras file, or is truncated. Save or download it again."
        ) from None
    try:
        return keras.saving.load_model(path.absolute(), compile=False, safe_mode=True)
    except Exception as error:  # each layer raises what it likes
        cause: BaseException = error
        while cause.__context__ and isinstance(cause, TypeError):
            cause = cause.__context__
        raise ModelError(
            f"Keras cannot read '{path}' in safe mode: {problem(cause).partition('. ')[0]}. If it has Lambda "
            "or custom layers and you trust it, load it with Keras and give the model."
        ) from error


def read(model: Any, example: Any) -> Frozen:
    """`example` is one batch, or None. Only a model that declares no inputs needs it."""
    if keras.backend.backend() != "tensorflow":
        raise ModelError(f"Keras is running on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    structure = _declared(model) or _seen(model, example)
    specs = _by_name(structure, [spec.name for spec in tf.nest.flatten(structure)])
    outputs: dict[str, Any] = {}

    def call(*arguments: Any) -> list[Any]:
        given = dict(zip(map(id, specs.values()), arguments, strict=True))
        results = model(tf.nest.map_structure(lambda spec: given[id(spec)], structure), training=False)
        outputs.update(_by_name(results, _output_names(model, len(tf.nest.flatten(results)))))
        return list(outputs.values())

    function = tf.function(call).get_concrete_function(
        *(tf.TensorSpec(s.shape, s.dtype) for s in specs.values())
    )
    return replace(freeze(function, list(specs), list(outputs)), trace=function)


def _declared(model: Any) -> Any:
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return None
    structure = inputs[0] if isinstance(model, keras.Sequential) else model.input
    return tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype, x.name), structure)


def _seen(model: Any, example: Any) -> Any:
    """The inputs of a subclassed model: those of the example, or of its first call, with a free batch."""
    if example is None:
        shape = (model.get_build_config() or {}).get("input_shape")
        if not shape or not all(isinstance(size, int | None) for size in shape):
            raise InputError(f"The Keras model '{model.name}' declares no inputs. Pass `example_inputs`.")
        return tf.TensorSpec((None, *shape[1:]), model.input_dtype, "input_0")

    def spec(index: int, array: Any) -> Any:
        dtype = model.input_dtype if array.dtype == np.float64 else array.dtype
        return tf.TensorSpec((None, *array.shape[1:]) if array.ndim else (), dtype, f"input_{index}")

    arrays = map(np.asarray, tf.nest.flatten(example))
    return tf.nest.pack_sequence_as(example, [spec(*pair) for pair in enumerate(arrays)])


def _output_names(model: Any, count: int) -> list[str]:
    """The names of the layers that produce the outputs, if those are distinct."""
    names = (
        [model.layers[-1].name] if isinstance(model, keras.Sequential) else getattr(model, "output_names", ())
    )
    return list(names) if len(set(names or ())) == count else [f"output_{index}" for index in range(count)]


def _by_name(structure: Any, names: list[str]) -> dict[str, Any]:
    """The leaves by the keys of a flat dict, in its order, or else by these names."""
    if isinstance(structure, Mapping) and not any(map(tf.nest.is_nested, structure.values())):
        return {str(key): leaf for key, leaf in structure.items()}
    return dict(zip(names, tf.nest.flatten(structure), strict=True))
