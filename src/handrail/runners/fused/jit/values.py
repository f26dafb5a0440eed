"""Scalars, vectors and pointers whose operators emit instructions.

No instruction carries a fast-math flag: sums happen in the order written, which is what makes results repeatable.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

F16, F32 = ir.HalfType(), ir.FloatType()
I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_BYTES = {F16: 2, I16: 2, F32: 4, I32: 4, I64: 8}


def _of_width(element: Any, width: int | None) -> Any:
    return ir.VectorType(element, width) if width else element


class Value:
    """Integers are signed. A Python number or a scalar is spread over the lanes of a vector that it meets."""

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
        """Neither side may be negative, here or in `%`."""
        return self._binary(other, "udiv")

    def __mod__(self, other: "Value | int") -> "Value":
        return self._binary(other, "urem")

    def __lshift__(self, other: int) -> "Value":
        return self._binary(other, "shl")

    def __rshift__(self, other: int) -> "Value":
        """Shifts zeros in."""
        return self._binary(other, "lshr")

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
        """Whether a comparison holds in any lane."""
        return self._new(
            self.builder.icmp_unsigned("!=", self.builder.bitcast(self.raw, kind := ir.IntType(self.width)), kind(0))
        )

    def select(self, yes: "Value", no: "Value | float") -> "Value":
        return self._new(self.builder.select(self.raw, yes.raw, yes.like(no).raw))

    def at_least(self, floor: "Value | float") -> "Value":
        """A NaN stays a NaN, here and in `at_most`."""
        return (self < floor).select(self.like(floor), self)

    def at_most(self, ceiling: "Value | float") -> "Value":
        return (self > ceiling).select(self.like(ceiling), self)

    def ceil_div(self, divisor: "Value | int") -> "Value":
        return (self + divisor - 1) // divisor

    def like(self, other: "Value | float") -> "Value":
        """`other` in this value's type."""
        if not isinstance(other, Value):
            return self._new(ir.Constant(self.raw.type, [other] * self.width if self.width else other))
        return other.spread(self.width) if self.width and not other.width else other

    def spread(self, width: int) -> "Value":
        empty = ir.Constant(ir.VectorType(self.element, width), ir.Undefined)
        return self._new(self.builder.insert_element(empty, self.raw, I32(0))).lanes([0] * width)

    def lanes(self, indices: Sequence[int]) -> "Value":
        mask = ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
        return self._new(self.builder.shuffle_vector(self.raw, self.raw, mask))

    def lane(self, index: int) -> "Value":
        return self._new(self.builder.extract_element(self.raw, I32(index)))

    def to(self, element: Any) -> "Value":
        """The same number in another type. A float is cut towards zero."""
        if element == self.element:
            return self
        if isinstance(self.element, ir.IntType):
            resize = "zext" if _BYTES[element] > _BYTES[self.element] else "trunc"
            name = "sitofp" if element == F32 else resize
        else:
            name = "fpext" if element == F32 else "fptosi"
        return self._new(getattr(self.builder, name)(self.raw, _of_width(element, self.width)))

    def bits_as(self, element: Any) -> "Value":
        return self._new(self.builder.bitcast(self.raw, _of_width(element, self.width)))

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
    """Offsets count elements. Nothing checks bounds."""

    address: Value
    element: Any

    def __add__(self, offset: Value | int) -> "Pointer":
        return Pointer(self.address + offset * _BYTES[self.element], self.element)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        """A vector fills as many elements as it has lanes."""
        builder = self.address.builder
        builder.store(value.raw, (self + offset).raw(), align=_BYTES[self.element])

    def load(self, width: int | None = None) -> Value:
        builder = self.address.builder
        return Value(builder, builder.load(self.raw(), align=_BYTES[self.element], typ=_of_width(self.element, width)))

    def raw(self) -> Any:
        return self.address.builder.inttoptr(self.address.raw, ir.PointerType())
