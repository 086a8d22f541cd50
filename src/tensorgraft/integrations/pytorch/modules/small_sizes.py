"""Guards for free sizes of 0 and 1, which PyTorch specialises and so does not trace.

A trace's guards describe sizes of 2 or more. For each way in which free sizes can be smaller, the trace is
run beside the module. If they agree, the module is traced again with those sizes fixed, and the guards of
that trace say how far the other sizes can go before the module takes another path than in that run.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, product

import sympy
import torch

from tensorgraft.errors import ModelError
from tensorgraft.integrations.pytorch.exporting.regions import (
    PartitionedTrace,
    Tensors,
    as_traced,
    same_random_numbers,
)
from tensorgraft.integrations.pytorch.tracing.sizes import (
    GuardPrinter,
    Sizes,
    evaluate,
    expression,
    resized,
    shape_text,
    traced_sizes,
)
from tensorgraft.integrations.pytorch.tracing.trace import FlatModule, Trace, input_shapes, value
from tensorgraft.runtime.conditions import size_text

_SEPARATE = 4  # with more free sizes than this, those of one size on one axis are small together
_LARGER = 2  # stands for every size from 2


def small_size_conditions(
    partitioned: PartitionedTrace, function: FlatModule, example: Tensors
) -> Iterator[str]:
    """The conditions that apply when a free size is below 2."""
    traced = {name: value(node).shape for name, node in partitioned.inputs.items()}
    places = {
        expression(dim): (name, axis)
        for name, dims in reversed(traced.items())
        for axis, dim in enumerate(dims)
        if expression(dim).is_Symbol
    }
    texts = {symbol: size_text(*place) for symbol, place in places.items()}
    for name, dims in traced.items():
        for dim, text in zip(map(expression, dims), shape_text(name, dims), strict=True):
            if texts.get(dim, text) != text:
                yield f"{text} == {texts[dim]}"

    by_axis, hints = defaultdict(list), traced_sizes(list(traced.values()))
    for symbol, (_, axis) in places.items():
        by_axis[axis, hints[symbol]].append(symbol)
    groups = list(by_axis.values()) if len(places) > _SEPARATE else [[symbol] for symbol in places]
    for group in groups:
        yield from (f"min(2, {texts[a]}) == min(2, {texts[b]})" for a, b in pairwise(group))

    given, options = {name: t.shape for name, t in zip(traced, example, strict=True)}, []
    for group in groups:
        # Kernels are seldom tried on nothing, so the module runs at 0 only if the example shows that it can.
        empty = any(given[name][axis] == 0 for name, axis in (places[symbol] for symbol in group))
        if not empty and not _empties_results(partitioned, group):
            yield f"{texts[group[0]]} > 0"
        options.append((_LARGER, 1, 0) if empty else (_LARGER, 1))
    for choice in product(*options):
        small = {s: size for group, size in zip(groups, choice, strict=True) for s in group if size < _LARGER}
        if small:
            tests = (f"{texts[s]} != {small[s]}" if s in small else f"{texts[s]} < 2" for s, *_ in groups)
            elsewhere = " or ".join(tests)
            own = _conditions_at(small, traced, partitioned, function, example)
            yield from [elsewhere] if own is None else (f"{elsewhere} or ({text})" for text in own)


def _empties_results(partitioned: PartitionedTrace, symbols: Sequence[sympy.Symbol]) -> bool:
    """Whether no result has an element when these sizes are 0, so that none can be wrong."""
    shapes = (map(expression, value(node).shape) for node in partitioned.outputs.values())
    return all(not set(symbols).isdisjoint(shape) for shape in shapes)


def _conditions_at(
    small: Sizes,
    traced: Mapping[str, torch.Size],
    partitioned: PartitionedTrace,
    function: FlatModule,
    example: Tensors,
) -> list[str] | None:
    """The guards on the other sizes when these are small, or None if the module then differs."""
    sizes = traced_sizes(list(traced.values())) | dict(small)
    inputs = [resized(t, evaluate(dims, sizes)) for t, dims in zip(example, traced.values(), strict=True)]
    if not runs_alike(partitioned.trace, function, inputs):
        return None
    free = [
        [axis for axis, dim in enumerate(dims) if expression(dim).free_symbols - small.keys()]
        for dims in traced.values()
    ]
    if not any(free):
        return []
    texts = [
        [size_text(name, axis) if axis in axes else str(size) for axis, size in enumerate(tensor.shape)]
        for name, tensor, axes in zip(traced, inputs, free, strict=True)
    ]
    try:
        shapes = input_shapes(function, inputs, free)
    except ModelError:  # only the sizes of the run are known to be right
        shapes = [tensor.shape for tensor in inputs]
    return [
        text for text in GuardPrinter(shapes, texts).assumptions() if text not in partitioned.conditions.texts
    ]


def runs_alike(traced: Trace, function: FlatModule, inputs: Sequence[torch.Tensor]) -> bool:
    """Whether the trace and the module give the same results for these inputs."""
    device = next((tensor.device for tensor in inputs if tensor.is_cuda), torch.device("cpu"))
    state = {name: tensor.clone() for name, tensor in function.named_buffers()}
    try:
        with same_random_numbers(device), as_traced(device):
            actual = traced.module(*traced.held, *inputs)[len(traced.changes) :]
        with same_random_numbers(device), torch.no_grad():
            expected = torch.func.functional_call(function, state, tuple(tensor.clone() for tensor in inputs))
        return len(expected) == len(actual) and all(map(agree, expected, actual))
    except Exception:  # the model's own code may raise anything
        return False


def agree(expected: object, actual: object) -> bool:
    """Whether two results of a whole model differ only by rounding."""
    if not (isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor)):
        return expected == actual
    if expected.shape != actual.shape:
        return False
    wanted, found = (tensor.to(torch.complex64).nan_to_num(0, 0, 0) for tensor in (expected, actual))
    coarse = expected.itemsize == 2 or expected.is_cuda  # a GPU may round to TF32
    return bool((wanted - found).norm() <= (0.02 if coarse else 1e-4) * wanted.norm())
