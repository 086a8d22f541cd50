"""Calling an engine from TensorFlow: as an op, and like a SavedModel's signature."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from tensorgraft.compiler.hosted import Region
from tensorgraft.errors import InputError
from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.quiet import quietly, tf
from tensorgraft.runtime.inputs import host_input, named
from tensorgraft.runtime.variant import UNNAMED, Spec

Tensors = dict[str, Any]


def as_op(run: Region, outputs: Mapping[str, Any], inputs: Tensors) -> Tensors:
    """Calls an engine now, or when the graph being traced runs. `outputs` have a dtype and a shape."""

    def call(*arrays: Any) -> list[Any]:
        results = run(dict(zip(inputs, map(np.asarray, arrays), strict=True)))
        return [results[name] for name in outputs]

    if tf.executing_eagerly():  # so that our errors are not wrapped in TensorFlow's
        return dict(zip(outputs, map(tf.constant, call(*inputs.values())), strict=True))
    types = [output.dtype for output in outputs.values()]
    tensors = tf.nest.flatten(
        tf.numpy_function(call, [*inputs.values()], types, stateful=False, name="Engine")
    )
    for tensor, output in zip(tensors, outputs.values(), strict=True):
        tensor.set_shape(output.shape)
    return dict(zip(outputs, tensors, strict=True))


class EngineFunction:
    """Takes tensors in order or by name and returns a dict of them, eagerly or inside `tf.function`.

    `known` tells the outputs' shapes and types. `body` takes those and the inputs, as `as_op` does.
    """

    def __init__(
        self,
        inputs: Sequence[Spec],
        known: Frozen | Sequence[Spec],
        body: Callable[[Tensors, Tensors], Tensors],
    ) -> None:
        self._specs, self._known, self._body = inputs, known, body
        self._inputs = {spec.name: _tensor_spec(spec, {}) for spec in inputs}
        self.structured_input_signature = ((), self._inputs)
        self.structured_outputs = self._output_specs(self._inputs)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def __call__(self, *inputs: Any, **by_name: Any) -> Tensors:
        specs = self._specs
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            by_name, inputs = {**inputs[0], **by_name}, inputs[1:]
        given = named(inputs, specs[: len(inputs)])
        if twice := given.keys() & by_name.keys():
            raise InputError(f"Input '{twice.pop()}' was given twice: in order, and by name.")
        given = named(given | by_name, specs)
        tensors = {spec.name: self._tensor(given[spec.name], spec) for spec in specs}
        outputs = self.structured_outputs if tf.executing_eagerly() else self._output_specs(tensors)

        def answer(*arguments: Any) -> Any:
            passed = dict(zip(tensors, arguments, strict=True))
            results = self._body(outputs, passed)
            return [results[name] for name in outputs], _refuse_gradient

        results = dict(zip(outputs, tf.custom_gradient(answer)(*tensors.values()), strict=True))
        for name, tensor in results.items():
            tensor.set_shape(outputs[name].shape)
        return results

    def _tensor(self, value: Any, spec: Spec) -> Any:
        expected = self._inputs[spec.name]
        tensor = tf.convert_to_tensor(value if tf.is_tensor(value) else host_input(value, spec))
        if not expected.is_compatible_with(tensor):
            raise InputError(
                f"Input '{spec.name}' is {tensor.dtype.name} of shape {tensor.shape}; "
                f"the model expects {expected.dtype.name} of shape {expected.shape}."
            )
        return tensor

    def _output_specs(self, inputs: Tensors) -> Tensors:
        """The outputs' static shapes and types, as the original graph would infer them from these inputs."""
        if isinstance(self._known, Frozen):
            frozen = self._known
            shapes = {n: frozen.tensor(frozen.inputs[n]).shape.merge_with(t.shape) for n, t in inputs.items()}
            with quietly():
                part = frozen.part(frozen.inputs, frozen.outputs, shapes)
                return {n: tf.TensorSpec.from_tensor(part.tensor(t), n) for n, t in part.outputs.items()}
        sizes = {
            dim: size
            for spec in self._specs
            if inputs[spec.name].shape.rank is not None
            for dim, size in zip(spec.shape or (), inputs[spec.name].shape, strict=False)
            if dim != UNNAMED
        }
        return {spec.name: _tensor_spec(spec, sizes) for spec in self._known}


def _tensor_spec(spec: Spec, sizes: Mapping[int | str, int | None]) -> Any:
    shape = spec.shape and [dim if isinstance(dim, int) else sizes.get(dim) for dim in spec.shape]
    return tf.TensorSpec(shape, tf.as_dtype(np.dtype(spec.dtype)), spec.name)


def _refuse_gradient(*_: Any) -> NoReturn:
    """Without this, TensorFlow would silently drop the gradient of every path through an engine."""
    raise InputError("A gradient was asked for, and an engine only infers. Use the original model.")
