"""A small language for vector kernels, embedded in Python and compiled at load by LLVM through llvmlite.

Running a kernel's Python emits its code. So a plain `for` over `range` unrolls, a plain `if` specialises, and a list
of variables is a set of registers, while `code.range` and `code.when` become loops and branches in the machine code.

A kernel is written `def scale(code, size, *, values: F32Ptr, factor: Float)`. Its positional parameters are constants
that are compiled in. Its keyword-only ones are passed when it runs, and are checked against their annotations.

No instruction carries a fast-math flag: sums happen in the order written, which is what makes results repeatable.
"""
