"""Every Triton kernel becomes machine code for each card, in real models' shapes, and neither spills nor overflows.

`compiled_for` holds the limits. `make test-triton` runs this file under Triton 3.1, which the default container of
Inference Endpoints has. `make test-kernels` tries every form in every type on every card, under both Tritons.
"""

import os
import re
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch

from handrail.hf.experts.stack import Routing, Stack
from handrail.runners.packed.adapters import Columns
from handrail.runners.packed.batch import Batch, head_length
from handrail.runners.packed.kv_cache import AttentionParams
from handrail.runners.packed.recurrent.layers import DeltaInputs
from tests.support.triton import SHARED_MEMORY, compiled_for, tl, triton

# isort: split
import handrail
from handrail.hf.experts.kernel import grouped_product
from handrail.hf.int8.kernel import int8_product
from handrail.runners.packed.delta_rule_kernel import delta_steps
from handrail.runners.packed.fusion.activation import activate
from handrail.runners.packed.fusion.norm import NormParams, rms_norm
from handrail.runners.packed.fusion.rope import Rotation, rope_and_store
from handrail.runners.packed.lora_kernel import add_tiles
from handrail.runners.packed.triton_kernel import TritonKernel

pytestmark = pytest.mark.once

T4, A10G, L4, H100 = SHARED_MEMORY
integers = partial(torch.empty, dtype=torch.long, device="meta")
floats = partial(torch.empty, dtype=torch.float32, device="meta")


def attend(empty, query_heads, heads, size, value_size=None, softcap=None, sinks=False):
    """A step with a prompt makes both launches."""
    query, keys, values = empty(2, query_heads, size), empty(64, heads, size), empty(64, heads, value_size or size)
    batch = Batch.over(torch.zeros(head_length(2) + 1, dtype=torch.long), 2, 0, prefill=True)
    params = AttentionParams(0.09, None, softcap, empty(query_heads) if sinks else None)
    TritonKernel.on(query.device, query.dtype)(batch)(query, keys, values, params)


def norm(empty, size, residual=True):
    rms_norm(empty(2, size), empty(2, size) if residual else None, NormParams(empty(size), 1e-5, float(not residual)))


def gate(empty, activation, size, gated=True):
    activate(activation, *empty(2, 2 * size).chunk(2, dim=1)[: 1 + gated])


def turn(empty, size, rotation, normed=False):
    angles, query, key = [empty(1, 2, 2 * rotation.pairs)] * 2, empty(2, 32, size), empty(2, 8, size)
    norms = [NormParams(empty(size), 1e-6, 1.0)] * 2 if normed else ()
    rope_and_store(angles, rotation, norms, query, key, key, key, key, integers(2))


def adapt(empty, depth, widths):
    columns = Columns((), widths, integers(3, 3), empty(1))
    add_tiles(empty(2, depth), empty(2, sum(widths)), columns, integers(3, 3), 512)


def advance(empty):
    inputs = DeltaInputs(empty(5, 16, 128), empty(5, 16, 128), empty(5, 32, 128), floats(5, 32), empty(5, 32))
    delta_steps(inputs, floats(4, 32, 128, 128), integers(5), integers(5), integers(5))


def in_int8(empty, rows, depth, columns, bias=False):
    weight = empty(columns, depth, dtype=torch.int8)
    int8_product(empty(rows, depth), weight, floats(columns), empty(columns) if bias else None)


def in_experts(empty, rows, form):
    """The 128 experts of Qwen3-30B-A3B, or the two factors of a LoRA on them."""
    stacks = {
        "int8": [Stack(empty(128, 1536, 2048, dtype=torch.int8), 2048, floats(128, 1536, 1))],
        "int4": [Stack(empty(128, 1536, 1024, dtype=torch.uint8), 2048, empty(128, 1536, 32), floats(16))],
        "lora": [Stack.plain(empty(128, 16, 2048)), Stack.plain(empty(128, 1536, 16))],
    }
    for stack in stacks[form]:
        grouped_product(empty(rows, stack.in_features), stack, Routing(integers(rows), 128))


def form(launch, *args, **options):
    return lambda empty: launch(empty, *args, **options)


FORMS = {
    "attention-llama": form(attend, 32, 8, 128),
    "attention-llama2": form(attend, 32, 32, 128),
    "attention-qwen2.5": form(attend, 28, 4, 128),
    "attention-qwen3.5": form(attend, 16, 4, 256),
    "attention-gemma2": form(attend, 16, 8, 256, softcap=50.0),
    "attention-gemma3": form(attend, 16, 8, 256),
    "attention-gemma4": form(attend, 32, 4, 512),
    "attention-gemma4-e4b": form(attend, 8, 2, 512),
    "attention-gemma4-12b": form(attend, 16, 1, 512),
    "attention-glm4": form(attend, 32, 2, 128),
    "attention-phi3": form(attend, 32, 32, 96),
    "attention-gpt-oss": form(attend, 64, 8, 64, sinks=True),
    "attention-deepseek": form(attend, 16, 16, 192, 128),
    "attention-starcoder": form(attend, 48, 1, 128),
    "attention-falcon": form(attend, 71, 1, 64),
    "norm-llama": form(norm, 4096),
    "norm-gemma": form(norm, 3840, residual=False),
    "norm-head": form(norm, 128, residual=False),
    "silu": form(gate, "silu", 14336),
    "gelu-tanh": form(gate, "gelu_tanh", 14336),
    "gelu": form(gate, "gelu", 10240, gated=False),
    "rope-llama": form(turn, 128, Rotation(64)),
    "rope-gemma3": form(turn, 256, Rotation(128), normed=True),
    "rope-gemma4": form(turn, 512, Rotation(256), normed=True),
    "rope-interleaved": form(turn, 96, Rotation(24, interleaved=True), normed=True),
    "lora-qkv": form(adapt, 4096, [4096, 1024, 1024]),
    "lora-gate-up": form(adapt, 4096, [14336, 14336]),
    "lora-down": form(adapt, 14336, [4096]),
    "delta-rule": advance,
    **{f"int8-{rows}": form(in_int8, rows, 4096, 6144) for rows in (1, 2, 4, 16, 32, 64)},
    **{f"int8-down-{rows}": form(in_int8, rows, 14336, 4096) for rows in (1, 2, 4, 16, 32, 64)},
    **{f"int8-bias-{rows}": form(in_int8, rows, 3584, 4608, bias=True) for rows in (1, 2, 4, 16, 32, 64)},
    **{
        f"experts-{kind}-{rows}": form(in_experts, rows, kind)
        for kind, rows in product(("int8", "int4", "lora"), (8, 512, 4096))
    },
}
# Between them these launch every kernel.
ON_EVERY_CARD = ("attention-llama", "norm-llama", "silu", "rope-llama", "lora-qkv", "delta-rule", "int8-16")
ON_EVERY_CARD += ("experts-int4-512",)
# The forms that come nearest to a limit, and those that only one card takes.
HARDEST = [
    *((T4, "float16", name) for name in ("attention-gemma4", "int8-1", "int8-4", "experts-int8-4096")),
    (T4, "float32", "attention-gemma4"),
    (H100, "bfloat16", "attention-gemma2"),
    (H100, "bfloat16", "int8-64"),
]


def cases():
    if os.environ.get("EVERY_KERNEL_FORM"):
        every = product(SHARED_MEMORY, ("float16", "bfloat16", "float32"), FORMS)
        return [case for case in every if case[:2] != (T4, "bfloat16")]
    usual = product(SHARED_MEMORY, ON_EVERY_CARD)
    return [(card, "float16" if card == T4 else "bfloat16", name) for card, name in usual] + HARDEST


def compiled(card, dtype, name):
    with compiled_for(card) as kernels:
        FORMS[name](partial(torch.empty, dtype=getattr(torch, dtype), device="meta"))
    return kernels


@pytest.mark.parametrize(("card", "dtype", "name"), cases())
def test_a_form_fits_the_card(card, dtype, name):
    assert compiled(card, dtype, name)


def test_no_kernel_of_the_package_is_left_out():
    sources = (path.read_text() for path in Path(handrail.__file__).parent.rglob("*.py"))
    written = {name for source in sources for name in re.findall(r"@triton\.jit.*\ndef ([a-z]\w*)", source)}
    assert {kernel.name for name in ON_EVERY_CARD for kernel in compiled(L4, "bfloat16", name)} == written


@pytest.mark.parametrize(("card", "dtype"), [(T4, "float16"), (T4, "float32"), (L4, "bfloat16")])
def test_tensor_cores_are_used_just_where_the_tiles_count_on_them(card, dtype):
    with compiled_for(card):
        expected = TritonKernel.on(torch.device("meta"), getattr(torch, dtype)).tensor_cores
    name = "attention-gemma4" if dtype == "float32" else "attention-llama"
    assert ("mma." in compiled(card, dtype, name)[0].asm["ptx"]) == expected


@pytest.mark.parametrize("card", SHARED_MEMORY)
def test_lora_reads_its_factors_in_wide_loads(card):
    for kernel in compiled(card, "float16" if card == T4 else "bfloat16", "lora-qkv"):
        assert "ld.global.v4" in kernel.asm["ptx"] and "ld.global.b16" not in kernel.asm["ptx"]


@triton.jit
def hold_a_whole_row(values, SIZE: tl.constexpr):
    at = values + tl.arange(0, SIZE)
    row = tl.load(at, volatile=True)
    tl.store(at, row / tl.sum(row, 0))


@triton.jit
def multiply_squares(values, SIZE: tl.constexpr, DEPTH: tl.constexpr):
    sides, depth = tl.arange(0, SIZE), tl.arange(0, DEPTH)
    left = tl.load(values + sides[:, None] * DEPTH + depth[None, :])
    right = tl.load(values + depth[:, None] * SIZE + sides[None, :])
    tl.store(values + sides[:, None] * SIZE + sides[None, :], tl.dot(left, right).to(tl.float16))


def test_a_planted_spill_is_caught():
    with compiled_for(T4), pytest.raises(AssertionError, match="hold_a_whole_row spills"):
        hold_a_whole_row[(1,)](floats(1), SIZE=512 * 32, num_warps=1)  # 512 values for a thread's 255 registers


def test_a_planted_excess_of_shared_memory_is_caught():
    with compiled_for(L4), pytest.raises(AssertionError, match="multiply_squares needs .* shared memory"):
        multiply_squares[(1,)](floats(1, dtype=torch.float16), SIZE=32, DEPTH=1024, num_warps=8)
