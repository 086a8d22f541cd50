"""TensorFlow's own answers, which the accuracy check holds an engine to."""

import numpy as np

from tensorgraft.compiler.hosted import Region
from tensorgraft.errors import InputError
from tensorgraft.frontends.tensorflow.frozen import Frozen, cpu_session
from tensorgraft.frontends.tensorflow.quiet import problem, quietly, tf
from tensorgraft.quantize.data.batches import Batch

_QUANTIZING = ("FakeQuant", "QuantizeAndDequantize")
_as_bytes = np.vectorize(tf.compat.as_bytes, otypes=[object])  # a session returns fed strings as they were


def reference(frozen: Frozen) -> Region | None:
    """None for a graph that simulates quantization, as it is not the float model."""
    if any(node.op.startswith(_QUANTIZING) for node in frozen.definition.node):
        return None

    def answer(batch: Batch) -> Batch:
        feeds = {tensor: batch[name] for name, tensor in frozen.inputs.items()}
        try:
            with quietly(), cpu_session(frozen.graph) as session:
                results = session.run(dict(frozen.outputs), feeds)
        except tf.errors.OpError as error:
            raise InputError(f"TensorFlow cannot run the model on the samples: {problem(error)}.") from error
        arrays = {name: np.asarray(results[name]) for name in frozen.outputs}
        return {name: _as_bytes(array) if array.dtype == object else array for name, array in arrays.items()}

    return answer
