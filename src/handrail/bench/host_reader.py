"""Reads the host's memory as fast as its processor can. Importing this imports llvmlite."""

from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np

from handrail.core.resources import available_memory
from handrail.runners.fused.jit import compile_kernel
from handrail.runners.fused.language.arguments import F32Ptr, Int
from handrail.runners.fused.language.code import Code, Variable
from handrail.runners.fused.machine import Target
from handrail.runners.fused.memory import reserve

_STREAMS = 4


def host_reader(pool: Executor, threads: int, most_bytes: int) -> tuple[Callable[[], object], int]:
    """Return a function that reads a buffer once on the pool's threads, and the bytes that it reads.

    Each thread reads several prefetched streams, because a plain sum falls well short of the memory's bandwidth.
    """
    share = min(most_bytes, available_memory() // 2) // threads // (_STREAMS * 4096) * _STREAMS * 4096
    memory, sums = reserve(share * threads).view(np.float32).reshape(threads, -1), np.zeros((threads, 16), np.float32)
    memory[:] = 1
    read = compile_kernel(Target.host(), _read)

    def read_share(thread: int) -> None:
        read(start=memory[thread], length=share // _STREAMS // 4, result=sums[thread])

    return lambda: list(pool.map(read_share, range(threads))), share * threads


def _read(code: Code, *, start: F32Ptr, length: Int, result: F32Ptr) -> None:
    totals = [Variable(code.floats(0, 16)) for _ in range(_STREAMS)]
    for offset in code.range(0, length, 16):
        for stream, total in enumerate(totals):
            line = start + (length * stream + offset)
            code.prefetch(line + 256, level=1)
            total.set(total.get() + line.load(16))
    result[0] = sum((total.get() for total in totals[1:]), totals[0].get())
