"""The model's graph as the engine runs it: one step for each input, fused layer and host node."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tensorgraft.backends.base import Segments
from tensorgraft.compiler.building.describe import layer_precision
from tensorgraft.compiler.building.outline import Outline
from tensorgraft.compiler.building.recipe import Scales
from tensorgraft.compiler.compare import LayerError
from tensorgraft.graph.nodes import reads
from tensorgraft.graph.shapes import partial_shape
from tensorgraft.ir.program import Program
from tensorgraft.profile import KernelTime
from tensorgraft.reporting.ranges import Range, range_of
from tensorgraft.shapes.dim import Dim
from tensorgraft.summary import Fallback

HOST, INPUT = "host", "input"
_MOST_SPELT_OUT = 5


@dataclass(eq=False, kw_only=True)
class Step:
    name: str
    kind: str
    precision: str  # or HOST, or INPUT
    shape: Sequence[object]
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...]
    nodes: tuple[ir.Node, ...] = ()
    reason: str = ""  # why the host runs it
    range: Range | None = None
    error: LayerError | None = None
    time: float | None = None  # microseconds
    floor: float | None = None  # the roofline bound, in microseconds
    shares_kernel: bool = False  # with an earlier step, which has the time of both

    @property
    def detail(self) -> str:
        ops = [node.op_type for node in self.nodes]
        if self.reason:
            return f"{self.kind}: {self.reason}"
        if len(ops) > _MOST_SPELT_OUT:
            return f"{len(ops)} nodes: {', '.join(dict.fromkeys(ops))}"
        return " + ".join(ops) or self.kind

    @property
    def gap(self) -> float:
        return (self.time or 0.0) - (self.floor or 0.0)


@dataclass(frozen=True)
class Stage:
    title: str
    steps: list[Step]


def stages(
    cut: Outline, segments: Segments, fallbacks: Sequence[Fallback], scales: Scales | None
) -> list[Stage]:
    """The inputs, segments and runs of host nodes, in execution order."""
    nodes = {str(node.name): node for node in cut.model.graph}
    reasons = {fallback.node: fallback.reason for fallback in fallbacks}
    programs = {part: (number, program) for number, (part, program) in enumerate(segments)}
    inputs = [
        Step(name=x.name, kind=x.dtype, precision=INPUT, shape=x.shape or (), writes=(x.name,))
        for x in cut.inputs.served().inputs
    ]
    found = [Stage("Inputs", inputs)]
    for part in cut.partition.parts:
        if part in programs:
            number, program = programs[part]
            found.append(Stage(f"Segment {number}", list(_layers(program, nodes, scales))))
        else:
            found.append(
                Stage("Host", [_host_step(node, reasons.get(str(node.name), "")) for node in part.nodes])
            )
    return found


def add_times(steps: Sequence[Step], kernels: Iterable[KernelTime]) -> float:
    """Attribute each kernel's time to its step. Returns the total time of kernels that match no step."""
    by_name: dict[str, Step] = {}
    for step in steps:
        for node in step.nodes:
            by_name |= dict.fromkeys(map(str, (node.name, *(value.name for value in node.outputs))), step)
    by_name |= {name: step for step in steps if step.precision != INPUT for name in step.writes}
    rest = 0.0
    for kernel in kernels:
        names = kernel.writes or [name for name in _prefixes(kernel.name) if name in by_name][:1]
        if not (owners := [by_name[name] for name in names if name in by_name]):
            rest += kernel.time
            continue
        first, *others = owners
        first.time = (first.time or 0.0) + kernel.time
        first.floor = kernel.floor and (first.floor or 0.0) + kernel.floor
        for step in others:
            step.shares_kernel = True
    return rest


def _prefixes(name: str) -> list[str]:
    """A name's prefixes, longest first. ONNX Runtime names a fused node by adding a suffix to the model's."""
    name = name.removeprefix("fused ")
    return [name[: end.start()] for end in re.finditer(r"[/_]|\Z", name)][::-1]


def _layers(program: Program, nodes: dict[str, ir.Node], scales: Scales | None) -> Iterator[Step]:
    for layer in program.layers:
        tensor = program.tensors[layer.output]
        yield Step(
            name=layer.nodes[0] if layer.nodes else layer.output,
            kind=type(layer).__name__ if layer.nodes else "Change of layout or type",
            precision=layer_precision(program, layer),
            shape=_shown(tensor.shape),
            reads=layer.reads,
            writes=(layer.output,),
            nodes=tuple(nodes[name] for name in layer.nodes if name in nodes),
            range=range_of(tensor, scales),
        )


def _shown(shape: Sequence[Dim | None]) -> list[int | str]:
    return [dim if isinstance(dim, int) else str(dim or "?") for dim in shape]


def _host_step(node: ir.Node, reason: str) -> Step:
    return Step(
        name=str(node.name),
        kind=node.op_type,
        precision=HOST,
        shape=_shown(partial_shape(node.outputs[0]) or ()),
        reads=tuple(str(value.name) for value in reads(node)),
        writes=tuple(str(value.name) for value in node.outputs),
        nodes=(node,),
        reason=reason,
    )
