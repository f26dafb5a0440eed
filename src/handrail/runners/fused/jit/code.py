"""Functions, variables and control flow."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir

from handrail.runners.fused.jit.machine import Library, Target
from handrail.runners.fused.jit.values import F32, I32, I64, Pointer, Value

Function = Any  # an llvmlite function whose arguments are all 64-bit integers, and which returns nothing


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.ir = ir.Module()

    def define(self, body: Callable[..., None], *constants: object, name: str | None = None) -> Function:
        """Emit `body(code, *constants, *arguments)`. Its remaining parameters become the function's arguments."""
        count = len(inspect.signature(body).parameters) - 1 - len(constants)
        kind = ir.FunctionType(ir.VoidType(), [I64] * count)
        function = ir.Function(self.ir, kind, name or self.ir.get_unique_name(body.__name__))
        function.attributes.add("noinline")  # each kernel has the registers to itself
        function.attributes.add("nounwind")
        code = Code(self.target, function)
        body(code, *constants, *(Value(code.builder, argument) for argument in function.args))
        code.builder.ret_void()
        return function

    def compile(self) -> Library:
        return Library(str(self.ir), self.target)


class Variable:
    """A value that changes in a loop or a branch. It ends up in a register."""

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
    """The function being written."""

    def __init__(self, target: Target, function: Function) -> None:
        self.target = target
        self.builder = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self.builder.branch(body)  # the entry block holds the variables alone
        self.builder.position_at_end(body)

    def integer(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, I64(number))

    def floats(self, number: float, width: int) -> Value:
        return Value(self.builder, ir.Constant(ir.VectorType(F32, width), [float(number)] * width))

    def lane_numbers(self, width: int) -> Value:
        return Value(self.builder, ir.Constant(ir.VectorType(I32, width), list(range(width))))

    def stack(self, count: int, element: Any = F32) -> Pointer:
        """Uninitialised scratch memory for this call."""
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(element, count))
            memory.align = 64
        return Pointer(Value(self.builder, self.builder.ptrtoint(memory, I64)), element)

    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`for _ in code.loop(...)` is a while loop. The Python body runs once, to emit it."""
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

    def spans(self, count: int, width: int) -> Iterator[tuple[Value, int]]:
        """The offset and width of vectors that cover `count` elements exactly: a loop, then a narrower tail."""
        if whole := count - count % width:
            yield from ((offset, width) for offset in self.range(0, whole, width))
        if count % width:
            yield self.integer(whole), count % width

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.raw)  # type: ignore[no-any-return]

    def call(self, function: Function, *arguments: Value | Pointer | int) -> None:
        self.builder.call(function, [self._word(argument) for argument in arguments])

    def call_one(self, choice: Value, functions: Sequence[Function], *arguments: Value | Pointer | int) -> None:
        """Call `functions[choice]`."""
        after = self.builder.append_basic_block()
        switch = self.builder.switch(choice.raw, after)
        for index, function in enumerate(functions):
            self.builder.position_at_end(case := self.builder.append_basic_block())
            switch.add_case(I64(index), case)
            self.call(function, *arguments)
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def call_address(self, address: Value) -> None:
        """Call a C function that takes nothing."""
        self.builder.call(self.builder.inttoptr(address.raw, ir.FunctionType(I32, []).as_pointer()), [])

    def multiply_add(self, a: Value, b: Value | float, c: Value | float) -> Value:
        """Fused everywhere or nowhere, so that every kernel rounds alike."""
        if not self.target.fused_multiply_add:
            return a * b + c
        return self._float_intrinsic("fma", a, a.like(b), a.like(c))

    def sqrt(self, value: Value) -> Value:
        return self._float_intrinsic("sqrt", value)

    def abs(self, value: Value) -> Value:
        return self._float_intrinsic("fabs", value)

    def prefetch(self, address: Value, level: int = 2) -> None:
        """Start loading a line into the cache of this level. Any address is safe."""
        self._intrinsic("prefetch.p0", ir.VoidType(), address.pointer().raw(), I32(0), I32(4 - level), I32(1))

    def fetch_add(self, counter: Pointer, amount: Value | int) -> Value:
        return Value(self.builder, self.builder.atomic_rmw("add", counter.raw(), self._word(amount), "acq_rel"))

    def load_acquire(self, counter: Pointer) -> Value:
        return Value(self.builder, self.builder.load_atomic(counter.raw(), "acquire", 8, typ=I64))

    def pause(self) -> None:
        """Tell the core that this is a spin loop."""
        if self.target.x86:
            self._intrinsic("x86.sse2.pause", ir.VoidType())

    def _word(self, argument: Value | Pointer | int) -> Any:
        return self.integer(argument.address if isinstance(argument, Pointer) else argument).raw

    def _float_intrinsic(self, name: str, *arguments: Value) -> Value:
        first = arguments[0]
        suffix = f"v{first.width}f32" if first.width else "f32"
        return Value(self.builder, self._intrinsic(f"{name}.{suffix}", first.raw.type, *(one.raw for one in arguments)))

    def _intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        module, name = self.builder.module, f"llvm.{name}"
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)
