"""The numbers, vectors and pointers of a kernel, whose Python operators emit instructions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

F16, F32 = ir.HalfType(), ir.FloatType()
I8, I16, I32, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
DTYPES: dict[Any, np.dtype[Any]] = {
    F16: np.dtype(np.float16),
    F32: np.dtype(np.float32),
    I8: np.dtype(np.uint8),
    I16: np.dtype(np.int16),
    I32: np.dtype(np.int32),
    I64: np.dtype(np.int64),
}
BYTES = {element: dtype.itemsize for element, dtype in DTYPES.items()}


def _of_width(element: Any, width: int | None) -> Any:
    return ir.VectorType(element, width) if width else element


class Value:
    """An LLVM scalar or vector, whose Python operators emit instructions.

    Integers are signed. If the left operand is a vector, a Python number or a scalar on the right is splatted to match.
    """

    def __init__(self, builder: Any, raw: Any) -> None:
        self.builder, self.raw = builder, raw
        vector = isinstance(raw.type, ir.VectorType)
        self.width: int | None = raw.type.count if vector else None
        self.element = raw.type.element if vector else raw.type

    def __add__(self, other: "Value | float") -> "Value":
        return self._binary(other, "add", "fadd")

    def __sub__(self, other: "Value | float") -> "Value":
        return self._binary(other, "sub", "fsub")

    def __mul__(self, other: "Value | float") -> "Value":
        return self._binary(other, "mul", "fmul")

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._binary(other, "fdiv", "fdiv")

    def __floordiv__(self, other: "Value | int") -> "Value":
        """Emit an unsigned division. Neither operand may be negative, here or in `%`."""
        return self._binary(other, "udiv")

    def __mod__(self, other: "Value | int") -> "Value":
        return self._binary(other, "urem")

    def __lshift__(self, other: int) -> "Value":
        return self._binary(other, "shl")

    def __rshift__(self, other: int) -> "Value":
        """Emit a logical right shift, which shifts in zeros."""
        return self._binary(other, "lshr")

    def signed_shift(self, bits: int) -> "Value":
        """Emit an arithmetic right shift, which keeps the sign."""
        return self._binary(bits, "ashr")

    def __and__(self, other: "Value | int") -> "Value":
        return self._binary(other, "and_")

    def __or__(self, other: "Value | int") -> "Value":
        return self._binary(other, "or_")

    def __xor__(self, other: "Value | int") -> "Value":
        return self._binary(other, "xor")

    def __lt__(self, other: "Value | float") -> "Value":
        return self._compare("<", other)

    def __le__(self, other: "Value | float") -> "Value":
        return self._compare("<=", other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self._compare(">", other)

    def __ge__(self, other: "Value | float") -> "Value":
        return self._compare(">=", other)

    def __bool__(self) -> bool:
        raise TypeError("This value is known only when the kernel runs. Use code.when or select.")

    def equals(self, other: "Value | float") -> "Value":
        return self._compare("==", other)

    def any(self) -> "Value":
        """Return whether any lane of this comparison's result is true."""
        return self._new(
            self.builder.icmp_unsigned("!=", self.builder.bitcast(self.raw, kind := ir.IntType(self.width)), kind(0))
        )

    def select(self, yes: "Value", no: "Value | float") -> "Value":
        return self._new(self.builder.select(self.raw, yes.raw, yes.like(no).raw))

    def at_least(self, floor: "Value | float") -> "Value":
        """Return the greater of this value and `floor`. If this value is NaN it stays NaN, here and in `at_most`."""
        return (self < floor).select(self.like(floor), self)

    def at_most(self, ceiling: "Value | float") -> "Value":
        return (self > ceiling).select(self.like(ceiling), self)

    def ceil_div(self, divisor: "Value | int") -> "Value":
        return (self + divisor - 1) // divisor

    def like(self, other: "Value | float") -> "Value":
        """Return `other` in this value's shape: a Python number becomes a constant, and a scalar is splatted."""
        if not isinstance(other, Value):
            return self._new(ir.Constant(self.raw.type, [other] * self.width if self.width else other))
        return other.splat(self.width) if self.width and not other.width else other

    def splat(self, width: int) -> "Value":
        empty = ir.Constant(ir.VectorType(self.element, width), ir.Undefined)
        return self._new(self.builder.insert_element(empty, self.raw, I32(0))).shuffle([0] * width)

    def shuffle(self, indices: Sequence[int], then: "Value | None" = None) -> "Value":
        """Return a vector of the lanes at `indices`. Indices past this vector's last lane select from `then`."""
        mask = ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
        return self._new(self.builder.shuffle_vector(self.raw, (self if then is None else then).raw, mask))

    def lane(self, index: int) -> "Value":
        return self._new(self.builder.extract_element(self.raw, I32(index)))

    def halves(self) -> tuple["Value", "Value"]:
        half = (self.width or 0) // 2
        return self.shuffle(range(half)), self.shuffle(range(half, 2 * half))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce the lanes to a scalar in a fixed order, by repeatedly combining the two halves of the vector."""
        width = self.width or 0
        if width == 1:
            return self.lane(0)
        folded = combine(*self.halves()).reduce(combine)
        return combine(folded, self.lane(width - 1)) if width % 2 else folded

    def sum(self) -> "Value":
        return self.reduce(Value.__add__)

    def to(self, element: Any) -> "Value":
        """Convert to another element type. A float is truncated towards zero, and a wider integer is zero-extended."""
        if element == self.element:
            return self
        if isinstance(self.element, ir.IntType):
            resize = "zext" if BYTES[element] > BYTES[self.element] else "trunc"
            name = "sitofp" if element == F32 else resize
        else:
            name = "fpext" if element == F32 else "fptrunc" if element == F16 else "fptosi"
        return self._new(getattr(self.builder, name)(self.raw, _of_width(element, self.width)))

    def sign_extend(self, element: Any) -> "Value":
        return self._new(self.builder.sext(self.raw, _of_width(element, self.width)))

    def bitcast(self, element: Any) -> "Value":
        """Reinterpret the bits as another element type. A vector keeps its size, so a smaller type has more lanes."""
        width = self.width and self.width * BYTES[self.element] // BYTES[element]
        return self._new(self.builder.bitcast(self.raw, _of_width(element, width)))

    def pointer(self, element: Any = F32) -> "Pointer":
        return Pointer(self, element)

    def _new(self, raw: Any) -> "Value":
        return Value(self.builder, raw)

    def _binary(self, other: "Value | float", for_integers: str, for_floats: str = "") -> "Value":
        instruction = getattr(self.builder, for_floats if self.element == F32 else for_integers)
        return self._new(instruction(self.raw, self.like(other).raw))

    def _compare(self, operator: str, other: "Value | float") -> "Value":
        compare = self.builder.fcmp_ordered if self.element == F32 else self.builder.icmp_signed
        return self._new(compare(operator, self.raw, self.like(other).raw))


@dataclass(frozen=True, slots=True)
class Pointer:
    """A typed address in a kernel. Offsets count elements, not bytes, and nothing checks bounds."""

    address: Value
    element: Any

    def __add__(self, offset: Value | int) -> "Pointer":
        return Pointer(self.address + offset * BYTES[self.element], self.element)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        """Store `value` at `offset`. A vector fills as many elements as it has lanes."""
        builder = self.address.builder
        builder.store(value.raw, (self + offset).raw(), align=BYTES[self.element])

    def stream(self, value: Value) -> None:
        """Emit a non-temporal store, which writes memory without reading it into the cache first.

        `value` must fill whole cache lines, and the address must be aligned to one.
        """
        builder = self.address.builder
        builder.store(value.raw, self.raw(), align=64).set_metadata(
            "nontemporal", builder.module.add_metadata([I32(1)])
        )

    def load(self, width: int | None = None) -> Value:
        builder = self.address.builder
        return Value(builder, builder.load(self.raw(), align=BYTES[self.element], typ=_of_width(self.element, width)))

    def cast(self, element: Any) -> "Pointer":
        return Pointer(self.address, element)

    def is_set(self) -> Value:
        """Return whether the pointer is not null, that is, whether Python passed an array and not None."""
        return self.address > 0

    def raw(self) -> Any:
        return self.address.builder.inttoptr(self.address.raw, ir.PointerType())
