import copy
import platform
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from handrail.core.request import Request
from handrail.core.runner import Work
from handrail.models import MODEL_TYPES
from handrail.runners.fused.formats import TIGHT
from handrail.runners.fused.machine import Target
from handrail.runners.fused.runner import FusedModel
from handrail.runners.fused.support import decline_reason
from tests.support.models import logits_of
from tests.support.uploads import ROWS, edit_json, opened, small, upload, upload_adapter

IDS = np.random.default_rng(0).integers(4, ROWS, 280).tolist()
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
ODD = {"hidden_size": 42, "intermediate_size": 77, "num_attention_heads": 7, "num_key_value_heads": 1}
BIASES = {"attention_bias": True, "mlp_bias": True}
MULTIPLIERS = {
    "embedding_multiplier": 12,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.3,
    "logits_scaling": 0.6,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 21}
FAMILIES = {
    "llama": ("llama", torch.bfloat16, {"tie_word_embeddings": True, "rope_scaling": LLAMA3, "head_dim": 80}),
    "odd sizes": ("llama", torch.float32, ODD | BIASES),
    "mistral": ("mistral", torch.float16, {"sliding_window": 37, "intermediate_size": 2700, "initializer_range": 0.1}),
    "qwen2": ("qwen2", torch.bfloat16, {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "rope_theta": 500.0}),
    "qwen3": ("qwen3", torch.bfloat16, {"head_dim": 20, "num_key_value_heads": 4}),
    "granite": (
        "granite",
        torch.bfloat16,
        MULTIPLIERS | BIASES | {"intermediate_size": 2700, "initializer_range": 0.1},
    ),
    "smollm3": ("smollm3", torch.bfloat16, BIASES | {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "smollm3 with a window": ("smollm3", torch.float16, WINDOW | {"no_rope_layers": [0, 1]}),
}


def built(family):
    model_type, dtype, options = FAMILIES[family]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    return small(model_type, dtype=dtype, **options)


def saved(folder, family):
    model = built(family)
    upload(copy.deepcopy(model).to(FAMILIES[family][1]), folder)
    return model


def fused(folder, quantize="none", threads=2, target=None):
    checkpoint = opened(folder)
    assert decline_reason(checkpoint) is None
    return closing(FusedModel(checkpoint, quantize, 80, threads, target or Target.host()))


def work(start=0, stop=None, first_block=0, ids=IDS):
    blocks = list(range(first_block, first_block + 18))[::-1]
    return Work(0, Request.from_token_ids(ids), ids, start, stop or len(ids), blocks, score=True)


def assert_same_bits_however_cut(model):
    """Returns the logits. Every tile height is met, among other sequences, over a cache full of NaN."""
    [whole] = [logits.copy() for logits in model.forward([work()])]
    model.cache.blocks[:] = np.nan
    start = 0
    for size in [*range(1, 14), 25, 60, 1, 103]:
        company = [work(0, size % 4, 40, IDS[::-1])] if size % 4 else []
        *_, part = model.forward([*company, work(start, start + size, 20)])
        np.testing.assert_array_equal(part, whole[start : start + size])
        start += size
    assert start == len(IDS)
    return whole


def test_every_family_is_compared():
    assert {model_type for model_type, _, _ in FAMILIES.values()} == set(MODEL_TYPES)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_those_of_transformers_and_do_not_depend_on_the_batch(tmp_path, family):
    reference = saved(tmp_path, family)
    with fused(tmp_path, threads=3) as model:
        logits = assert_same_bits_however_cut(model)
        last, nothing = model.forward([replace(work(), score=False), replace(work(0, 5, 40), score=False)])
        np.testing.assert_array_equal(last, logits[-1:])
        assert len(nothing) == 0
    np.testing.assert_allclose(logits, logits_of(reference, IDS), atol=2e-4)


@pytest.mark.once  # transformers 4.51.3 puts the window on the wrong layers of Qwen, so it is no oracle here
def test_qwen_has_its_window_on_the_later_layers(tmp_path):
    reference = upload(small("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1), tmp_path)
    edit_json(tmp_path / "config.json", drop=("layer_types",))
    with fused(tmp_path) as model:
        np.testing.assert_allclose(model.forward([work()])[0], logits_of(reference, IDS), atol=2e-4)


@pytest.mark.parametrize(
    ("family", "narrow"), [(None, False), (None, True), ("granite", False), ("smollm3 with a window", False)]
)
def test_lora_of_odd_ranks_on_every_layer_equals_peft(tmp_path, family, narrow):
    modules = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]
    options = {"r": 3, "lora_alpha": 2, "rank_pattern": {"k_proj": 6}, "target_modules": modules}
    reference = upload_adapter(tmp_path / "adapter", tmp_path / "base", model=family and built(family), **options)
    plainest = Target(Target.host().triple, "generic", frozenset())
    with fused(tmp_path / "adapter", target=plainest if narrow else None) as model:
        np.testing.assert_allclose(assert_same_bits_however_cut(model), logits_of(reference, IDS), atol=3e-4)


@pytest.mark.once
@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs code for older x86 processors")
@pytest.mark.parametrize(
    ("cpu", "features", "family"), [("haswell", "avx avx2 fma f16c", "llama"), ("x86-64", "sse2", "mistral")]
)
def test_narrower_vectors_give_the_same_model(tmp_path, cpu, features, family):
    host = Target.host()
    if not set(features.split()) <= host.features:
        pytest.skip(f"this processor lacks {features}")
    reference = saved(tmp_path, family)
    with fused(tmp_path, threads=1, target=Target(host.triple, cpu, frozenset(features.split()))) as model:
        np.testing.assert_allclose(assert_same_bits_however_cut(model), logits_of(reference, IDS), atol=2e-4)


class Wide(Target):
    """The kernels for AVX-512, which alone read bfloat16 in 12 bits, in this processor's instructions."""

    def machine(self):
        return Target.host().machine()


@pytest.mark.once
def test_the_widest_vectors_and_twelve_bit_weights_give_the_same_model(tmp_path):
    host, reference = Target.host(), saved(tmp_path, "llama")
    with fused(tmp_path, threads=1, target=Wide(host.triple, host.cpu, host.features | {"avx512f"})) as model:
        assert TIGHT in {getattr(kernel, "format", None) for kernel in model.program.kernels}
        np.testing.assert_allclose(assert_same_bits_however_cut(model), logits_of(reference, IDS), atol=2e-4)


@pytest.mark.once
@pytest.mark.parametrize(("quantize", "least", "most"), [("int8", 1e-3, 0.05), ("int4", 0.03, 0.45)])
@pytest.mark.parametrize("family", ["qwen3", "granite", "smollm3 with a window"])
def test_lighter_weights_are_close_and_repeatable(tmp_path, family, quantize, least, most):
    expected = logits_of(saved(tmp_path, family), IDS)
    with fused(tmp_path, quantize) as model:
        logits = assert_same_bits_however_cut(model)
    assert least < np.linalg.norm(logits - expected) / np.linalg.norm(expected) < most


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("gemma", {}, "gemma"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, "yarn"),
    ],
)
def test_what_is_not_implemented_is_declined_by_name(tmp_path, model_type, options, cause):
    upload(small(model_type, **options), tmp_path)
    assert cause in decline_reason(opened(tmp_path))
