"""Writing a function in LLVM IR with Python's operators. Python's own numbers are folded as it is written."""

import hashlib
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

DType = np.dtype[Any]
BOOL, I8, I16, I32, I64, F16, F32, F64 = map(np.dtype, ("?", "i1", "i2", "i4", "i8", "f2", "f4", "f8"))
BF16 = np.dtype(ml_dtypes.bfloat16)  # held as its bits

_FLOATS = {F16: "half", F32: "float", F64: "double"}
_NAME = "@.this"
_Code = list["str | _Code"]


def spelled(dtype: DType, lanes: int = 0) -> str:
    """LLVM's name for a scalar, or for a vector of so many lanes."""
    scalar = "i1" if dtype == BOOL else _FLOATS.get(dtype) or f"i{8 * dtype.itemsize}"
    return f"<{lanes} x {scalar}>" if lanes else scalar


def _arithmetic(signed: str, real: str, *, mirrored: bool = False) -> Callable[["Value", "Operand"], "Value"]:
    def method(own: "Value", other: "Operand") -> "Value":
        if not isinstance(other, Value | int | float):
            return NotImplemented
        neutral = {"add": 0, "mul": 1, "sub": None if mirrored else 0, "udiv": None if mirrored else 1}
        if not own.is_float and not isinstance(other, Value) and other == neutral.get(signed):
            return own
        left, right = (other, own) if mirrored else (own, other)
        if signed in ("udiv", "urem") and not own.is_float and isinstance(right, Value):
            right = own.f.intrinsic("umax", right, 1)  # a free size may be 0, and x86 would trap
        return own.f.binary(real if own.is_float else signed, left, right)

    return method


def _comparison(real: str, integer: str) -> Callable[["Value", "Operand"], "Value"]:
    def method(own: "Value", other: "Operand") -> "Value":
        sign = "" if integer == "eq" else "s" if own.dtype.kind == "i" else "u"
        return own.f.binary(f"fcmp {real}" if own.is_float else f"icmp {sign}{integer}", own, other, BOOL)

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, or a vector. `//` and `%` are for numbers that are not negative; `>>` shifts zeros in."""

    f: "Function"
    text: str
    dtype: DType
    lanes: int = 0

    __array_ufunc__ = None
    __add__, __radd__ = _arithmetic("add", "fadd"), _arithmetic("add", "fadd", mirrored=True)
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", mirrored=True)
    __mul__, __rmul__ = _arithmetic("mul", "fmul"), _arithmetic("mul", "fmul", mirrored=True)
    __truediv__, __rtruediv__ = _arithmetic("sdiv", "fdiv"), _arithmetic("sdiv", "fdiv", mirrored=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv", ""), _arithmetic("udiv", "", mirrored=True)
    __mod__, __rmod__ = _arithmetic("urem", "frem"), _arithmetic("urem", "frem", mirrored=True)
    __and__, __or__, __xor__ = _arithmetic("and", ""), _arithmetic("or", ""), _arithmetic("xor", "")
    __rand__, __lshift__, __rshift__ = __and__, _arithmetic("shl", ""), _arithmetic("lshr", "")
    __lt__, __le__ = _comparison("olt", "lt"), _comparison("ole", "le")
    __gt__, __ge__ = _comparison("ogt", "gt"), _comparison("oge", "ge")
    equals = _comparison("oeq", "eq")

    def __neg__(self) -> "Value":
        return self.f.emit(f"fneg {self}", self.dtype, self.lanes) if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the code runs")

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def type(self) -> str:
        return spelled(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def suffix(self) -> str:
        """Its type, as the name of an overloaded intrinsic has it."""
        scalar = f"f{8 * self.dtype.itemsize}" if self.is_float else spelled(self.dtype)
        return f"v{self.lanes}{scalar}" if self.lanes else scalar

    def to(self, dtype: DTypeLike) -> "Value":
        """Converted as NumPy does. A float beyond an integer's range gives some integer."""
        old, new = self.dtype, np.dtype(dtype)
        if old == new:
            return self
        if old == BF16:
            return (self.bits(np.uint16).to(I32) << 16).bits(F32).to(new)
        if new == BF16:
            real = self.to(F32)
            bits = real.bits(I32)
            rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            return self.f.where(real.equals(real), rounded, 0x7FC0).to(I16).bits(BF16)
        if new == BOOL:
            return ~self.equals(0)
        if F16 in (old, new) and F32 not in (old, new):  # only that conversion is an instruction
            return self.to(F32).to(new)
        if spelled(old) == spelled(new):
            return Value(self.f, self.text, new, self.lanes)
        widens = old == BOOL or new.itemsize > old.itemsize
        if self.is_float and new not in _FLOATS:
            whole = self._cast("fptoui" if new == np.uint64 else "fptosi", I32 if new.itemsize < 4 else I64)
            return self.f.emit(f"freeze {whole}", whole.dtype, self.lanes).to(new)
        if self.is_float:
            return self._cast("fpext" if widens else "fptrunc", new)
        if new in _FLOATS:
            whole = self.to(I32) if old.itemsize < 4 else self
            return whole._cast("sitofp" if whole.dtype.kind == "i" else "uitofp", new)
        return self._cast(("sext" if old.kind == "i" else "zext") if widens else "trunc", new)

    def bits(self, dtype: DTypeLike) -> "Value":
        """The same bits, as another type. A vector's lanes change in number with their size."""
        new = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // new.itemsize
        return self.f.emit(f"bitcast {self} to {spelled(new, lanes)}", new, lanes)

    def splat(self, lanes: int) -> "Value":
        if self.lanes or not lanes:
            return self
        if not self.text.startswith("%"):
            return Value(self.f, f"splat ({self})", self.dtype, lanes)
        one = self.f.emit(f"insertelement {spelled(self.dtype, 1)} poison, {self}, i32 0", self.dtype, 1)
        return one.shuffled([0] * lanes)

    def shuffled(self, places: Sequence[int | None], other: "Value | None" = None) -> "Value":
        """Lanes of this vector and then the other, by number. None leaves a lane undefined."""
        mask = ", ".join(f"i32 {'poison' if place is None else place}" for place in places)
        second = f"{self.type} poison" if other is None else other
        return self.f.emit(
            f"shufflevector {self}, {second}, <{len(places)} x i32> <{mask}>", self.dtype, len(places)
        )

    def frozen(self) -> "Value":
        """The same value, which LLVM can neither merge with what uses it nor compute again there."""
        return self.f.emit(f"freeze {self}", self.dtype, self.lanes)

    def _cast(self, instruction: str, dtype: DType) -> "Value":
        return self.f.emit(f"{instruction} {self} to {spelled(dtype, self.lanes)}", dtype, self.lanes)


Int = int | Value
Operand = int | float | Value


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address of elements of one type, at any alignment. Adding to it counts in elements."""

    f: "Function"
    text: str
    dtype: DType

    def __add__(self, elements: Int) -> "Pointer":
        if isinstance(elements, int) and not elements:
            return self
        offset = self.f.value(elements)
        name = self.f.name(f"getelementptr {spelled(self._stored)}, ptr {self.text}, {offset}")
        return Pointer(self.f, name, self.dtype)

    def __str__(self) -> str:
        return f"ptr {self.text}"

    @property
    def _stored(self) -> DType:
        return I8 if self.dtype == BOOL else self.dtype

    def pinned(self) -> "Pointer":
        """The same address, whose computation LLVM cannot sink into the loops that use it."""
        return Pointer(self.f, self.f.name(f"freeze {self}"), self.dtype)

    def cast(self, dtype: DTypeLike) -> "Pointer":
        return Pointer(self.f, self.text, np.dtype(dtype))

    def load(self, lanes: int = 0) -> Value:
        held = self.f.emit(f"load {spelled(self._stored, lanes)}, {self}, align 1", self._stored, lanes)
        return held.to(self.dtype)

    def store(self, value: Operand) -> None:
        self.f.line(f"store {self.f.value(value, self.dtype).to(self._stored)}, {self}, align 1")

    def address(self) -> Value:
        return self.f.emit(f"ptrtoint {self} to i64", I64)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._f, self._like = initial.f, initial
        self._slot = self._f.slot(initial).text
        self.value = initial

    @property
    def value(self) -> Value:
        return self._f.emit(f"load {self._like.type}, ptr {self._slot}", self._like.dtype, self._like.lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._f.line(f"store {new.splat(self._like.lanes)}, ptr {self._slot}")


class Function:
    """A function of 64-bit integers that returns nothing."""

    def __init__(self, parameters: int) -> None:
        self.parameters = [Value(self, f"%p{index}", I64) for index in range(parameters)]
        self._entry: _Code = []
        self._body: _Code = []
        self._code = self._body  # where instructions go
        self._preheaders: list[_Code] = []
        self._declarations: dict[str, None] = {}
        self._count = 0

    def source(self, prefix: str) -> tuple[str, str]:
        """A name that stands for its code, and a module that defines it."""

        def flat(code: _Code) -> Iterator[str]:
            for item in code:
                yield from [item] if isinstance(item, str) else flat(item)

        head = f'define void {_NAME}({", ".join(map(str, self.parameters))}) nounwind "no-builtins" {{'
        text = "\n".join([*self._declarations, head, *flat([self._entry, self._body]), "ret void", "}"])
        name = f"{prefix}_{hashlib.sha256(text.encode()).hexdigest()[:20]}"
        return name, text.replace(_NAME, f"@{name}")

    # Instructions

    def line(self, text: str) -> None:
        self._code.append(text)

    def name(self, instruction: str) -> str:
        self._count += 1
        self._code.append(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def emit(self, instruction: str, dtype: DType, lanes: int = 0) -> Value:
        return Value(self, self.name(instruction), dtype, lanes)

    def value(self, operand: Operand, dtype: DType = I64) -> Value:
        """A value as it is, or a number as a constant of this type."""
        if isinstance(operand, Value):
            return operand
        if dtype in _FLOATS:
            return Value(self, "0x" + struct.pack(">d", dtype.type(operand)).hex(), dtype)
        if dtype == BOOL:
            return Value(self, "true" if operand else "false", dtype)
        half = 1 << (8 * dtype.itemsize - 1)
        return Value(self, str((int(operand) + half) % (2 * half) - half), dtype)

    def alike(self, *operands: Operand) -> list[Value]:
        """Numbers in the type of the values among them, and scalars in the lanes of the vectors."""
        values = [operand for operand in operands if isinstance(operand, Value)]
        dtype, lanes = values[0].dtype if values else I64, max((x.lanes for x in values), default=0)
        return [self.value(operand, dtype).splat(lanes) for operand in operands]

    def binary(self, instruction: str, left: Operand, right: Operand, dtype: DType | None = None) -> Value:
        a, b = self.alike(left, right)
        return self.emit(f"{instruction} {a}, {b.text}", a.dtype if dtype is None else dtype, a.lanes)

    def where(self, condition: Value | bool, yes: Operand, no: Operand) -> Value:
        a, b = self.alike(yes, no)
        if isinstance(condition, bool):
            return a if condition else b
        a, b = a.splat(condition.lanes), b.splat(condition.lanes)
        return self.emit(f"select {condition}, {a}, {b}", a.dtype, a.lanes)

    def pointer(self, address: Value, dtype: DTypeLike) -> Pointer:
        return Pointer(self, self.name(f"inttoptr {address} to ptr"), np.dtype(dtype))

    def slot(self, like: Value) -> Pointer:
        """Room on the stack for such a value."""
        with self.at_entry():
            return Pointer(self, self.name(f"alloca {like.type}"), like.dtype)

    def call(self, function: str, arguments: Sequence[object], dtype: DType | None, lanes: int = 0) -> Value:
        """A call of an intrinsic or of the C library. Each argument prints as a type and a value."""
        returns, texts = "void" if dtype is None else spelled(dtype, lanes), list(map(str, arguments))
        types = (text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in texts)
        self._declarations[f"declare {returns} @{function}({', '.join(types)})"] = None
        instruction = f"call {returns} @{function}({', '.join(texts)})"
        if dtype is not None:
            return self.emit(instruction, dtype, lanes)
        self.line(instruction)
        return self.value(0)

    def intrinsic(self, name: str, *operands: Operand) -> Value:
        """One whose operands and result have one type, such as fma."""
        values = self.alike(*operands)
        return self.call(f"llvm.{name}.{values[0].suffix}", values, values[0].dtype, values[0].lanes)

    def reduce(self, name: str, vector: Value) -> Value:
        return self.call(f"llvm.vector.reduce.{name}.{vector.suffix}", [vector], vector.dtype)

    def least(self, first: Int, second: Int) -> Int:
        both = isinstance(first, int) and isinstance(second, int)
        return min(first, second) if both else self.intrinsic("smin", first, second).frozen()

    def most(self, first: Int, second: Int) -> Int:
        both = isinstance(first, int) and isinstance(second, int)
        return max(first, second) if both else self.intrinsic("smax", first, second).frozen()

    # Control flow. The body of a `for` over one of these generators is written once, and runs many times.

    def range(self, start: Int, stop: Int, step: Int = 1) -> Iterator[Int]:
        """As `range`, for a positive step."""
        if (
            isinstance(start, int)
            and isinstance(stop, int)
            and isinstance(step, int)
            and start + step >= stop
        ):
            self._code.append(preheader := _Code())
            self._preheaders.append(preheader)
            yield from range(start, stop, step)
            self._preheaders.pop()
            return
        index = Variable(self.value(start))
        for _ in self.while_(lambda: index.value < stop):
            yield (current := index.value)
            index.value = current + step

    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        with self.if_(condition()):
            self._code.append(preheader := _Code())
            self._preheaders.append(preheader)
            body, after = self._label(), self._label()
            self._code += f"br label %{body}", f"{body}:"
            yield
            self.line(f"br {condition()}, label %{body}, label %{after}")
            self.line(f"{after}:")
            self._preheaders.pop()

    @contextmanager
    def if_(self, condition: Value | bool) -> Iterator[None]:
        body, after = self._label(), self._label()
        self._code += f"br {self.value(condition, BOOL)}, label %{body}, label %{after}", f"{body}:"
        yield
        self._code += f"br label %{after}", f"{after}:"

    def branches(self, condition: Value | bool) -> Iterator[bool]:
        """Yields True for the code that runs if the condition holds, and False for the other."""
        if isinstance(condition, bool):
            yield condition
            return
        yes, no, after = self._label(), self._label(), self._label()
        self.line(f"br {condition}, label %{yes}, label %{no}")
        for label in (yes, no):
            self.line(f"{label}:")
            yield label == yes
            self.line(f"br label %{after}")
        self.line(f"{after}:")

    def at_entry(self) -> Any:
        return self._writing(self._entry)

    def before_loop(self) -> Any:
        """Write in the preheader of the innermost loop."""
        return self._writing(self._preheaders[-1])

    @contextmanager
    def _writing(self, code: _Code) -> Iterator[None]:
        previous, self._code = self._code, code
        yield
        self._code = previous

    def _label(self) -> str:
        self._count += 1
        return f"b{self._count}"
