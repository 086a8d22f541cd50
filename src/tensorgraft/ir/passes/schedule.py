"""The order in which layers run."""

from collections.abc import Mapping, Sequence

from tensorgraft.ir.expression import loads
from tensorgraft.ir.layer import Conv, Layer


def schedule(writer: Mapping[str, Layer], outputs: Sequence[str]) -> tuple[Layer, ...]:
    """The layers that the outputs need, depth first, so that a layer tends to follow the one it reads."""
    order: dict[str, Layer] = {}
    pending = [(name, False) for name in reversed(outputs)]
    while pending:
        name, ready = pending.pop()
        if ready:
            order[name] = writer[name]
        elif name in writer and name not in order:
            pending.append((name, True))
            pending += [(earlier, False) for earlier in reversed(_predecessors(writer[name], writer))]
    return tuple(order.values())


def _predecessors(layer: Layer, writer: Mapping[str, Layer]) -> tuple[str, ...]:
    if isinstance(layer, Conv) and (shortcuts := loads(layer.epilogue)):
        previous = writer.get(layer.input)
        if isinstance(previous, Conv) and not loads(previous.epilogue):
            # Shortcuts go before both convolutions, as a backend can chain those that are side by side.
            return previous.input, *shortcuts, layer.input
    return layer.reads
