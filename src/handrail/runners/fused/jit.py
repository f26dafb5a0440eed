"""A small language for vector kernels, embedded in Python and compiled at load by LLVM through llvmlite.

Running a kernel's Python emits its code. So a plain `for` over `range` unrolls, a plain `if` specialises, and a list
of variables is a set of registers, while `code.range` and `code.when` become loops and branches in the machine code.

A kernel is written `def scale(code, size, *, values: F32Ptr, factor: Float)`. Its positional parameters are constants
that are compiled in. Its keyword-only ones are passed when it runs, and are checked against their annotations.

No instruction carries a fast-math flag: sums happen in the order written, which is what makes results repeatable.
"""

import ctypes
import inspect
import math
from array import array
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar, get_args

import numpy as np
from llvmlite import ir

from handrail.runners.fused.disk_cache import DiskCache, digest
from handrail.runners.fused.machine import Target, native_function, object_code
from handrail.runners.fused.memory import address

P = ParamSpec("P")
Case = TypeVar("Case", bound=int)

F16, F32 = ir.HalfType(), ir.FloatType()
I8, I16, I32, I64 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_DTYPES: dict[Any, np.dtype[Any]] = {
    F16: np.dtype(np.float16),
    F32: np.dtype(np.float32),
    I8: np.dtype(np.uint8),
    I16: np.dtype(np.int16),
    I32: np.dtype(np.int32),
    I64: np.dtype(np.int64),
}
_BYTES = {element: dtype.itemsize for element, dtype in _DTYPES.items()}

# Adding this to a small float rounds it to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23
# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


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
            resize = "zext" if _BYTES[element] > _BYTES[self.element] else "trunc"
            name = "sitofp" if element == F32 else resize
        else:
            name = "fpext" if element == F32 else "fptrunc" if element == F16 else "fptosi"
        return self._new(getattr(self.builder, name)(self.raw, _of_width(element, self.width)))

    def sign_extend(self, element: Any) -> "Value":
        return self._new(self.builder.sext(self.raw, _of_width(element, self.width)))

    def bitcast(self, element: Any) -> "Value":
        """Reinterpret the bits as another element type. A vector keeps its size, so a smaller type has more lanes."""
        width = self.width and self.width * _BYTES[self.element] // _BYTES[element]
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
        return Pointer(self.address + offset * _BYTES[self.element], self.element)

    def __getitem__(self, offset: Value | int) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | int, value: Value) -> None:
        """Store `value` at `offset`. A vector fills as many elements as it has lanes."""
        builder = self.address.builder
        builder.store(value.raw, (self + offset).raw(), align=_BYTES[self.element])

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
        return Value(builder, builder.load(self.raw(), align=_BYTES[self.element], typ=_of_width(self.element, width)))

    def cast(self, element: Any) -> "Pointer":
        return Pointer(self.address, element)

    def is_set(self) -> Value:
        """Return whether the pointer is not null, that is, whether Python passed an array and not None."""
        return self.address > 0

    def raw(self) -> Any:
        return self.address.builder.inttoptr(self.address.raw, ir.PointerType())


# The types that a kernel's arguments and a struct's fields may have, besides structs. Each takes one 64-bit word.
Int = Annotated[Value, I64]
Float = Annotated[Value, F32]
BytePtr = Annotated[Pointer, I8]
I32Ptr = Annotated[Pointer, I32]
I64Ptr = Annotated[Pointer, I64]
F32Ptr = Annotated[Pointer, F32]


class Record:
    """The Python side of a `Struct`, or of an array of them: the 64-bit words that a kernel reads."""

    __slots__ = ("referents", "struct", "words")

    def __init__(self, struct: "type[Struct]", words: "array[int]", referents: object) -> None:
        self.struct, self.words = struct, words
        self.referents = referents  # the objects that the words point to, kept alive with them

    def __setitem__(self, index: int, record: "Record") -> None:
        """Overwrite one struct of an array. The caller must keep what it points to alive."""
        size = len(record.words)
        self.words[index * size : (index + 1) * size] = record.words


def integers(values: Iterable[int]) -> "array[int]":
    """Return an argument for an `I64Ptr`. It is much quicker to make and to pass than a short NumPy array."""
    return array("q", values)


class Struct:
    """A structure that Python passes to kernels. A subclass lists its fields as annotations.

    Python builds one with `record`. In a kernel, reading a field emits a load, and setting one a store.
    """

    fields: ClassVar[dict[str, Any]] = {}
    _converters: ClassVar[dict[str, Callable[[Any], int | None]]] = {}

    def __init__(self, address: Value) -> None:
        self.address = address

    def __init_subclass__(cls) -> None:
        def field(index: int, kind: Any) -> property:
            def store(self: Struct, value: "Value | Pointer | Struct") -> None:
                self.address.pointer(I64)[index] = Value(self.address.builder, _kernel_word(kind, value))

            return property(lambda self: _from_word(kind, self.address.pointer(I64)[index]), store)

        cls.fields = inspect.get_annotations(cls)
        cls._converters = {name: _python_word(kind) for name, kind in cls.fields.items()}
        for index, (name, kind) in enumerate(cls.fields.items()):
            setattr(cls, name, field(index, kind))

    def __getitem__(self, index: Value) -> Self:
        return type(self)((self.address.pointer(I64) + index * len(self.fields)).address)

    def is_set(self) -> Value:
        """Return whether the address is not null, that is, whether Python passed a record and not None."""
        return self.address > 0

    @classmethod
    def record(cls, **values: object) -> Record:
        return Record(cls, integers(_words(cls._converters, values)), values)

    @classmethod
    def array(cls, records: Sequence[Record]) -> Record:
        return Record(cls, array("q", b"".join([record.words for record in records])), records)

    @classmethod
    def blank(cls, count: int) -> Record:
        """Return an array of `count` structs whose fields are all 0 or null."""
        return Record(cls, integers([0]) * (count * len(cls.fields)), None)


def _from_word(kind: Any, word: Value) -> Any:
    if isinstance(kind, type):
        return kind(word)
    holder, element = get_args(kind)
    if holder is Pointer:
        return Pointer(word, element)
    return word.to(I32).bitcast(F32) if element == F32 else word


def _words(converters: Mapping[str, Callable[[Any], Any]], values: Mapping[str, object]) -> list[Any]:
    """Convert named values to 64-bit words in the order of `converters`. Raise `TypeError` for a wrong name or type.

    This is the only check that a kernel's arguments get. A converter returns None for a value of the wrong type.
    """
    if values.keys() != converters.keys():
        raise TypeError(f"expected {', '.join(converters)}, and got {', '.join(values)}")
    words = []
    for name, convert in converters.items():
        if (word := convert(values[name])) is None:
            raise TypeError(f"{name} is not of the type that the kernel takes")
        words.append(word)
    return words


def _python_word(kind: Any) -> Callable[[Any], int | None]:
    """Return the converter of Python's values for an argument of this type."""
    if kind is Int:
        return lambda value: value if isinstance(value, int) else None
    if kind is Float:
        return lambda value: int(np.float32(value).view(np.uint32)) if isinstance(value, int | float) else None

    def of_record(value: object) -> int | None:
        if isinstance(value, Record) and issubclass(value.struct, kind):
            return value.words.buffer_info()[0]
        return 0 if value is None else None

    def of_array(value: object) -> int | None:
        if isinstance(value, array):
            return value.buffer_info()[0] if kind is I64Ptr and value.typecode == "q" else None
        if isinstance(value, np.ndarray) and value.dtype == _DTYPES[get_args(kind)[1]]:
            return address(value)
        return 0 if value is None else None

    return of_record if isinstance(kind, type) else of_array


def _kernel_words(kernel: Callable[..., None], values: Mapping[str, object]) -> list[Any]:
    return _words({name: partial(_kernel_word, kind) for name, kind in _parameters(kernel).items()}, values)


def _kernel_word(kind: Any, value: Value | Pointer | Struct) -> Any:
    if isinstance(value, Struct):
        return value.address.raw if type(value) is kind else None
    if (type(value), value.element) != get_args(kind):
        return None
    if isinstance(value, Pointer):
        return value.address.raw
    return (value.bitcast(I32).to(I64) if kind is Float else value).raw


class Variable:
    """A mutable value, for use across loops and branches. LLVM promotes its stack slot to a register."""

    def __init__(self, first: Value) -> None:
        self._builder, self._first = first.builder, first
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(first.raw.type)
        self.set(first)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot, typ=self._first.raw.type))

    def set(self, value: Value | float) -> None:
        self._builder.store(self._first.like(value).raw, self._slot)


class Code:
    """The builder of one LLVM function, through which a kernel emits control flow, calls and intrinsics."""

    def __init__(self, module: "Module", function: Any) -> None:
        self.target, self._module = module.target, module
        self.builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self.builder.branch(body)  # the entry block holds only the allocas
        self.builder.position_at_end(body)

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, I64(number))

    def constant(self, element: Any, lanes: Sequence[float]) -> Value:
        return Value(self.builder, ir.Constant(ir.VectorType(element, len(lanes)), list(lanes)))

    def floats(self, number: float, width: int) -> Value:
        return self.constant(F32, [float(number)] * width)

    def lane_numbers(self, width: int) -> Value:
        return self.constant(I32, range(width))

    def stack(self, count: int, element: Any = F32) -> Pointer:
        """Allocate `count` uninitialised elements on the stack, aligned to a cache line."""
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(element, count))
            memory.align = 64
        return Pointer(Value(self.builder, self.builder.ptrtoint(memory, I64)), element)

    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit a while loop, written `for _ in code.loop(condition)`. The Python body runs once, to emit its code."""
        head, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(after)

    def range(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        index = Variable(self.integer(start))
        for _ in self.loop(lambda: index.get() < stop):
            yield (current := index.get())
            index.set(current + step)

    def vectors(self, count: int, width: int) -> Iterator[tuple[Value, int]]:
        """Yield the offset and width of vectors that cover `count` elements: a loop of full ones, then a tail."""
        if whole := count - count % width:
            yield from ((offset, width) for offset in self.range(0, whole, width))
        if count % width:
            yield self.integer(whole), count % width

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]

    def switch(self, value: Value, cases: Iterable[Case]) -> Iterator[Case]:
        """Emit a switch on `value`. The Python body runs once for each case, to emit that case's code."""
        after = self.builder.append_basic_block()
        switch = self.builder.switch(value.raw, after)
        for case in cases:
            self.builder.position_at_end(block := self.builder.append_basic_block())
            switch.add_case(I64(int(case)), block)
            yield case
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def call(self, kernel: Callable[Concatenate["Code", P], None], /, *constants: P.args, **values: P.kwargs) -> None:
        """Emit a call of `kernel` as a separate function, which is itself emitted once for each set of constants."""
        self.builder.call(self._module.define(kernel, *constants), _kernel_words(kernel, values))

    def call_at(self, address: Value, kernel: Callable[..., None], /, **values: object) -> None:
        """Emit a call of the machine code at `address`, which is the `Compiled.address` of some version of `kernel`."""
        self._call_words(address, _kernel_words(kernel, values))

    def call_address(self, address: Value) -> None:
        """Emit a call of a C function that takes no arguments."""
        self.builder.call(self.builder.inttoptr(address.raw, ir.FunctionType(I32, []).as_pointer()), [])

    def multiply_add(self, a: Value, b: Value | float, c: Value | float) -> Value:
        """Return a * b + c. It is fused exactly when the target has FMA, so that all kernels round alike."""
        if not self.target.fused_multiply_add:
            return a * b + c
        return self._float_intrinsic("fma", a, a.like(b), a.like(c))

    def sqrt(self, value: Value) -> Value:
        return self._float_intrinsic("sqrt", value)

    def abs(self, value: Value) -> Value:
        return self._float_intrinsic("fabs", value)

    def exp(self, x: Value) -> Value:
        """Return e**x to about one unit in the last place, for x between -87 and 87. exp(0) is exactly 1."""
        shifted = self.multiply_add(x, 1 / math.log(2), ROUNDER)
        power = shifted - ROUNDER
        rest = self.multiply_add(power, -_LN2_LOW, self.multiply_add(power, -_LN2_HIGH, x))
        series = x.like(1 / math.factorial(7))
        for order in reversed(range(7)):
            series = self.multiply_add(series, rest, 1 / math.factorial(order))
        return series * ((shifted.bitcast(I32) + 127) << 23).bitcast(F32)

    def rough_exp(self, x: Value) -> Value:
        """Return e**x to within 0.1%, for x between -87 and 87, in half as many instructions as `exp`."""
        shifted = self.multiply_add(x, 1 / math.log(2), ROUNDER + 127)
        rest = self.multiply_add(shifted - (ROUNDER + 127), -math.log(2), x)
        series = x.like(1 / 6)
        for coefficient in (1 / 2, 1.0, 1.0):
            series = self.multiply_add(series, rest, coefficient)
        return series * (shifted.bitcast(I32) << 23).bitcast(F32)

    def prefetch(self, line: Pointer, level: int = 2) -> None:
        """Prefetch a cache line into the L1 or L2 cache, as `level` says. An invalid address is harmless."""
        self._intrinsic("prefetch.p0", ir.VoidType(), line.raw(), I32(0), I32(4 - level), I32(1))

    def fetch_add(self, counter: Pointer, amount: Value | int) -> Value:
        return Value(self.builder, self.builder.atomic_rmw("add", counter.raw(), self.integer(amount).raw, "acq_rel"))

    def load_acquire(self, counter: Pointer) -> Value:
        return Value(self.builder, self.builder.load_atomic(counter.raw(), "acquire", 8, typ=I64))

    def pause(self) -> None:
        """Tell the core that this is a spin loop."""
        if self.target.x86:
            self._intrinsic("x86.sse2.pause", ir.VoidType())
        else:
            self._intrinsic("aarch64.hint", ir.VoidType(), I32(1))  # YIELD
            self._intrinsic("aarch64.isb", ir.VoidType(), I32(15))  # YIELD takes no time on most cores, and this does

    def instruction(self, name: str, element: Any, bits: int, *operands: Value) -> Value:
        """Emit the processor-specific intrinsic `llvm.<name>`, which works on registers of `bits` bits.

        The result has lanes of `element`. Longer operands are split in halves, and the results joined.
        """
        if (operands[0].width or 1) * _BYTES[operands[0].element] * 8 == bits:
            result = ir.VectorType(element, bits // 8 // _BYTES[element])
            return Value(self.builder, self._intrinsic(name, result, *(operand.raw for operand in operands)))
        halves = zip(*(operand.halves() for operand in operands), strict=True)
        low, high = (self.instruction(name, element, bits, *half) for half in halves)
        return low.shuffle(range(2 * (low.width or 0)), high)

    def _call_words(self, address: Value, words: list[Any]) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(words)).as_pointer()
        self.builder.call(self.builder.inttoptr(address.raw, kind), words)

    def _float_intrinsic(self, name: str, *arguments: Value) -> Value:
        first = arguments[0]
        suffix = f"v{first.width}f32" if first.width else "f32"
        return Value(self.builder, self._intrinsic(f"{name}.{suffix}", first.raw.type, *(one.raw for one in arguments)))

    def _intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        module, name = self.builder.module, f"llvm.{name}"
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


class Module:
    """An LLVM module: a kernel and the functions that it calls, which are compiled together."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.ir = ir.Module()
        self._functions: dict[tuple[object, ...], Any] = {}

    def define(self, kernel: Callable[..., None], *constants: object) -> Any:
        key = (kernel, *constants)
        if key not in self._functions:
            self._functions[key] = self._emit(kernel, constants)
        return self._functions[key]

    def _emit(self, kernel: Callable[..., None], constants: Sequence[object]) -> Any:
        parameters = _parameters(kernel)
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(parameters))
        function = ir.Function(self.ir, signature, self.ir.get_unique_name(kernel.__name__))
        function.attributes.add("noinline")  # so that each kernel has all the registers to itself
        function.attributes.add("nounwind")
        function.attributes.alignstack = 32  # or a vector that an inner loop spills may straddle cache lines
        code = Code(self, function)
        words = (Value(code.builder, word) for word in function.args)
        kernel(code, *constants, **{name: _from_word(kind, next(words)) for name, kind in parameters.items()})
        code.builder.ret_void()
        return function


@dataclass(frozen=True, slots=True)
class Compiled:
    """A compiled kernel.

    Call it with the kernel's keyword arguments: numbers, arrays and records. It releases the GIL.
    """

    native: Any
    converters: dict[str, Callable[[Any], int | None]]

    @property
    def address(self) -> int:
        """Return the address of the machine code, which is valid as long as this object lives."""
        return ctypes.c_size_t.from_buffer(self.native).value

    def __call__(self, **values: object) -> None:
        self.native(*_words(self.converters, values))


def compile_kernel(
    target: Target, kernel: Callable[..., None], *constants: Hashable, disk: DiskCache | None = None
) -> Compiled:
    """Compile a kernel, unless this process or `disk` has its code. There it is found by the constants' `repr`s."""
    if not (slot := _slot(target, kernel, *constants)):
        parameters, symbol = _parameters(kernel), kernel.__name__
        name = f"kernel-{digest(target.key, kernel.__module__, symbol, constants)}" if disk else ""
        if disk and (strings := disk.read(name)):
            code = strings[0].tobytes()
        else:
            (module := Module(target)).define(kernel, *constants)
            code = object_code(target, str(module.ir))
            if disk:
                disk.later(partial(disk.write, name, [code]))
        converters = {name: _python_word(kind) for name, kind in parameters.items()}
        slot.append(Compiled(native_function(target, code, symbol, len(parameters)), converters))
    return slot[0]


@lru_cache(maxsize=128)
def _slot(*key: Hashable) -> list[Compiled]:
    """Return the list that holds a kernel once it is compiled."""
    return []


def _parameters(kernel: Callable[..., None]) -> dict[str, Any]:
    """Return the name and type of each run-time argument of `kernel`, which are its keyword-only parameters."""
    parameters = inspect.signature(kernel).parameters.values()
    return {each.name: each.annotation for each in parameters if each.kind is each.KEYWORD_ONLY}
