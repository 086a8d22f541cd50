"""`nn.LSTM`, `nn.GRU` and `nn.RNN` with a free sequence length, and as ONNX's operators.

PyTorch finds their results' shapes by looping over the steps, which fixes the length. So while a model is
traced, custom operators with the same signatures stand in for them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten

# For each operator: ONNX's, where that has each of PyTorch's gates, and its attributes.
_CELLS: Mapping[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "lstm": ("LSTM", (0, 3, 1, 2), {}),
    "gru": ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", (0,), {}),
    "rnn_relu": ("RNN", (0,), {"activations": ["Relu"]}),
}
_ARGUMENTS = 9
_library = torch.library.Library("tensorgraft_tracing", "DEF")


def _results(x: Tensor, hx: Any, *arguments: Any) -> tuple[Tensor, ...]:
    states = [hx] if isinstance(hx, Tensor) else hx
    *_, bidirectional, _ = arguments
    hidden = x.new_empty(*x.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return hidden, *(state.new_empty(state.shape) for state in states)


def _stand_in(name: str) -> Any:
    states, results = (
        ("Tensor[]", "Tensor, Tensor, Tensor") if name == "lstm" else ("Tensor", "Tensor, Tensor")
    )
    _library.define(
        f"{name}(Tensor input, {states} hx, Tensor[] params, bool has_biases, int num_layers, float dropout, "
        f"bool train, bool bidirectional, bool batch_first) -> ({results})"
    )
    torch.library.register_fake(f"{_library.ns}::{name}", _results, lib=_library)
    return getattr(getattr(torch.ops, _library.ns), name).default


_STAND_INS = {getattr(torch, name): _stand_in(name) for name in _CELLS}
_ORIGINALS = {_STAND_INS[getattr(torch, name)]: getattr(aten, name).input for name in _CELLS}


class StandIns(TorchFunctionMode):
    """Packed sequences take another overload, whose fourth argument is the weights, and are left alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = func in _STAND_INS and len(args) == _ARGUMENTS and isinstance(args[3], bool)
        plain = plain and not torch.is_autocast_enabled(args[0].device.type)  # it chooses the results' types
        return (_STAND_INS[func] if plain else func)(*args, **kwargs or {})


def restore(graph: fx.Graph) -> None:
    """Put PyTorch's own operators back in a finished trace."""
    for node in graph.nodes:
        node.target = _ORIGINALS.get(node.target, node.target)


def _as_onnx(
    name: str, x: Tensor, hx: Any, params: Sequence[Tensor], has_biases: bool, layers: int, dropout: float,
    train: bool, bidirectional: bool, batch_first: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    op, order, attributes = _CELLS[name]
    states, directions, each = [hx] if isinstance(hx, Tensor) else hx, 1 + bidirectional, 2 + 2 * has_biases
    if len(params) != layers * directions * each:
        raise NotImplementedError("ONNX's LSTM has no projection.")
    units = params[1].shape[1]
    attributes = {
        key: value * directions if isinstance(value, list) else value for key, value in attributes.items()
    }
    attributes |= {"hidden_size": units, "direction": "bidirectional" if bidirectional else "forward"}
    x, finals = x.transpose(0, 1).contiguous() if batch_first else x, []
    gates = torch.tensor([gate * units + unit for gate in order for unit in range(units)])
    for first in range(0, layers * directions, directions):
        own = params[first * each : (first + directions) * each]
        weight, recurrent, *biases = (
            torch.stack(list(own[n::each])).index_select(1, gates) for n in range(each)
        )
        initial = [state[first : first + directions] for state in states]
        hidden, *final = torch.onnx.ops.symbolic_multi_out(
            op,
            [x, weight, recurrent, torch.cat(biases, 1) if biases else None, None, *initial],
            attributes,
            dtypes=[x.dtype] * (1 + len(states)),
            shapes=[(x.shape[0], directions, x.shape[1], units), *(state.shape for state in initial)],
        )
        x = hidden.transpose(1, 2).contiguous().flatten(2)
        finals.append(final)
    return x.transpose(0, 1).contiguous() if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _spelled(name: str) -> Callable[..., Any]:
    return lambda *arguments: _as_onnx(name, *arguments)  # a graph's code needs a function with a name


AS_ONNX: Mapping[Any, Callable[..., Any]] = {getattr(aten, name).input: _spelled(name) for name in _CELLS}
