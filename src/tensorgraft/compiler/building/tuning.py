"""The sizes at which a build chooses its tactics. A call takes those of the point with about as much work."""

from tensorgraft.compiler.building.options import Options
from tensorgraft.graph.symbols import SymbolicInputs
from tensorgraft.shapes.dim import BATCH, Symbol, Values, evaluate, symbols_of
from tensorgraft.shapes.guards import simplified

_TYPICAL_LENGTH = 128  # an example is often a few words
_HALVINGS, _DOUBLINGS = 5, 4  # of the work, by sizes other than the batch


def tuning_points(inputs: SymbolicInputs, options: Options) -> list[Values]:
    """The batches between the smallest and the largest, and smaller or larger other sizes beyond those."""
    free = list(filter(_is_independent, inputs.free))
    others = [symbol for symbol in free if symbol.name != BATCH]
    batches = _ladder(*options.batches) if any(symbol.name == BATCH for symbol in inputs.free) else [1]
    if not options.tune_range:
        return [{**inputs.scope.usual, BATCH: options.batches[1]}]
    base = 1.0
    if len(others) == 1 and not options.ranges:
        base = max(_TYPICAL_LENGTH / max(others[0].usual, 1), 1)

    def point(batch: int, doublings: int) -> Values | None:
        return _allowed(inputs, others, batch, base * 2 ** (doublings / max(len(others), 1)))

    points = [point(batch, 0) or {**inputs.scope.usual, BATCH: batch} for batch in batches]
    smaller = [point(batches[0], -step) for step in range(1, _HALVINGS + 1)]
    covered = (batches[-1] // max(options.batches[1], 1)).bit_length()  # a larger batch is as much more work
    larger = [point(batches[-1], step) for step in range(1, _DOUBLINGS + 2 - covered)]
    return [*filter(None, smaller + larger), *points] if others else points


def _is_independent(symbol: Symbol) -> bool:
    """Whether no guard derives it from other symbols."""
    return symbols_of(simplified(symbol.dim)) == {symbol}


def _ladder(smallest: int, usual: int, largest: int) -> list[int]:
    """The three batch sizes, and the powers of two between them."""
    powers = (1 << n for n in range(largest.bit_length()))
    return sorted({max(size, 1) for size in (smallest, usual, largest, *powers) if size >= smallest})


def _allowed(inputs: SymbolicInputs, others: list[Symbol], batch: int, factor: float) -> Values | None:
    """Sizes near `factor` times the example's that the guards allow, since kernels are run on them."""
    served = inputs.served()
    for step in (1, 2, 4, 8, 16, 32, 64, 128):
        sizes = {**inputs.scope.usual, BATCH: batch}
        for symbol in others:
            wanted = min(max(round(max(symbol.usual, 1) * factor), symbol.low, 1), symbol.high)
            sizes[symbol.name] += round((wanted - symbol.usual) / step) * step
        derived = (symbol for symbol in inputs.free if symbol not in others)
        sizes |= {symbol.name: evaluate(simplified(symbol.dim), sizes) for symbol in derived}
        shapes = {name: [evaluate(dim, sizes) for dim in shape] for name, shape in inputs.shapes.items()}
        if served.misfit(shapes) is None:
            return sizes
    return None
