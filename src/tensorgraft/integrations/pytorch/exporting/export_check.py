"""Checking an ONNX export against PyTorch, since the exporter silently mistranslates some operators.

Each operation is run alone, on the operands that PyTorch computed for it. Rounding errors then do not
accumulate, and a mismatch points at its cause. Both sides run on the CPU, PyTorch in 32 bits or more.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from tensorgraft.errors import TensorgraftError
from tensorgraft.graph.nodes import reads
from tensorgraft.integrations.pytorch import internals
from tensorgraft.integrations.pytorch.exporting.agreement import agree
from tensorgraft.integrations.pytorch.exporting.exporter import Exported, kind, portable, wide
from tensorgraft.integrations.pytorch.exporting.operations import Operations, with_items
from tensorgraft.integrations.pytorch.tracing.sizes import Sizes, evaluate, resized
from tensorgraft.integrations.pytorch.tracing.trace import aten, is_item, value
from tensorgraft.runtime import foreign, host

log = logging.getLogger(__name__)

Values = dict[fx.Node, Any]

_SMALL = 256  # larger constants are fed, which saves copying them; smaller ones may be shapes or axes
_PLENTY = 2**20  # elements: after a trial on so many, others of its kind are not tried
_UNDEFINED = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)


@dataclass(frozen=True, eq=False)
class _Subgraph:
    """The ONNX nodes that one operation was exported as."""

    index: int
    results: Mapping[fx.Node, ir.Value]
    nodes: Sequence[ir.Node]
    sources: Mapping[ir.Value, fx.Node]  # the earlier results that it starts from
    constants: Sequence[ir.Value]

    @property
    def is_copy(self) -> bool:
        return not self.nodes and not self.constants


class ExportCheck:
    """`constant` gives the value of a constant node."""

    def __init__(
        self, operations: Operations, exported: Exported, constant: Callable[[fx.Node], Any]
    ) -> None:
        self._operations, self._exported, self._constant = operations, exported, constant
        self._forms = list(_forms(operations, exported))
        self._faults: dict[str, str] = {}  # the reason for each kind of operation that failed
        self._last_use = {
            node: form.index
            for form in self._forms
            for node in (*operations.reads([operations.nodes[form.index]]), *form.sources.values())
        }

    def wrong(self, inputs: Sequence[Tensor], choices: Sequence[Sizes]) -> dict[int, str]:
        """Why, for each operation whose ONNX form fails or differs, and all others of its kind.

        The export's `inputs` are cut to each choice of sizes in turn, until PyTorch runs all operations.
        """
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for sizes in choices:
                pairs = zip(self._exported.inputs, inputs, strict=True)
                given = {n: _on_cpu(resized(t, evaluate(value(n).shape, sizes))) for n, t in pairs}
                ran = self._try(given, sizes)
                if noise := {node: _stand_in(node, sizes) for node, t in given.items() if _is_blank(t)}:
                    self._try(given | noise, sizes)
                if ran:
                    break
        kinds = {form.index: kind(self._operations.nodes[form.index]) for form in self._forms if self._faults}
        return {index: self._faults[own] for index, own in kinds.items() if own in self._faults}

    def _try(self, known: Values, sizes: Sizes) -> bool:
        """Notes the kinds that are wrong. False if PyTorch refused the operands of an operation."""
        ran = True
        settled: set[str] = set()
        for form in self._forms:
            node = self._operations.nodes[form.index]
            operands = {source: self._operand(source, known) for source in node.all_input_nodes}
            expected = _pytorch_answers(node, operands)
            ran &= expected is not None
            if expected is None or getattr(node.target, "overloadpacket", None) in _UNDEFINED:
                expected = {item: _stand_in(item, sizes) for item in form.results}
            elif not (settled and kind(node) in settled) and (actual := self._onnx_answers(form, known)):
                compute = partial(_pytorch_answers, node)
                if not agree(node, operands, expected, actual, compute, copied=form.is_copy):
                    self._faults[kind(node)] = "its ONNX form gives other answers than PyTorch"
                    if form.is_copy:  # its readers start from its source too, and are not to blame
                        expected = {item: _on_cpu(tensor) for item, tensor in actual.items()}
                if any(tensor.numel() > _PLENTY for tensor in actual.values()):
                    settled.add(kind(node))
            known = {n: t for n, t in (known | expected).items() if self._last_use.get(n, -1) > form.index}
        return ran

    def _operand(self, node: fx.Node, known: Values) -> Any:
        if node in self._operations.constants:
            return internals.pytree.tree_map_only(Tensor, _on_cpu, self._constant(node))
        if node in self._operations.sizes:
            return _call(node, {source: self._operand(source, known) for source in node.all_input_nodes})
        return known[node]

    def _onnx_answers(self, form: _Subgraph, known: Values) -> Values | None:
        """None, with the fault noted, if ONNX Runtime cannot run it."""
        # Through DLPack, since `numpy()` would mark a weight's memory as lent for good.
        tensors = {v: known[n].to(wide(value(n).dtype)).contiguous() for v, n in form.sources.items()}
        arrays = {item: foreign.host_view(tensor, "An operand") for item, tensor in tensors.items()}
        stored = {item: item.const_value for item in form.constants if item.const_value is not None}
        results = list(dict.fromkeys(form.results.values()))
        arrays |= {v: tensor.numpy() for v, tensor in stored.items() if tensor.size > _SMALL or v in results}
        if wanted := [result for result in results if result not in arrays]:
            small = [item for item in stored if item not in arrays]
            view = ir.GraphView(list(arrays), wanted, nodes=form.nodes, initializers=small, name="form")
            graph = view.clone()
            for item, array in zip(graph.inputs, arrays.values(), strict=True):
                item.dtype, item.shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
            graph.opset_imports.update(self._exported.model.opset_imports)
            model = ir.serde.serialize_model(ir.Model(graph, ir_version=self._exported.model.ir_version))
            try:
                session = host.session(model.SerializeToString(), optimise=False)
                answers = host.run(session, {str(item.name): array for item, array in arrays.items()})
            except TensorgraftError as error:
                node = self._operations.nodes[form.index]
                log.debug("The ONNX form of '%s' does not run. %s", node, error)
                self._faults[kind(node)] = "ONNX Runtime cannot run its ONNX form, so it cannot be checked"
                return None
            arrays |= zip(wanted, answers, strict=True)
        return {node: torch.tensor(arrays[result], device="cpu") for node, result in form.results.items()}


def _forms(operations: Operations, exported: Exported) -> Iterator[_Subgraph]:
    position = {node: place for place, node in enumerate(exported.model.graph)}
    origins = {exported.values[node]: node for node in exported.inputs}
    computed = exported.values.keys() - exported.inputs
    for index, head in enumerate(operations.nodes):
        results = {node: exported.values[node] for node in with_items(head) if node in computed}
        seen: dict[ir.Value, None] = {}
        nodes, stack = set(), list(results.values())
        while stack:
            if (item := stack.pop()) not in seen:
                seen[item] = None
                if item not in origins and (producer := item.producer()):
                    nodes.add(producer)
                    stack += reads(producer)
        if results:
            sources = {item: origins[item] for item in seen if item in origins}
            constants = [item for item in seen if item.is_initializer()]
            yield _Subgraph(index, results, sorted(nodes, key=position.__getitem__), sources, constants)
        for node, result in results.items():
            if not result.is_initializer():
                origins.setdefault(result, node)


def _pytorch_answers(node: fx.Node, operands: Values) -> Values | None:
    """The results that are read, rounded to their types in the export. None if the CPU refuses."""
    try:
        result = _call(node, operands)
    except Exception:  # an operator may raise anything
        return None
    found = {item: result[item.args[1]] if is_item(item) else result for item in with_items(node)}
    return {
        item: _on_cpu(tensor.to(wide(value(item).dtype)))
        for item, tensor in found.items()
        if isinstance(tensor, Tensor) and item.users
    }


def _call(node: fx.Node, operands: Values) -> Any:
    args, kwargs = fx.map_arg(fx.node.map_aggregate((node.args, node.kwargs), portable), operands.__getitem__)
    return node.target(*args, **kwargs)


def _on_cpu(tensor: Tensor) -> Tensor:
    narrow = tensor.is_floating_point() and tensor.itemsize == 2
    return tensor.detach().to("cpu", torch.float32 if narrow else tensor.dtype)


def _is_blank(tensor: Tensor) -> bool:
    """Whether it is all one value, which would hide most mistranslations."""
    return tensor.is_floating_point() and tensor.numel() > 1 and bool(tensor.min() == tensor.max())


def _stand_in(node: fx.Node, sizes: Sizes) -> Tensor:
    """Noise between 0 and 1, where most models are defined, in steps that every type holds. Or zeros."""
    shape, dtype = evaluate(value(node).shape, sizes), value(node).dtype
    steps = torch.randint(256, shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return _on_cpu((steps / 256 if dtype.is_floating_point else steps * 0).to(dtype))
