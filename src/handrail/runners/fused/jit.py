"""Compiles a kernel that is written in `language`, and calls its machine code."""

import ctypes
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from handrail.runners.fused.disk_cache import DiskCache, digest
from handrail.runners.fused.language.arguments import (
    parameters_of,
    python_word,
    to_words,
)
from handrail.runners.fused.language.code import Module
from handrail.runners.fused.machine import Target, native_function, object_code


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
        self.native(*to_words(self.converters, values))


def compile_kernel(
    target: Target, kernel: Callable[..., None], *constants: Hashable, disk: DiskCache | None = None
) -> Compiled:
    """Compile a kernel, unless this process or `disk` has its code. There it is found by the constants' `repr`s."""
    if not (slot := _slot(target, kernel, *constants)):
        parameters, symbol = parameters_of(kernel), kernel.__name__
        name = f"kernel-{digest(target.key, kernel.__module__, symbol, constants)}" if disk else ""
        if disk and (strings := disk.read(name)):
            code = strings[0].tobytes()
        else:
            (module := Module(target)).define(kernel, *constants)
            code = object_code(target, str(module.ir))
            if disk:
                disk.later(partial(disk.write, name, [code]))
        converters = {name: python_word(kind) for name, kind in parameters.items()}
        slot.append(Compiled(native_function(target, code, symbol, len(parameters)), converters))
    return slot[0]


@lru_cache(maxsize=128)
def _slot(*key: Hashable) -> list[Compiled]:
    """Return the list that holds a kernel once it is compiled."""
    return []
