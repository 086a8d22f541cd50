"""Rearranging lanes, in the patterns that are one instruction on every instruction set."""

from collections.abc import Sequence

from tensorgraft.runtime.cpu.builder import F32, Value

_SEGMENT_BYTES = 16  # x86 zips within these


def padded(vector: Value, lanes: int) -> Value:
    """Its first `lanes`, which are undefined past its end."""
    if vector.lanes == lanes:
        return vector
    return vector.shuffled([lane if lane < vector.lanes else None for lane in range(lanes)])


def joined(vectors: Sequence[Value], lanes: int) -> Value:
    """Vectors of one size end to end, `padded` to so many lanes."""
    if len(vectors) == 1:
        return padded(vectors[0], lanes)
    half = (len(vectors) + 1) // 2
    size = half * vectors[0].lanes
    return padded(joined(vectors[:half], size).shuffled(range(2 * size), joined(vectors[half:], size)), lanes)


def registers(vector: Value, lanes: int) -> list[Value]:
    """The reverse of `joined`."""
    return [vector.shuffled(range(start, start + lanes)) for start in range(0, vector.lanes, lanes)]


def zipped(first: Value, second: Value, run: int, half: int) -> Value:
    """Runs of `run` lanes from each in turn, out of the low or the high half of each 128 bits."""
    size = _SEGMENT_BYTES // first.dtype.itemsize
    starts = range(half * size // 2, (half + 1) * size // 2, run)
    segment = [start + side + lane for start in starts for side in (0, first.lanes) for lane in range(run)]
    return first.shuffled([base + lane for base in range(0, first.lanes, size) for lane in segment], second)


def for_interleaving(register: Value) -> Value:
    """Its lanes in the order that `interleaved` undoes."""
    depth = 4 // register.dtype.itemsize
    fours = _fenced(register).bits(f"i{4 * register.dtype.itemsize}")
    part = fours.lanes // depth
    order = [number * part + segment for segment in range(part) for number in range(depth)]
    return _fenced(fours.shuffled(order)).bits(register.dtype)


def interleaved(registers: Sequence[Value]) -> list[Value]:
    """A 32-bit word for each lane, which holds that lane of each register. They come `for_interleaving`."""
    if len(registers) == 1:
        return list(registers)
    half = len(registers) // 2
    pairs = zip(interleaved(registers[:half]), interleaved(registers[half:]), strict=True)
    return [_fenced(zipped(low, high, half, side)) for low, high in pairs for side in (0, 1)]


def _fenced(register: Value) -> Value:
    """LLVM merges a chain of shuffles into slower ones, and LLVM 22 can loop for ever as it tries."""
    return register.f.intrinsic("arithmetic.fence", register.bits(F32)).bits(register.dtype)
