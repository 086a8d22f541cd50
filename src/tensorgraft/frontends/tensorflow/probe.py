"""Trying an ONNX form against TensorFlow: tf2onnx converts some operators wrongly, and says nothing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.errors import TensorgraftError
from tensorgraft.frontends.tensorflow.frozen import Frozen, cpu_session
from tensorgraft.frontends.tensorflow.quiet import problem, quietly, tf
from tensorgraft.frontends.tensorflow.translate import NoOnnxForm
from tensorgraft.runtime import host

Arrays = dict[str, Any]

_BATCH = 2
_SIZES = (32, 224)  # for other free dimensions
_RELATIVE, _ABSOLUTE = 1e-2, 1e-5  # far above rounding, even in 16 bits


class Probe:
    """The graph's tensors on one batch: noise, or the example if the graph does not run on noise.

    `batch` is None if it runs on neither, and `failure` says why.
    """

    def __init__(self, frozen: Frozen, example: Arrays | None = None) -> None:
        self._frozen = frozen
        self.batch: Arrays | None = None
        self.failure = "the rank of an input is not declared"
        for batch in (*_noise(frozen), *([example] if example else [])):
            try:
                self._known = self._run(list(frozen.outputs.values()), batch)
            except (tf.errors.OpError, ValueError) as error:
                self.failure = problem(error)
            else:
                self.batch = batch
                break

    def values(self, tensors: Mapping[str, str]) -> Arrays:
        assert self.batch is not None
        if missing := [tensor for tensor in tensors.values() if tensor not in self._known]:
            self._known |= self._run(missing, self.batch)
        return {name: self._known[tensor] for name, tensor in tensors.items()}

    def verify(self, model: ir.Model, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        """Requires that the model computes these tensors of the graph from those."""
        try:
            session = host.session(ir.serde.serialize_model(model).SerializeToString(), optimise=False)
            if self.batch is None:
                return
            results = host.run(session, self.values(inputs))
        except TensorgraftError as error:
            raise NoOnnxForm(f"its ONNX form does not run: {problem(error)}") from error
        if not all(map(_agree, self.values(outputs).values(), results)):
            raise NoOnnxForm("its ONNX form gives other answers than TensorFlow")

    def _run(self, tensors: Sequence[str], batch: Arrays) -> Arrays:
        feeds = {tensor: batch[name] for name, tensor in self._frozen.inputs.items()}
        with quietly(), cpu_session(self._frozen.graph) as session:
            return dict(zip(tensors, map(np.asarray, session.run(tensors, feeds)), strict=True))


def _noise(frozen: Frozen) -> Iterator[Arrays]:
    """Between 0 and 1, where logarithms and indices are valid too."""
    tensors = {name: frozen.tensor(tensor) for name, tensor in frozen.inputs.items()}
    if any(tensor.shape.rank is None for tensor in tensors.values()):
        return
    random = np.random.default_rng(0)

    def noise(tensor: Any, size: int) -> Any:
        shape = [(size if axis else _BATCH) if dim is None else dim for axis, dim in enumerate(tensor.shape)]
        if tensor.dtype == tf.string:
            return np.full(shape, b"0", object)
        values = random.random(shape) if tensor.dtype.is_floating else random.integers(0, 2, shape)
        return values.astype(tensor.dtype.as_numpy_dtype)

    for size in _SIZES:
        yield {name: noise(tensor, size) for name, tensor in tensors.items()}


def _agree(expected: Any, actual: Any) -> bool:
    if expected.shape != np.shape(actual) or expected.dtype != actual.dtype:
        return False
    finite = np.isfinite(expected)
    expected, actual = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    allowed = _RELATIVE * np.linalg.norm(expected) + _ABSOLUTE * np.sqrt(expected.size)
    return bool(np.linalg.norm(actual - expected) <= allowed)
