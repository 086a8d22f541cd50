"""Verifying a converted graph against TensorFlow, since tf2onnx silently converts some operators wrongly."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import starmap
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorgraft.errors import TensorgraftError
from tensorgraft.frontends.tensorflow.frozen import Frozen, cpu_session
from tensorgraft.frontends.tensorflow.library import all_nodes
from tensorgraft.frontends.tensorflow.quiet import problem, quietly, tf
from tensorgraft.frontends.tensorflow.translate import NoOnnxForm
from tensorgraft.runtime import host

Arrays = dict[str, Any]

_BATCH = 2
_SIZES = (32, 224)  # for other free dimensions
_SPREAD = 4
_RELATIVE, _ABSOLUTE = 1e-2, 1e-5  # far above rounding, even in 16 bits


class _Trial:
    """The graph's tensors on one batch. Raises as TensorFlow does if the graph does not run on it."""

    def __init__(self, frozen: Frozen, batch: Arrays) -> None:
        self._frozen, self.batch = frozen, batch
        self._known: Arrays = {}
        self.values(frozen.outputs)

    def values(self, tensors: Mapping[str, str]) -> Arrays:
        if missing := [tensor for tensor in tensors.values() if tensor not in self._known]:
            feeds = {tensor: self.batch[name] for name, tensor in self._frozen.inputs.items()}
            with quietly(), cpu_session(self._frozen.graph) as session:
                self._known |= zip(missing, map(np.asarray, session.run(missing, feeds)), strict=True)
        return {name: self._known[tensor] for name, tensor in tensors.items()}


class Probe:
    """Runs the graph on noise, or on the example if it does not run on noise, and again on signed noise.

    `batch` is None if it runs on neither, and `failure` says why.
    """

    def __init__(self, frozen: Frozen, example: Arrays | None = None) -> None:
        self._plain: _Trial | None = None
        self._signed: _Trial | None = None
        self.failure = "the rank of an input is not declared"
        for batch in (*_noise(frozen), *([example] if example else [])):
            try:
                self._plain = _Trial(frozen, batch)
            except (tf.errors.OpError, ValueError) as error:
                self.failure = problem(error)
            else:
                with suppress(tf.errors.OpError, ValueError):
                    self._signed = None if _has_loops(frozen) else _Trial(frozen, _signed(batch))
                break

    @property
    def batch(self) -> Arrays | None:
        return self._plain.batch if self._plain else None

    def values(self, tensors: Mapping[str, str]) -> Arrays:
        assert self._plain is not None
        return self._plain.values(tensors)

    def verify(self, model: ir.Model, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> None:
        """Raise unless the ONNX model computes the same outputs as the graph does from the same inputs."""
        try:
            session = host.session(ir.serde.serialize_model(model).SerializeToString(), optimise=False)
            if self._plain is None:
                return
            pairs = list(_answers(self._plain, session, inputs, outputs))
        except TensorgraftError as error:
            raise NoOnnxForm(f"its ONNX form does not run: {problem(error)}") from error
        # Signed noise may be outside what the model is for, and then it proves nothing.
        with suppress(TensorgraftError):
            signed = list(_answers(self._signed, session, inputs, outputs)) if self._signed else []
            pairs += signed if all(np.isfinite(x).all() for pair in signed for x in pair) else []
        if not all(starmap(_agree, pairs)):
            raise NoOnnxForm("its ONNX form gives other answers than TensorFlow")


def _answers(
    trial: _Trial, session: Any, inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> Iterator[tuple[Any, Any]]:
    """Each output from TensorFlow and from ONNX Runtime."""
    return zip(trial.values(outputs).values(), host.run(session, trial.values(inputs)), strict=True)


def _noise(frozen: Frozen) -> Iterator[Arrays]:
    """Random inputs between 0 and 1, where logarithms and indices are valid too."""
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


def _has_loops(frozen: Frozen) -> bool:
    """Whether the graph has a loop, which on random inputs might never end."""
    nodes = all_nodes(frozen.definition.node, frozen.definition.library)
    return any(node.op in ("Enter", "StatelessWhile", "While") for node in nodes)


def _signed(batch: Arrays) -> Arrays:
    """Noise of these shapes and types. Most of tf2onnx's mistakes show only below zero."""
    random = np.random.default_rng(0)

    def noise(like: Any) -> Any:
        if like.dtype.kind not in "fi":
            return like
        return np.asarray(random.uniform(-_SPREAD, _SPREAD, like.shape), like.dtype)

    return {name: noise(np.asarray(array)) for name, array in batch.items()}


def _agree(expected: Any, actual: Any) -> bool:
    if expected.shape != np.shape(actual) or expected.dtype != actual.dtype:
        return False
    finite = np.isfinite(expected)
    expected, actual = expected[finite].astype(np.float64), actual[finite].astype(np.float64)
    allowed = _RELATIVE * np.linalg.norm(expected) + _ABSOLUTE * np.sqrt(expected.size)
    return bool(np.linalg.norm(actual - expected) <= allowed)
