"""Serving shapes that break a trace's guards, though the module computes the same for them.

PyTorch guards against an inner size of 1, as at the bottom of a U-Net, and against choices that concern only
strides. Such shapes are served if a static trace at them has the same operations as the compiled one, and
the ONNX form gives the module's answers there.
"""

from collections.abc import Sequence

from tensorgraft.compiler.build_cache import float_model
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.errors import TensorgraftError
from tensorgraft.integrations.pytorch.exporting.hosted_trace import HostedTrace
from tensorgraft.integrations.pytorch.exporting.regions import PartitionedTrace, Tensors, as_tensor
from tensorgraft.integrations.pytorch.modules.small_sizes import agree
from tensorgraft.integrations.pytorch.tracing.equivalence import Fingerprint
from tensorgraft.integrations.pytorch.tracing.sizes import evaluate, expression
from tensorgraft.integrations.pytorch.tracing.trace import trace, value
from tensorgraft.runtime.inputs import host_inputs


def computes_the_same(partitioned: PartitionedTrace, tensors: Tensors) -> bool:
    """Whether the regions and the trace are right for inputs of these shapes."""
    compiled, names = partitioned.trace, list(partitioned.inputs)
    traced = [value(node).shape for node in partitioned.inputs.values()]
    shapes: Sequence[tuple[int, ...]] = [tuple(tensor.shape) for tensor in tensors]
    pairs = (pair for both in zip(traced, shapes, strict=True) for pair in zip(*both, strict=True))
    sizes = {expression(dim): size for dim, size in pairs if expression(dim).is_Symbol}
    if [evaluate(dims, sizes) for dims in traced] != shapes or any(0 in shape for shape in shapes):
        return False
    model, hosted = compiled.source.model, HostedTrace(partitioned)
    try:
        blank = [
            t.new_empty(t.shape, device=value(n).device)
            for t, n in zip(tensors, compiled.arguments, strict=False)
        ]
        static = trace(compiled.source, blank, [()] * len(blank))
        if Fingerprint.of(static, model, names, {}) != Fingerprint.of(compiled, model, names, sizes):
            return False
        batch = host_inputs(tensors, hosted.inputs)
        found = hosted.run([float_model(Recipe(region)) for region in partitioned.cut.models], batch)
        expected = hosted.run_module(batch)
    except (TensorgraftError, ArithmeticError):
        return False
    return all(agree(as_tensor(expected[name]), as_tensor(found[name])) for name in expected)
