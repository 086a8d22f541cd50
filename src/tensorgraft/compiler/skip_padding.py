"""`skip_padding`: making per-token outputs zero at padded tokens, so that nothing depends on those."""

import warnings

import numpy as np
import onnx_ir as ir

from tensorgraft.backends.registry import backend_for
from tensorgraft.compiler.building.options import Options
from tensorgraft.compiler.building.outline import outline
from tensorgraft.compiler.request import Request
from tensorgraft.compiler.shapes import declared_ranges, guessed_shapes, usual_shapes
from tensorgraft.graph.editor import Editor
from tensorgraft.graph.signature import signature
from tensorgraft.ir.packing.masks import find_padding, per_token_outputs
from tensorgraft.runtime.inputs import host_inputs, shapes_of
from tensorgraft.runtime.plan import INTERPRETER


def zero_padded_outputs(model: ir.Model, request: Request) -> None:
    """Rewrite a clean model. Its mask is found as packing will find it, whatever the device."""
    specs, inputs = signature(model)[0], {value.name: value for value in model.graph.inputs}
    example = (
        None if request.example_inputs is None else shapes_of(host_inputs(request.example_inputs, specs))
    )
    shapes = usual_shapes(specs, declared_ranges(request.shapes, specs), example, None) or guessed_shapes(
        specs
    )
    segments = outline(model, Options(1), backend_for(INTERPRETER), shapes).segments if shapes else ()
    for _, program in segments:
        if (padding := find_padding(program)) and padding.batch.mask in inputs:
            batch, per_token = padding.batch, per_token_outputs(program, padding)
            for output in [value for value in model.graph.outputs if value.name in per_token]:
                rank = len(program.tensors[str(output.name)].shape)
                _zero(model.graph, output, rank, inputs[batch.mask], batch.padding)
            return
    warn_of_no_effect("no input was found that hides padded keys from attention")


def warn_of_no_effect(reason: str) -> None:
    warnings.warn(f"skip_padding has no effect: {reason}.", stacklevel=3)


def _zero(graph: ir.Graph, output: ir.Value, rank: int, mask: ir.Value, padding: float) -> None:
    """End the output in `Where(mask == padding, 0, output)`. Its other readers keep what they had."""
    assert output.dtype and mask.dtype
    editor, name = Editor(graph), str(output.name)

    def then(op: str, *operands: ir.Value | np.ndarray) -> ir.Value:
        stem = editor.names.fresh(f"{name}/skip_padding/{op}")
        values = [x if isinstance(x, ir.Value) else editor.constant(f"{stem}/input", x) for x in operands]
        result = ir.Value(name=editor.names.fresh(f"{stem}/output"))
        graph.append(ir.node(op, values, outputs=[result], name=stem))
        return result

    padded = then("Equal", mask, np.array(padding, mask.dtype.numpy()))
    padded = then("Reshape", padded, np.array([0, -1, *[1] * (rank - 2)]))
    zeroed = then("Where", padded, np.zeros((), output.dtype.numpy()), output)
    zeroed.type, zeroed.shape = output.type, output.shape
    output.name = editor.names.fresh(f"{name}/padded")
    zeroed.name = name
    for index, value in enumerate(graph.outputs):
        if value is output:
            graph.outputs[index] = zeroed
