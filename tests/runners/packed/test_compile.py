"""Each of `packed`'s Triton kernels becomes machine code for each card, in real models' shapes, and fits the card."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from handrail.runners.packed.adapters import Columns
from handrail.runners.packed.batch import Batch, head_length
from handrail.runners.packed.kv_cache import AttentionParams
from tests.support.triton import SHARED_MEMORY, compiled_for

# isort: split
from handrail.runners.packed.fusion.activation import activate
from handrail.runners.packed.fusion.norm import NormParams, rms_norm
from handrail.runners.packed.fusion.rope import Rotation, rope_and_store
from handrail.runners.packed.lora_kernel import add_tiles
from handrail.runners.packed.triton_kernel import TritonKernel

pytestmark = pytest.mark.once


def attend(capability, dtype, query_heads, heads, size, params, monkeypatch):
    """Once to decode and once to prefill."""
    card = SimpleNamespace(major=capability // 10, multi_processor_count=40)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    kernel, empty = TritonKernel.on(torch.device("meta"), dtype), partial(torch.empty, dtype=dtype, device="meta")
    cache = empty(64, heads, size)
    for prefill in (False, True):
        batch = Batch.over(torch.zeros(head_length(2) + 1, dtype=torch.long), 2, 0, prefill=prefill)
        kernel(batch)(empty(2, query_heads, size), cache, cache, params)
    return kernel


def turn(empty, size, rotation, norms):
    angles, query, key = (empty(1, 2, size), empty(1, 2, size)), empty(2, 32, size), empty(2, 8, size)
    rope_and_store(angles, rotation, norms, query, key, key, key, key, torch.zeros(2, dtype=torch.long))


def adapt(empty, depth, widths):
    numbers = torch.zeros(3, 3, dtype=torch.long)
    add_tiles(empty(2, depth), empty(2, sum(widths)), Columns((), widths, numbers, empty(1)), numbers, 512)


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_a_llama_layer(capability, monkeypatch):
    dtype = torch.float16 if capability < 80 else torch.bfloat16
    empty = partial(torch.empty, dtype=dtype, device="meta")
    with compiled_for(capability) as kernels:
        kernel = attend(capability, dtype, 32, 8, 128, AttentionParams(0.09), monkeypatch)
        rms_norm(empty(2, 4096), empty(2, 4096), NormParams(empty(4096), 1e-5, 0.0))
        activate("silu", *empty(2, 2 * 14336).chunk(2, dim=1))
        turn(empty, 128, Rotation(64), ())
        adapt(empty, 4096, [4096, 1024, 1024])
    names = {"attend_split", "merge_splits", "add_and_norm", "activate_and_multiply", "turn_and_store"}
    assert {compiled.name for compiled in kernels} == names | {"shrink", "expand"}
    assert all("ld.global.v4" in it.asm["ptx"] and "ld.global.b16" not in it.asm["ptx"] for it in kernels[-2:])
    assert ("mma." in kernels[0].asm["ptx"]) == kernel.tensor_cores


def test_the_other_forms_on_the_smallest_card(monkeypatch):
    empty = partial(torch.empty, dtype=torch.float16, device="meta")
    with compiled_for(75) as kernels:
        attend(75, torch.float16, 16, 8, 256, AttentionParams(0.06, 4096, 50.0, empty(16)), monkeypatch)
        rms_norm(empty(2, 3584), None, NormParams(empty(3584), 1e-6, 1.0))
        activate("gelu_tanh", empty(2, 14336), empty(2, 14336))
        activate("gelu", empty(2, 10240))
        turn(empty, 96, Rotation(24, interleaved=True), [NormParams(empty(96), 1e-6, 1.0)] * 2)
        attend(75, torch.float16, 32, 4, 512, AttentionParams(1.0), monkeypatch)  # Gemma 4's full-attention layers
    assert len(kernels) == 12
