"""A kernel's control flow, calls and intrinsics, and the LLVM module that it is emitted into."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Concatenate, ParamSpec, TypeVar

from llvmlite import ir

from handrail.runners.fused.language.arguments import from_word, kernel_words, parameters_of
from handrail.runners.fused.language.values import BYTES, F32, I32, I64, Pointer, Value
from handrail.runners.fused.machine import Target

P = ParamSpec("P")
Case = TypeVar("Case", bound=int)

# Adding this to a small float rounds it to an integer, and leaves that integer in the low bits.
ROUNDER = 1.5 * 2**23
# ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH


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
        self.builder.call(self._module.define(kernel, *constants), kernel_words(kernel, values))

    def call_at(self, address: Value, kernel: Callable[..., None], /, **values: object) -> None:
        """Emit a call of the machine code at `address`, which is the `Compiled.address` of some version of `kernel`."""
        self._call_words(address, kernel_words(kernel, values))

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
        if (operands[0].width or 1) * BYTES[operands[0].element] * 8 == bits:
            result = ir.VectorType(element, bits // 8 // BYTES[element])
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
        parameters = parameters_of(kernel)
        signature = ir.FunctionType(ir.VoidType(), [I64] * len(parameters))
        function = ir.Function(self.ir, signature, self.ir.get_unique_name(kernel.__name__))
        function.attributes.add("noinline")  # so that each kernel has all the registers to itself
        function.attributes.add("nounwind")
        function.attributes.alignstack = 32  # or a vector that an inner loop spills may straddle cache lines
        code = Code(self, function)
        words = (Value(code.builder, word) for word in function.args)
        kernel(code, *constants, **{name: from_word(kind, next(words)) for name, kind in parameters.items()})
        code.builder.ret_void()
        return function
