import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from handrail.runners.fused.formats import GROUP, INT4, INT8
from handrail.runners.fused.kernels import ForwardBatch
from handrail.runners.fused.kernels.forward import Op, ThreadPool
from handrail.runners.fused.kernels.integer import QuantizeRows
from handrail.runners.fused.kernels.matmul import Epilogue, Matmul
from handrail.runners.fused.kernels.tiles import multiply_tile
from handrail.runners.fused.language.arguments import Int
from handrail.runners.fused.language.code import Code, Module, Variable
from handrail.runners.fused.language.values import I32
from handrail.runners.fused.machine import Target, optimized
from handrail.runners.fused.memory import Arena
from handrail.runners.fused.packer import Packer
from tests.support.packed_weights import HADAMARD, unpacked

pytestmark = [pytest.mark.once, pytest.mark.parametrize("format", [INT8, INT4], ids=lambda format: format.name)]

ROWS, OUTPUTS, INPUTS, STRIDE = 11, 40, 160, 272
HOST = Target.host()
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "avx avx2 fma f16c"
# By name: the triple, the features, and what must be in its code.
PROCESSORS = {
    "haswell": (X86, AVX2, r"vpmaddubsw.*ymm"),
    "alderlake": (X86, f"{AVX2} avxvnni", r"\{vex\}\s+vpdpbusd.*ymm"),
    "skylake-avx512": (X86, f"{AVX2} avx512f avx512bw", r"vpmaddubsw.*zmm"),
    "znver4": (X86, f"{AVX2} avx512f avx512bw avx512vnni", r"vpdpbusd.*zmm"),
    "neoverse-n1": (ARM, "neon dotprod", r"sdot.*\.4b\[3\]"),
    "cortex-a72": (ARM, "neon", r"mla.*\.8h"),
}


def record(struct, **values):
    return struct.record(**{name: 0 if kind is Int else None for name, kind in struct.fields.items()} | values)


def product(target, format, weight, inputs):
    """Return the result of the quantized product, and the weights as they were rounded."""
    arena = Arena()
    source, rounded, result = (arena.zeros((ROWS, STRIDE)) for _ in range(3))
    source[:] = np.nan  # what lies past the inputs must not count
    source[:, :INPUTS] = inputs
    with ThreadPoolExecutor(1) as executor:
        [[matrix]] = Packer(target, arena, executor).pack_pieces([weight], format, INPUTS)
    steps = [
        record(QuantizeRows.Args, source=source, inputs=INPUTS, target=rounded),
        record(
            Matmul.Args,
            source=rounded,
            weight=matrix.record(),
            multiplier=1.0,
            epilogue=Epilogue.STORE,
            target=result,
            target_stride=STRIDE,
            task_rows=ROWS,
        ),
    ]
    ops = Op.array([record(Op, kernel=index, args=args, waits=True, copies=1) for index, args in enumerate(steps)])
    kernels = QuantizeRows(format, STRIDE), Matmul(format, STRIDE, INPUTS)
    with closing(ThreadPool(target, kernels, 1)) as pool:
        for rows in (ROWS, 2, 1):  # the later ones write over the first rows, by other loops
            pool.run(ops, 0, len(steps), record(ForwardBatch, rows=rows))
    return result[:, :OUTPUTS], unpacked(matrix, OUTPUTS)


def operands(format):
    """Return weights and inputs whose first rows are at the ends of their range, to expose any 16-bit overflow."""
    rng = np.random.default_rng(0)
    weight, inputs = (rng.standard_normal((rows, INPUTS), np.float32) for rows in (OUTPUTS, ROWS))
    flat = np.arange(INPUTS) % GROUP == 0 if format.hadamard else np.ones(INPUTS)
    weight[:2] = inputs[:2] = flat, -1.0 * flat
    weight[2] = np.where(np.arange(INPUTS) % GROUP, -0.9, 1)
    weight[3] = inputs[3] = 0
    inputs[4:, 7] *= 300
    return weight, inputs


def test_a_product_is_that_of_the_rounded_weights_and_inputs(format):
    weight, inputs = operands(format)
    result, rounded_weight = product(HOST, format, weight, inputs)
    mix = HADAMARD if format.hadamard else np.eye(GROUP)
    groups = inputs.reshape(ROWS, -1, GROUP) @ mix
    step = np.abs(groups).max(axis=-1, keepdims=True) / 127 + 1e-30
    rounded = ((groups / step).round() * step @ np.linalg.inv(mix)).reshape(ROWS, -1)
    np.testing.assert_allclose(result, rounded @ rounded_weight.T, rtol=1e-5, atol=2e-3)


def test_a_broken_input_is_not_hidden_and_stays_in_its_row(format):
    weight, inputs = operands(format)
    inputs[5, 40], inputs[6, 3] = np.nan, np.inf
    finite = np.isfinite(product(HOST, format, weight, inputs)[0])
    assert finite.sum(axis=1).tolist() == [0 if row in (5, 6) else OUTPUTS for row in range(ROWS)]


@pytest.mark.parametrize("cpu", PROCESSORS)
def test_each_processor_gets_its_best_instruction(format, cpu):
    triple, features, instruction = PROCESSORS[cpu]
    target = Target(triple, cpu, frozenset(features.split()))
    module, machine = Module(target), target.machine()
    module.define(multiply_tile, format, 3, STRIDE)
    assembly = machine.emit_assembly(optimized(str(module.ir), machine))
    assert re.search(instruction, assembly)


class Imitated(Target):
    """Another processor's kernels in this one's instructions."""

    def machine(self):
        return HOST.machine()


@pytest.mark.skipif(not set(AVX2.split()) <= HOST.features, reason="builds on AVX2")
@pytest.mark.parametrize("cpu", PROCESSORS)
def test_every_processor_gives_the_same_bits(format, cpu, monkeypatch):
    expected, _ = product(HOST, format, *operands(format))
    native = Code.instruction

    def by_definition(code, name, element, bits, *values):
        if "vpdpbusd" in name or "sdot" in name:
            total, left, right = Variable(values[0]), values[1].bitcast(I32), values[2].bitcast(I32)
            for shift in code.range(0, 32, 8):
                weight, input = (words << shift.to(I32) for words in (left, right))
                weight = weight >> 24 if "vpdpbusd" in name else weight.signed_shift(24)
                total.set(total.get() + weight * input.signed_shift(24))
            return total.get()
        narrower = {"x86.avx512.pmaddubs.w.512": "x86.avx2.pmadd.ub.sw", "x86.avx512.pmaddw.d.512": "x86.avx2.pmadd.wd"}
        return native(code, narrower.get(name, name), element, 256, *values)

    monkeypatch.setattr(Code, "instruction", by_definition)
    target = Imitated(HOST.triple, cpu, frozenset(PROCESSORS[cpu][1].split()) | {"fma"})
    np.testing.assert_array_equal(product(target, format, *operands(format))[0], expected)
