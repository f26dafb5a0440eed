"""Triton kernels without a GPU: run in Triton's interpreter, or compiled for a card and not run.

Triton chooses between the two when it is imported. These contexts choose at each launch, so one process can do both.
"""

import functools
import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

triton = pytest.importorskip("triton")
tl = triton.language
core = tl.core  # the interpreter patches the language modules that it finds among a function's globals

# By compute capability, the bytes of shared memory that one program may have: T4, A10G, L4, H100.
SHARED_MEMORY = {75: 64 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10}
MULTIPROCESSORS = {75: 40, 86: 80, 89: 58, 90: 132}
MOST_SPILLED = 256  # bytes for each thread


@contextmanager
def interpreted():
    """Kernels run on CPU tensors, in any thread. Yields a list that gains the name of each one launched.

    The interpreter computes with numpy, which has no bfloat16: use float16 or float32.
    """
    from triton.runtime import interpreter

    launches, twin, builder = [], functools.cache(interpreter.InterpretedFunction), interpreter.interpreter_builder

    def launch(kernel, *args, **options):
        launches.append(kernel.fn.__name__)
        for mode in _get_current_dispatch_mode_stack():
            if hasattr(mode, "record_launch"):
                mode.record_launch(functools.partial(launch, kernel), args, options)
        with _disable_current_modes():  # the interpreter's own copies are no operations of the model's
            twin(kernel.fn).run(*args, **options)

    def call(function, *args, **options):
        return twin(function.fn).rewrite()(*args, **options)

    language = interpreter._patch_lang(launch)  # once, and not at every call, which would take most of the time
    try:
        with (
            mock.patch.object(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()),
            # It would work out every integer sum again in 64 bits, for an assertion that is off.
            mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
            mock.patch.multiple(triton.JITFunction, run=launch, __call__=call),
        ):
            yield launches
    finally:
        language.restore()


@contextmanager
def compiled_for(capability):
    """A launch compiles its kernel to machine code, specialised as on that card, and runs nothing.

    So tensors may be on `meta`. Fails if the card lacks the shared memory, or if the kernel spills more than
    `MOST_SPILLED`. Yields a list that gains each kernel.
    """
    from triton.backends.compiler import GPUTarget

    kernels, run = [], triton.JITFunction.run
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",  # Triton keeps compiled kernels by device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    properties = SimpleNamespace(major=capability // 10, multi_processor_count=MULTIPROCESSORS[capability])

    def launch(kernel, *args, **options):
        compiled = run(kernel, *args, **options | {"warmup": True})
        shared, spilled = compiled.metadata.shared, spilled_bytes(compiled.asm["cubin"])
        assert shared <= SHARED_MEMORY[capability], f"{compiled.name} needs {shared} bytes of shared memory"
        assert spilled <= MOST_SPILLED, f"{compiled.name} spills {spilled} bytes a thread"
        kernels.append(compiled)

    with (
        mock.patch("triton.runtime.jit.driver", SimpleNamespace(active=card)),
        mock.patch("torch.cuda.get_device_properties", lambda _: properties),
        mock.patch.object(triton.JITFunction, "run", launch),
    ):
        yield kernels


@functools.cache
def spilled_bytes(cubin):
    """The size of a thread's stack, which is where the compiler puts what does not fit in registers."""
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        usage = subprocess.run([tool, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))
