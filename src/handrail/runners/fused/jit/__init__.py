"""A small language for vector kernels, embedded in Python and compiled at load by LLVM through llvmlite.

Running a kernel's Python emits its code. So a plain `for` over `range` unrolls, a plain `if` specialises, and a list
of variables is a set of registers, while `code.range` and `code.when` become loops and branches in the machine code.
"""

from handrail.runners.fused.jit.code import Code, Function, Module, Variable
from handrail.runners.fused.jit.machine import Library, Target
from handrail.runners.fused.jit.values import F16, F32, I16, I32, I64, Pointer, Value

__all__ = [
    "F16",
    "F32",
    "I16",
    "I32",
    "I64",
    "Code",
    "Function",
    "Library",
    "Module",
    "Pointer",
    "Target",
    "Value",
    "Variable",
]
