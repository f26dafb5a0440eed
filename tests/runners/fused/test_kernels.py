import numpy as np
import pytest

from handrail.runners.fused.formats import BFLOAT16, FLOAT16, INT4
from handrail.runners.fused.jit import Module, Target
from handrail.runners.fused.jit.machine import optimised
from handrail.runners.fused.kernels.arithmetic import exp
from handrail.runners.fused.kernels.forward import define_forward
from handrail.runners.fused.memory import address
from handrail.runners.fused.shape import Shape

pytestmark = pytest.mark.once


def test_exp_is_as_exact_as_float32():
    values = np.append(np.linspace(-87, 87, 20_001, dtype=np.float32), np.float32(0))
    results = np.zeros_like(values)

    def kernel(code, source, target):
        for offset, width in code.spans(len(values), code.target.lanes):
            target.pointer()[offset] = exp(code, (source.pointer() + offset).load(width))

    module = Module(Target.host())
    function = module.define(kernel)
    module.compile().function(function)(address(values), address(results))
    np.testing.assert_allclose(results, np.exp(values.astype(np.float64)), rtol=1.5e-7)
    assert results[-1] == 1


def test_the_kernels_compile_to_vector_code_for_arm():
    target = Target("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon"}))
    module, machine = Module(target), target.machine()
    define_forward(module, Shape(64, 128, 4, 2, 16, 1e-5, True, (None,)), [BFLOAT16, FLOAT16, INT4], adapted=True)
    assembly = machine.emit_assembly(optimised(str(module.ir), machine))
    assert "fmla" in assembly
    assert "__extendhf" not in assembly  # a call into a runtime library, which the process may not have
