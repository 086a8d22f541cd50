"""Tolerances for comparing one operation's results in PyTorch and in ONNX Runtime."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from tensorgraft.integrations.pytorch.tracing.trace import aten

Values = Mapping[fx.Node, Any]

_RELATIVE, _RELATIVE_HALF = 1e-3, 1e-2
_COPY = 1e-4  # the exporter drops factors that are within 1e-5 of 1, which does no harm
_ABSOLUTE = 1e-6  # ONNX Runtime's sigmoid, tanh and erf are no better than this in their tails
_ULPS, _TRIALS = 100, 4  # the size of a perturbation in float32 ULPs, and how many are tried
# Equal elements come in any order. Each with the place of its `dim` among the arguments.
_ORDERING = {aten.topk.default: 2, aten.sort.default: 1, aten.argsort.default: 1}


def agree(
    node: fx.Node,
    operands: Values,
    expected: Values,
    actual: Values,
    compute: Callable[[dict[fx.Node, Any]], Values | None],
    *,
    copied: bool,
) -> bool:
    """`compute` runs the node on other operands. `copied` means that the exporter made it an identity."""
    for item, found in actual.items():
        wanted = expected[item]
        if wanted.shape != found.shape or wanted.is_floating_point() != found.is_floating_point():
            return False
        if node.target in _ORDERING:
            wanted, found = (_without_order(node, item, operands, tensor) for tensor in (wanted, found))
        relative = _RELATIVE_HALF if found.dtype == torch.float16 else _RELATIVE
        found = found.to(wanted.dtype)
        if torch.equal(wanted, found):
            continue
        if node.target in _ORDERING or not wanted.is_floating_point():
            if wanted.dtype != torch.bool and any(_has_nan(operand) for operand in operands.values()):
                continue  # NaN has no rank, and is no integer
            return False
        error = (wanted - found).abs_().nan_to_num_(torch.inf, torch.inf)
        error.masked_fill_((wanted == found) | wanted.isnan(), 0)
        if copied and (error > _COPY * wanted.abs().nan_to_num_(0, 0)).any():
            return False
        error -= _rounding(wanted, relative)
        if error.max() > 0 and (error > _sensitivity(operands, compute, item, wanted)).any():
            return False
    return True


def _rounding(wanted: Tensor, relative: float) -> Tensor:
    """The tolerance of each element, relative to its magnitude plus the mean one without mask values."""
    sizes = wanted.abs().nan_to_num_(0, 0)
    usual = sizes.where(sizes < torch.finfo(torch.float16).max / 8, 0).mean()
    return sizes.add_(usual).mul_(relative).add_(_ABSOLUTE)


def _sensitivity(
    operands: Values, compute: Callable[[dict[fx.Node, Any]], Values | None], item: fx.Node, wanted: Tensor
) -> Tensor:
    """How far each element moves when the operands are perturbed, which allows for cancellation."""
    generator = torch.Generator().manual_seed(0)

    def perturbed(operand: Any) -> Any:
        if not (isinstance(operand, Tensor) and operand.is_floating_point()):
            return operand
        noise = torch.randn(operand.shape, generator=generator, dtype=operand.dtype, device="cpu")
        return operand * (1 + noise * (_ULPS * torch.finfo(torch.float32).eps))

    moves = torch.zeros_like(wanted)
    for _ in range(_TRIALS):
        if answers := compute({source: perturbed(operand) for source, operand in operands.items()}):
            moves = moves.maximum((answers[item] - wanted).abs().nan_to_num(0, 0))
    return moves


def _without_order(node: fx.Node, item: fx.Node, operands: Values, result: Tensor) -> Tensor:
    """Indices become the elements that they pick. An unsorted top k is sorted."""
    place, source = _ORDERING[node.target], operands[node.args[0]]
    dim = node.args[place] if len(node.args) > place else node.kwargs.get("dim", -1)
    if node.target is aten.argsort.default or item.args[1] == 1:
        result = source.gather(dim, result)
    is_sorted = node.args[4] if len(node.args) > 4 else node.kwargs.get("sorted", True)
    return result if is_sorted else result.sort(dim).values


def _has_nan(operand: Any) -> bool:
    return isinstance(operand, Tensor) and bool(operand.isnan().any())
