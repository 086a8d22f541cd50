"""A whole TensorFlow model as ONNX."""

from typing import Any

import onnx_ir as ir

from tensorgraft.errors import ModelError
from tensorgraft.frontends.tensorflow.frozen import Frozen
from tensorgraft.frontends.tensorflow.load import Names, load
from tensorgraft.frontends.tensorflow.probe import Probe
from tensorgraft.frontends.tensorflow.translate import NoOnnxForm, is_known, translate


def read(model: Any, inputs: Names, outputs: Names) -> ir.Model:
    frozen = load(model, inputs, outputs)
    try:
        return whole(frozen, Probe(frozen))
    except NoOnnxForm as error:
        unknown = sorted({node.op for node in frozen.definition.node if not is_known(node.op)})
        why = f"{', '.join(unknown)} has no ONNX form" if unknown else error
        raise ModelError(
            f"This needs the whole model as ONNX, but {why}. Give the model and the data to "
            "`tensorgraft.compile`, which leaves that part to TensorFlow, or end before it with `outputs`."
        ) from error


def whole(frozen: Frozen, probe: Probe) -> ir.Model:
    model, _ = translate(frozen)
    probe.verify(model, frozen.inputs, frozen.outputs)
    return model
