"""The input shapes for which a compiled module computes what the module does."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, groupby

import sympy
import torch

from tensorgraft.pytorch.graft import Division, Tensors, as_traced, same_random_numbers
from tensorgraft.pytorch.sizes import Sizes, evaluate, expression
from tensorgraft.pytorch.trace import Function, Trace, value
from tensorgraft.runtime.inputs import Shape
from tensorgraft.runtime.variant import ENDLESS, Gap, Spec, SpecWithGaps

_SEPARATE = 4  # with more free sizes than this, those on one axis are set to 1 together
_SCANNED = 512  # every size is tried up to this, or up to the largest declared
_PROBED = 32768  # and then only the first of a run of refusals that reaches this is found


class Domain:
    """A trace's guards describe sizes of 2 or more. It is run beside the module for sizes of 1."""

    def __init__(
        self, division: Division, function: Function, example: Tensors, largest: Mapping[str, Shape]
    ) -> None:
        self._division, self._largest = division, largest
        self._traced = [value(node).shape for node in division.inputs.values()]
        self._usual = {symbol: max(size, 2) for symbol, _, size in self._free([t.shape for t in example])}
        by_axis = self._groups(lambda axis, size: axis)
        units = by_axis if len(self._usual) > _SEPARATE else [[symbol] for symbol in self._usual]
        choices = (choice for n in range(1, len(units) + 1) for choice in combinations(units, n))
        self._may_be_one = {frozenset[sympy.Symbol]()}
        for ones in (frozenset().union(*choice) for choice in choices):
            if runs_alike(division.trace, function, list(map(_resized, example, self._shapes(ones, 1)))):
                self._may_be_one.add(ones)

    def holds(self, shapes: Sequence[Shape]) -> bool:
        ones = frozenset(symbol for symbol, _, size in self._free(shapes) if size == 1)
        return self._division.holds(shapes) and ones in self._may_be_one

    def with_gaps(self, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
        """The inputs of a saved engine, which has no guards. Each size is varied with the rest as usual."""
        declared = [size for shape in self._largest.values() for size in shape]
        refused: dict[sympy.Expr, list[tuple[int, int]]] = {}
        for group in self._groups(lambda axis, size: (axis, size)):
            refused |= dict.fromkeys(group, _runs(partial(self._refuses, group), max([_SCANNED, *declared])))
        gaps = (
            tuple(
                Gap(axis, *run) for axis, dim in enumerate(dims) for run in refused.get(expression(dim), ())
            )
            for dims in self._traced
        )
        pairs = zip(inputs, gaps, strict=True)
        return tuple(SpecWithGaps(s.name, s.shape, s.dtype, own) if own else s for s, own in pairs)

    def _refuses(self, symbols: Collection[sympy.Symbol], size: int) -> bool:
        return not self.holds(self._shapes(symbols, size))

    def _shapes(self, symbols: Collection[sympy.Symbol], size: int) -> list[Shape]:
        sizes: Sizes = self._usual | dict.fromkeys(symbols, size)
        return [evaluate(dims, sizes) for dims in self._traced]

    def _free(self, shapes: Sequence[Sequence[int]]) -> Iterator[tuple[sympy.Symbol, int, int]]:
        """Each free size with its symbol and axis."""
        for dims, shape in zip(self._traced, shapes, strict=True):
            for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
                if expression(dim).is_Symbol:
                    yield expression(dim), axis, size

    def _groups(self, key: Callable[[int, int], object]) -> list[list[sympy.Symbol]]:
        keys = {symbol: key(axis, size) for symbol, axis, size in self._free(self._shapes((), 0))}
        groups = defaultdict(list)
        for symbol, own in keys.items():
            groups[own].append(symbol)
        return list(groups.values())


def runs_alike(traced: Trace, function: Function, inputs: Sequence[torch.Tensor]) -> bool:
    """A trace takes it for granted that a free size is not 1, so only a run can tell."""
    device = next((tensor.device for tensor in inputs if tensor.is_cuda), torch.device("cpu"))
    state = {name: tensor.clone() for name, tensor in function.named_buffers()}
    try:
        with same_random_numbers(device), as_traced(device):
            actual = traced.module(*traced.held, *inputs)[len(traced.changes) :]
        with same_random_numbers(device), torch.no_grad():
            expected = torch.func.functional_call(function, state, tuple(tensor.clone() for tensor in inputs))
        return len(expected) == len(actual) and all(map(_agree, expected, actual))
    except Exception:  # the model's own code may raise anything
        return False


def _agree(expected: object, actual: object) -> bool:
    if not (isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor)):
        return expected == actual
    if expected.shape != actual.shape:
        return False
    wanted, found = (tensor.to(torch.complex64).nan_to_num(0, 0, 0) for tensor in (expected, actual))
    coarse = expected.itemsize == 2 or expected.is_cuda  # a GPU may round to TF32
    return bool((wanted - found).norm() <= (0.02 if coarse else 1e-4) * wanted.norm())


def _resized(tensor: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Cut short or repeated. Where it is empty, zeros."""
    if not tensor.numel():
        return tensor.new_zeros(shape)
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor


def _runs(refuses: Callable[[int], bool], scanned: int) -> list[tuple[int, int]]:
    """The first and last of each run of refused sizes."""
    groups = (list(sizes) for refused, sizes in groupby(range(1, scanned + 1), refuses) if refused)
    runs = [(sizes[0], sizes[-1]) for sizes in groups]
    beyond = range(scanned + 1, _PROBED + 1)
    if beyond and refuses(beyond[-1]):
        first = beyond[bisect_left(beyond, True, key=refuses)]
        runs.append((runs.pop()[0] if runs and runs[-1][1] == first - 1 else first, ENDLESS))
    return runs
