"""Tracing a module with `torch.export` into a functional graph of ATen operations."""

import logging
import operator
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import fx
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from tensorgraft.errors import ModelError, TensorgraftError
from tensorgraft.integrations.pytorch import internals
from tensorgraft.integrations.pytorch.tracing import recurrent, spectra
from tensorgraft.integrations.pytorch.tracing.fast_paths import DECOMPOSITIONS
from tensorgraft.runtime import fork

log = logging.getLogger(__name__)
aten = torch.ops.aten

_exporting = fork.safe(threading.RLock())  # PyTorch's exporters patch global state
_NOISY = ("torch", "onnx_ir", "onnxscript")  # loggers
_LIBRARIES = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/", "<")

# An engine's results are contiguous whatever the trace saw, so nothing may depend on strides.
_VIEWS = (aten.view.default, *internals.operators("_unsafe_view.default"))
_STRIDED = (aten.as_strided.default, aten.as_strided_scatter.default, aten.sym_stride.int)
_LAYOUT_CHECKS = internals.operators("_assert_tensor_metadata.default")
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


class TraceError(ModelError):
    """A failure of `torch.export`, in a few lines. The debug log has its traceback."""

    def __init__(self, error: Exception) -> None:
        on_data = isinstance(error, internals.DataDependentError)
        first_line = str(error).strip().partition("\n")[0]
        self.reason = (
            "its Python depends on the values in a tensor" if on_data else first_line[:200] or repr(error)
        )
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_LIBRARIES)
        ]
        where = f"\n  {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
        super().__init__(
            f"torch.export cannot trace the model: {self.reason}{where}\n"
            "Check that the model runs on the example. If it does, compile the submodules that do the work, "
            'or use torch.compile(model, backend="tensorgraft"), which leaves such code to Python.'
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelError, self.args


@dataclass(frozen=True, eq=False)
class Trace:
    """Its arguments are the tensors that it is given, and then those that the model holds."""

    source: "FlatModule"  # what was traced
    module: fx.GraphModule
    arguments: Sequence[fx.Node]
    held: Sequence[torch.Tensor]
    outputs: Sequence[Any]  # nodes and constants. An argument stands for that very tensor, once changed.
    changes: dict[fx.Node, fx.Node]  # the new value of each argument that the module changes


class FlatModule(torch.nn.Module):
    """A function from tensors to a flat sequence, with the model whose tensors it uses."""

    def __init__(self, function: Callable[..., Any], model: torch.nn.Module) -> None:
        super().__init__()
        self.function, self.model = function, model

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(self.model, *inputs)


def trace(module: FlatModule, inputs: Sequence[torch.Tensor], free: Sequence[Collection[int]]) -> Trace:
    """`free` lists the axes of each input that may vary, if the model lets them."""
    with _tracing(module):
        original = export(module, inputs, free)
        program = original.run_decompositions(dict(DECOMPOSITIONS))

    signature, graph = program.graph_signature, program.graph
    arguments = graph.find_nodes(op="placeholder")
    stored = {**program.state_dict, **program.constants}
    held = [stored[spec.target] for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT]
    if not all(isinstance(tensor, torch.Tensor) for tensor in held):
        raise ModelError("The model holds TorchScript objects, which cannot be compiled.")
    for spec, node, tensor in zip(signature.input_specs, arguments, held, strict=False):
        if node.users and has_no_values(tensor):
            raise ModelError(
                f"The model's tensor '{str(spec.target).removeprefix('model.')}' has a shape but no values. "
                "Its weights were never loaded, or an earlier export left a fake tensor where it caches one. "
                "Load the model again, and export only a copy.deepcopy of it."
            )
    by_name = {s.target or s.arg.name: node for s, node in zip(signature.input_specs, arguments, strict=True)}
    results = list(zip(signature.output_specs, graph.output_node().args[0], strict=True))
    changes = {by_name[spec.target]: node for spec, node in results if spec.kind != OutputKind.USER_OUTPUT}
    outputs = [node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT]
    for position, name in _returned_arguments(original, {n for n in by_name if by_name[n] in changes}):
        outputs[position] = by_name[name]
    recurrent.restore(graph)
    _forget_strides(graph)
    _split_by_slicing(graph)
    spectra.as_real_pairs(graph)
    _drop_whole_slices(graph)
    program.graph_module.recompile()
    return Trace(
        module, program.graph_module, arguments[len(held) :] + arguments[: len(held)], held, outputs, changes
    )


def input_shapes(
    module: FlatModule, inputs: Sequence[torch.Tensor], free: Sequence[Collection[int]]
) -> list[torch.Size]:
    """The symbolic input shapes and guards of a trace, without the time of functionalising it."""
    with _tracing(module):
        return last_shapes(export(module, inputs, free), len(inputs))


def last_shapes(program: ExportedProgram, count: int) -> list[torch.Size]:
    """A program takes its weights first, and then its inputs."""
    arguments = program.graph.find_nodes(op="placeholder")
    return [value(node).shape for node in arguments[len(arguments) - count :]]


def export(
    module: FlatModule, inputs: Sequence[torch.Tensor], free: Sequence[Collection[int]]
) -> ExportedProgram:
    shapes = tuple(dict.fromkeys(axes, Dim.AUTO) for axes in free)
    # Each gets an identity of its own, or one tensor given twice would be traced as one input.
    tensors = tuple(tensor.detach() for tensor in inputs)
    return torch.export.export(module, tensors, dynamic_shapes=(shapes,) if any(free) else None, strict=False)


@contextmanager
def quietly() -> Iterator[None]:
    """Without gradients, and without the exporters' logs and dumps of graphs that the user never wrote."""
    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith(_NOISY)]
    with _exporting, ExitStack() as stack:
        for logger in map(logging.getLogger, [*_NOISY, *names]):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stderr = stack.enter_context(redirect_stderr(_MutedStream(sys.stderr)))
        stack.callback(stderr.unmute)  # a library that is imported meanwhile may keep it
        with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield


class _MutedStream:
    """Drops what the current thread writes, and passes on what other threads do."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._muted: int | None = threading.get_ident()

    def unmute(self) -> None:
        self._muted = None

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._muted else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def tensor_places(items: Sequence[Any]) -> list[int]:
    return [place for place, item in enumerate(items) if isinstance(value(item), torch.Tensor)]


def value(node: Any) -> Any:
    """A node's traced value: a fake tensor, a symbolic size, or a sequence of those."""
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def has_no_values(tensor: torch.Tensor) -> bool:
    """Whether it is a fake tensor, or on the meta device."""
    return tensor.layout == torch.strided and tensor.untyped_storage().device.type == "meta"


def share_memory(first: Any, second: Any) -> bool:
    both = all(isinstance(t, torch.Tensor) and t.layout == torch.strided for t in (first, second))
    return both and first.untyped_storage() is second.untyped_storage()


def is_item(node: fx.Node) -> bool:
    """Whether the node only picks one of several results."""
    return node.target is operator.getitem


@contextmanager
def _tracing(module: FlatModule) -> Iterator[None]:
    try:
        with quietly(), _attributes_kept(module), _frozen_if_inference(module), recurrent.StandIns():
            yield
    except TensorgraftError:
        raise
    except Exception as error:  # the model's own code may raise anything
        log.debug("torch.export failed.", exc_info=True)
        raise TraceError(error) from None


@contextmanager
def _attributes_kept(module: torch.nn.Module) -> Iterator[None]:
    """What a module caches while it is traced is fake, and the exporter does not undo all of it."""
    tables = [vars(part) for part in module.modules()]
    # Hooks go too: Transformers adds some at the first call, and again if its flag for that is gone.
    hooks = [x for table in tables for name, x in table.items() if "_hooks" in name and isinstance(x, dict)]
    saved = [(table, dict(table)) for table in (*tables, *hooks)]
    try:
        yield
    finally:
        for attributes, before in saved:
            for name in attributes.keys() - before.keys():
                del attributes[name]
            attributes.update(before)


@contextmanager
def _frozen_if_inference(module: torch.nn.Module) -> Iterator[None]:
    """Outside inference mode, the exporter cannot copy a weight made inside it that wants gradients."""
    weights = [weight for weight in module.parameters() if weight.is_inference() and weight.requires_grad]

    def want_gradients(wanted: bool) -> None:
        with torch.inference_mode():
            for weight in weights:
                weight.requires_grad_(wanted)

    want_gradients(False)
    try:
        yield
    finally:
        want_gradients(True)


def _returned_arguments(program: ExportedProgram, changed: Collection[str]) -> Iterator[tuple[int, str]]:
    """The outputs that are changed arguments. Only a graph that still works in place can tell."""
    specs = program.graph_signature.input_specs
    for spec, argument in zip(specs, program.graph.find_nodes(op="placeholder"), strict=True):
        name = spec.target or spec.arg.name
        for position, output in enumerate(program.graph.output_node().args[0]):
            if name in changed and share_memory(ours := value(output), theirs := value(argument)):
                if str((ours.shape, ours.stride())) != str((theirs.shape, theirs.stride())):
                    raise ModelError("The model changes a tensor in place and returns a view of it.")
                yield position, name


def _split_by_slicing(graph: fx.Graph) -> None:
    """The exporter would write a split as an ONNX sequence, which has no shapes."""
    for node in [node for node in graph.nodes if node.target in _SPLITS]:
        axis = node.args[2] if len(node.args) > 2 else node.kwargs.get("dim", 0)
        sizes = [part.shape[axis] for part in value(node)]
        if all(isinstance(size, int) for size in sizes):
            for item in list(node.users):
                start = sum(sizes[: item.args[1]])
                item.target = aten.slice.Tensor
                item.args = node.args[0], axis, start, start + sizes[item.args[1]]
            graph.erase_node(node)


def _drop_whole_slices(graph: fx.Graph) -> None:
    """PyTorch records the `:` of `x[:, 0]` only along a free size."""
    for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if (
            node.args[2:] in ((), (0, sys.maxsize))
            and not node.kwargs
            and graph.output_node() not in node.users
        ):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _forget_strides(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in _STRIDED:
            raise ModelError(f"The model depends on how tensors lie in memory ({node.target}).")
        if node.target in _VIEWS:
            node.target = aten.reshape.default
        elif node.target in _LAYOUT_CHECKS:
            graph.erase_node(node)
