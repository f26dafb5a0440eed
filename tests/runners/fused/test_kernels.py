import gc
import weakref

import numpy as np
import pytest

from handrail.checkpoint.quantized.blocks import UINT4
from handrail.repo.quantized import Coding
from handrail.runners.fused.formats import BFLOAT16, FLOAT16, INT4, coded_format
from handrail.runners.fused.jit import compile_kernel
from handrail.runners.fused.kernels.attention import HeadLayout, MergeAttention, PagedAttention
from handrail.runners.fused.kernels.delta_net import DeltaRule
from handrail.runners.fused.kernels.experts import Combine, Route
from handrail.runners.fused.kernels.forward import default_threads, forward
from handrail.runners.fused.kernels.lora import LoraShrink, expand, shrink
from handrail.runners.fused.kernels.matmul import Matmul
from handrail.runners.fused.kernels.rowwise import GatherLogitRows, Normalize, RopeAndCache
from handrail.runners.fused.kernels.short_conv import GatedConv
from handrail.runners.fused.language.arguments import F32Ptr, Float, Int, Struct
from handrail.runners.fused.language.code import Module
from handrail.runners.fused.machine import Target, optimized

pytestmark = pytest.mark.once


class Term(Struct):
    values: F32Ptr
    factor: Float


def add(code, size, *, term: Term, offset: Float, target: F32Ptr):
    target[0] = target.load(size) + term.values.load(size) * term.factor + offset


def add_all(code, size, *, terms: Term, count: Int, offset: Float, target: F32Ptr):
    for index in code.range(0, count):
        code.call(add, size, target=target, offset=offset, term=terms[index])


def test_arguments_reach_a_kernel_by_name_and_a_record_keeps_its_arrays():
    values, target = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    terms = Term.array([Term.record(factor=-0.5, values=values), Term.record(values=values[::-1].copy(), factor=2)])
    alive = weakref.ref(values)
    del values
    gc.collect()
    assert alive() is not None
    compile_kernel(Target.host(), add_all, 4)(target=target, count=2, offset=-0.25, terms=terms)
    assert target.tolist() == [5.5, 3, 0.5, -2]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"target": np.zeros(4)}, "target is not"),
        ({"target": 4096}, "target is not"),
        ({"count": 0.5}, "count is not"),
        ({"count": None}, "count is not"),
        ({"terms": GatherLogitRows.Args.record(buffer=None, width=0)}, "terms is not"),
        ({"scale": 1}, "got .*scale"),
    ],
)
def test_python_cannot_pass_the_wrong_thing(changes, cause):
    arguments = {"terms": None, "count": 0, "offset": 0.0, "target": None}
    with pytest.raises(TypeError, match=cause):
        compile_kernel(Target.host(), add_all, 4)(**arguments | changes)


def test_a_kernel_cannot_pass_the_wrong_thing():
    def swapped(code, *, term: Term, offset: Float, target: F32Ptr):
        code.call(add, 4, term=term, offset=target, target=offset)

    with pytest.raises(TypeError, match="offset is not"):
        compile_kernel(Target.host(), swapped)


def test_exp_is_as_exact_as_float32():
    values = np.append(np.linspace(-87, 87, 20_001, dtype=np.float32), np.float32(0))
    results = np.zeros_like(values)

    def kernel(code, *, source: F32Ptr, target: F32Ptr):
        for offset, width in code.vectors(len(values), code.target.lanes):
            target[offset] = code.exp((source + offset).load(width))

    compile_kernel(Target.host(), kernel)(source=values, target=results)
    np.testing.assert_allclose(results, np.exp(values.astype(np.float64)), rtol=1.5e-7)
    assert results[-1] == 1


def test_the_kernels_compile_to_vector_code_for_arm():
    target = Target("aarch64-unknown-linux-gnu", "neoverse-n1", frozenset({"neon"}))
    module, machine, stride = Module(target), target.machine(), 144
    layout = HeadLayout(num_heads=4, num_kv_heads=2, head_dim=16, row_stride=stride, gated=True)
    table = (
        *(Matmul(format, stride, 128) for format in (BFLOAT16, FLOAT16, INT4)),
        Matmul(coded_format(Coding(UINT4, 32, "float16", has_zero_points=True)), stride, 128),
        Matmul(coded_format(Coding("float8_e4m3fn", 128, "float32")), stride, 128),
        Route(num_experts=11, top_k=3, renormalize=False, stride=stride),
        Combine(64, 3, stride),
        GatedConv(64, 3, stride),
        LoraShrink(stride),
        Normalize(64, 1e-5, stride),
        RopeAndCache(layout, 8, 1e-5, 1e-5, 1e-5),
        PagedAttention(layout, 0.25, soft_cap=50.0),
        MergeAttention(layout),
        DeltaRule(2, 4, 16, 16, 4, 1e-6, stride),
        GatherLogitRows(stride),
    )
    module.define(forward, ())
    module.define(shrink, FLOAT16)
    module.define(expand, FLOAT16)
    for kernel in table:
        module.define(kernel.run)
    assembly = machine.emit_assembly(optimized(str(module.ir), machine))
    assert "fmla" in assembly
    assert "tbl" in assembly  # the lookup of stored levels
    assert "yield" in assembly  # the spin hint
    assert "__extendhf" not in assembly  # a call into a runtime library, which the process may not have


@pytest.mark.parametrize(
    ("cores", "megabytes", "threads"), [(2, 1, 2), (96, 1, 4), (96, 270, 16), (8, 3400, 8), (96, 14_000, 32)]
)
def test_the_default_thread_count_stops_where_more_would_not_pay(cores, megabytes, threads):
    assert default_threads(cores, megabytes * 10**6) == threads
