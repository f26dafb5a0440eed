"""The processor to compile for, and the compilation of LLVM IR to its machine code."""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from llvmlite import binding

_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20


@dataclass(frozen=True, slots=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]

    @classmethod
    def host(cls) -> Self:
        try:
            features = frozenset(name for name, present in binding.get_host_cpu_features().items() if present)
        except RuntimeError:  # LLVM cannot list them on every system; the CPU's name then implies them
            features = frozenset()
        triple = binding.get_process_triple()
        if not triple.startswith("x86_64") and _has_arm_dot_product():
            features |= {"dotprod"}
        return cls(triple, binding.get_host_cpu_name(), features)

    @property
    def key(self) -> str:
        """Return a description that is the same in every process."""
        return " ".join([self.triple, self.cpu, *sorted(self.features)])

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def lanes(self) -> int:
        """Return how many float32 numbers a vector register holds."""
        return 16 if "avx512f" in self.features else 8 if "avx2" in self.features else 4

    @property
    def registers(self) -> int:
        return 16 if self.x86 and "avx512f" not in self.features else 32

    @property
    def fused_multiply_add(self) -> bool:
        return "fma" in self.features or not self.x86

    @property
    def prefers_one_stream(self) -> bool:
        """Return whether a core reads memory faster in one consecutive stream than in two, as AMD's newer ones do."""
        return self.cpu.startswith("znver") and "avx512f" in self.features

    @property
    def reads_float16(self) -> bool:
        return "f16c" in self.features or not self.x86

    def machine(self) -> Any:
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        # A virtual machine may hide features that its CPU's name implies, so on x86 the name only tunes.
        hidden = {"avx", "avx2", "avx512f", "fma", "f16c", "bmi", "bmi2"} - self.features if self.x86 else set()
        features = [f"+{name}" for name in sorted(self.features)] + [f"-{name}" for name in sorted(hidden)]
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(cpu=self.cpu, features=",".join(features), opt=2, jit=True)


def _has_arm_dot_product() -> bool:
    """Return whether this Arm processor has SDOT, which LLVM does not report.

    Every Arm Mac does, and Linux can tell.
    """
    if sys.platform != "linux":
        return sys.platform == "darwin"
    return bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP)) & _HWCAP_ASIMDDP)


def optimized(source: str, machine: Any) -> Any:
    """Parse and optimise LLVM IR. The kernels are vectorised and unrolled as written, so a few quick passes suffice."""
    module = binding.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module


def object_code(target: Target, source: str) -> bytes:
    """Compile LLVM IR to an object file."""
    machine = target.machine()
    return bytes(machine.emit_object(optimized(source, machine)))


def native_function(target: Target, code: bytes, name: str, arguments: int) -> Callable[..., None]:
    """Load an object file, and return its function `name` as a ctypes function of `arguments` 64-bit integers."""
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target.machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    native = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(engine.get_function_address(name))
    native.engine = engine, code  # type: ignore[attr-defined]  # keeps the code alive
    return native
