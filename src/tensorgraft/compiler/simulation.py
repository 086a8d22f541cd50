"""What a build would answer, worked out on the CPU with no GPU kernel compiled."""

from collections.abc import Callable
from dataclasses import replace

from tensorgraft.backends.base import Segments
from tensorgraft.backends.cpu.backend import CPU_BACKEND
from tensorgraft.backends.onnxruntime.graft import simulate
from tensorgraft.compiler.building.outline import Outline
from tensorgraft.compiler.building.recipe import Recipe
from tensorgraft.graph.signature import signature
from tensorgraft.ir.program import Program
from tensorgraft.ir.tensor import FLOAT8
from tensorgraft.quantize.data.batches import Batch
from tensorgraft.runtime import host
from tensorgraft.runtime.cpu import isa
from tensorgraft.runtime.device import CPU
from tensorgraft.runtime.engine.contents import Policy
from tensorgraft.runtime.engine.engine import Engine
from tensorgraft.runtime.variant import HostModel

Answer = Callable[[Batch], Batch]

_WORTH_GENERATING = 200_000_000  # int8 multiply-accumulates in a sample; ONNX Runtime starts sooner


def simulator(recipe: Recipe, cut: Outline, segments: Segments) -> Answer:
    """On the CPU backend's kernels, which take a GPU's programs as they are, or else in ONNX Runtime."""
    if not _suits_the_cpu_backend(cut, segments):
        return on_host(simulate(cut.model, segments))
    steps = CPU_BACKEND.steps(cut.model, cut.partition, segments)
    plans = iter(CPU_BACKEND.compile([step for step in steps if isinstance(step, Program)]))
    ready = tuple(next(plans) if isinstance(step, Program) else step for step in steps)
    built = (
        CPU.target,
        replace(cut.inputs.served(), steps=ready),
        recipe.summarise(cut, segments, cut.backend.target),
    )
    engine = Engine(
        recipe, CPU, *signature(recipe.model), [built], Policy(build_at_runtime=False, fallback=False)
    )
    return lambda batch: engine.run({spec.name: batch[spec.name] for spec in engine.inputs})


def on_host(model: HostModel) -> Answer:
    session = host.session(model)

    def answer(batch: Batch) -> Batch:
        feed = {name: batch[name] for name in model.inputs if name in batch}
        return dict(zip(model.outputs, host.run(session, feed), strict=True))

    return answer


def _suits_the_cpu_backend(cut: Outline, segments: Segments) -> bool:
    if not (isa.chosen() and cut.backend.has_kernels) or cut.model is not cut.unpadded:
        return False
    programs = [program for _, program in segments]
    if any(tensor.dtype == FLOAT8 for program in programs for tensor in program.tensors.values()):
        return False
    layers = (
        (p, layer) for p in programs for layer in p.layers if any(p.tensors[x].encoding for x in layer.reads)
    )
    worthwhile = sum(program.macs(layer) for program, layer in layers) >= _WORTH_GENERATING
    return worthwhile and not any(CPU_BACKEND.declines(node) for part, _ in segments for node in part.nodes)
