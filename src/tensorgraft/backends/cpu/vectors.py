"""Vectors of indices, and the loads and stores that they allow: contiguous, broadcast or gathered."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tensorgraft.runtime.cpu.builder import BOOL, I8, I64, Function, Int, Operand, Pointer, Value


@dataclass(frozen=True)
class Ramp:
    """`base + lane * stride`."""

    base: Int
    stride: Int = 1


Index = Int | Ramp  # a `Value` is the same in every lane, unless it is a vector


def is_uniform(index: Index) -> bool:
    return isinstance(index, int) or (isinstance(index, Value) and not index.lanes)


def power_of_two(count: int) -> int:
    """The least that is at least `count`."""
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Lanes:
    """A vector of `width` lanes, which LLVM spreads over registers. Only the first `count` touch memory."""

    f: Function
    width: int
    count: Int

    @classmethod
    def of(cls, f: Function, count: int) -> "Lanes":
        return cls(f, power_of_two(count), count)

    @property
    def is_full(self) -> bool:
        return isinstance(self.count, int) and self.count == self.width

    def mask(self) -> Value:
        if self.is_full:
            return self.f.value(True, BOOL).splat(self.width)
        return self.expanded(Ramp(0)).to("i4") < self.f.value(self.count).to("i4")

    def masked(self, value: Value, fill: Operand) -> Value:
        """The value, with `fill` in the lanes past the count."""
        return value.splat(self.width) if self.is_full else self.f.where(self.mask(), value, fill)

    def expanded(self, index: Index) -> Value:
        if not isinstance(index, Ramp):
            return self.f.value(index)
        numbers = ", ".join(f"i64 {lane}" for lane in range(self.width))
        return Value(self.f, f"<{numbers}>", I64, self.width) * index.stride + index.base

    def add(self, first: Index, second: Index) -> Index:
        if not isinstance(first, Ramp) and not isinstance(second, Ramp):
            return first + second
        if isinstance(first, Ramp) and isinstance(second, Ramp):
            return Ramp(first.base + second.base, first.stride + second.stride)
        ramp, other = (first, second) if isinstance(first, Ramp) else (second, first)
        assert isinstance(ramp, Ramp) and not isinstance(other, Ramp)
        return Ramp(ramp.base + other, ramp.stride) if is_uniform(other) else self.expanded(ramp) + other

    def scaled(self, index: Index, factor: Int, plus: Index = 0) -> Index:
        product = (
            Ramp(index.base * factor, index.stride * factor) if isinstance(index, Ramp) else index * factor
        )
        return self.add(product, plus)

    def divided(self, index: Index, size: Int) -> tuple[Int, Int]:
        """The quotient and the remainder."""
        whole = self.expanded(index) if isinstance(index, Ramp) else index
        return whole // size, whole % size

    def load(self, pointer: Pointer, index: Index = Ramp(0)) -> Value:
        """A scalar, if the index is uniform."""
        if is_uniform(index):
            assert not isinstance(index, Ramp)
            return (pointer + index).load()
        if pointer.dtype == BOOL:
            return self.load(pointer.cast(I8), index).to(BOOL)
        zeros = self.f.value(0, pointer.dtype).splat(self.width)
        if not _is_contiguous(index):
            arguments = self._pointers(pointer, index), "i32 1", self.mask(), zeros
            return self.f.call(
                f"llvm.masked.gather.{zeros.suffix}.v{self.width}p0", arguments, zeros.dtype, self.width
            )
        assert isinstance(index, Ramp)
        if isinstance(self.count, int):
            found = (pointer + index.base).load(self.count)
            return (
                found
                if self.is_full
                else found.shuffled([*range(self.count), *[None] * (self.width - self.count)])
            )
        masked = pointer + index.base, "i32 1", self.mask(), zeros
        return self.f.call(f"llvm.masked.load.{zeros.suffix}.p0", masked, zeros.dtype, self.width)

    def store(self, value: Value, pointer: Pointer, index: Index = Ramp(0)) -> None:
        if pointer.dtype == BOOL:
            value, pointer = value.to(I8), pointer.cast(I8)
        value = value.splat(self.width)
        if not _is_contiguous(index):
            arguments = value, self._pointers(pointer, index), "i32 1", self.mask()
            self.f.call(f"llvm.masked.scatter.{value.suffix}.v{self.width}p0", arguments, None)
            return
        assert isinstance(index, Ramp)
        if isinstance(self.count, int):
            (pointer + index.base).store(value if self.is_full else value.shuffled(range(self.count)))
        else:
            masked = value, pointer + index.base, "i32 1", self.mask()
            self.f.call(f"llvm.masked.store.{value.suffix}.p0", masked, None)

    def _pointers(self, pointer: Pointer, index: Index) -> str:
        offsets = (self.expanded(index) * pointer.dtype.itemsize).splat(self.width)
        return f"<{self.width} x ptr> {self.f.name(f'getelementptr i8, {pointer}, {offsets}')}"


def _is_contiguous(index: Index) -> bool:
    return isinstance(index, Ramp) and isinstance(index.stride, int) and index.stride == 1


Span = tuple[Int, Int]  # a start and an end


def blocks(f: Function, total: Int, width: int, span: Span | None = None) -> Iterator[tuple[Int, Lanes]]:
    """A loop over `total` elements in vectors, and then the tail. `span` picks some of those by number."""
    whole, left = total // width, total % width
    first, end = span or (0, whole + 1)
    if not isinstance(whole, int) or whole:
        for number in f.range(first, f.least(end, whole) if span else whole):
            yield number * width, Lanes(f, width, width)
    if not isinstance(left, int) or left:
        with f.if_((end > whole) & (first <= whole) & (left > 0) if span else left > 0):
            yield whole * width, Lanes.of(f, left) if isinstance(left, int) else Lanes(f, width, left)


def segments(f: Function, span: Span, length: Int) -> Iterator[tuple[Int, Span]]:
    """A loop over the lines of `length` elements that a span meets, with its part of each."""
    first, end = span
    for line in f.range(first // length, (end + length - 1) // length):
        start = line * length
        yield line, (f.most(first - start, 0), f.least(end - start, length))


def unravelled(index: Int, sizes: Sequence[Int]) -> list[Int]:
    """The coordinates of an element of a dense array."""
    places = []
    for size in reversed(sizes[1:]):
        places.append(index % size)
        index = index // size
    return [index, *reversed(places)]


def within(f: Function, place: Int, size: Int) -> Value:
    """Whether `0 <= place < size`."""
    return f.binary("icmp ult", place, size, BOOL)


def either(condition: Value, yes: Pointer, no: Pointer) -> Pointer:
    return Pointer(yes.f, yes.f.name(f"select {condition}, {yes}, {no}"), yes.dtype)
