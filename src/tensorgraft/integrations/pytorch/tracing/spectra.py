"""Takes the complex numbers out of a spectrogram, since engines have none.

A result of `torch.stft` that is only cut and reshaped before its magnitude or its parts are taken becomes a
real tensor with a last axis of two.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, fx

from tensorgraft.integrations.pytorch import internals

aten = torch.ops.aten

_TRANSFORMS = aten.stft.default, aten.stft.center
_MOVES = aten.slice.Tensor, aten.reshape.default
_ENDS: dict[Any, tuple[Any, ...]] = {
    aten.abs.default: (aten.linalg_vector_norm.default, 2, [-1]),
    aten.real.default: (aten.select.int, -1, 0),
    aten.imag.default: (aten.select.int, -1, 1),
    aten.view_as_real.default: (aten.clone.default,),
}


def real_stft(
    signal: Tensor, n_fft: int, hop_length: int | None, win_length: int | None, window: Tensor | None,
    center: bool, pad_mode: str, normalized: bool, onesided: bool | None,
) -> Tensor:  # fmt: skip
    """PyTorch has deprecated its own `return_complex=False`."""
    arguments = n_fft, hop_length, win_length, window, center, pad_mode, normalized, onesided
    return torch.view_as_real(torch.stft(signal, *arguments, return_complex=True))


_library = torch.library.Library("tensorgraft_tracing", "FRAGMENT")
_library.define(torch.library.infer_schema(real_stft, mutates_args=(), op_name="stft"))
_library.impl("stft", real_stft, "CompositeImplicitAutograd")
REAL_STFT = torch.ops.tensorgraft_tracing.stft.default


def as_real_pairs(graph: fx.Graph) -> None:
    for node in [node for node in graph.nodes if node.target in _TRANSFORMS]:
        given = {"center": False, "pad_mode": "constant"} | internals.named_arguments(node)
        signal, *_ = node.all_input_nodes
        is_plain = not signal.meta["val"].is_complex() and not given.get("align_to_window")
        if is_plain and node.meta["val"].is_complex() and _ends_real(node):
            _, *names = inspect.signature(real_stft).parameters
            node.target, node.args, node.kwargs = REAL_STFT, (signal, *map(given.get, names)), {}
            _pair(node)


def _ends_real(node: fx.Node) -> bool:
    return all(user.target in _ENDS or (user.target in _MOVES and _ends_real(user)) for user in node.users)


def _pair(node: fx.Node) -> None:
    rank = node.meta["val"].ndim
    node.meta["val"] = torch.view_as_real(node.meta["val"])
    for user in list(node.users):
        if user.target in _ENDS:
            user.target, *arguments = _ENDS[user.target]
            user.args = node, *arguments
            continue
        arguments = list(user.args)
        if user.target is aten.reshape.default:
            user.update_arg(1, [*arguments[1], 2])
        elif len(arguments) > 1:
            user.update_arg(1, arguments[1] % rank)
        _pair(user)
