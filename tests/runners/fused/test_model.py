import copy
import platform
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

from handrail.checkpoint.versions import IS_5
from handrail.core.engine_request import EngineRequest
from handrail.core.prompt import TokenIds
from handrail.core.request import Request
from handrail.core.runner import Work
from handrail.core.sampling import SamplingParams
from handrail.engine.draft_policy import DraftPolicy
from handrail.engine.lookup_proposer import Draft, LookupProposer
from handrail.planning.cache_layout import CacheSize
from handrail.runners.fused import adapter
from handrail.runners.fused.formats import TIGHT
from handrail.runners.fused.machine import Target
from handrail.runners.fused.runner import FusedModel, FusedRunner
from handrail.runners.fused.support import decline_reason
from handrail.service.assembly import load_service
from tests.support.families import DESCRIBED, save_family
from tests.support.models import logits_of
from tests.support.runners import asking, assert_matches, serve
from tests.support.uploads import ROWS, edit_json, edit_tensors, gemma3, opened, small, upload, upload_adapter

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
DEEP = {"intermediate_size": 2700, "initializer_range": 0.1}
WINDOW = {"use_sliding_window": True, "sliding_window": 21}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [2.0, 4.0, 9.0]}
GEMMA = {"head_dim": 16, "sliding_window": 21, "tie_word_embeddings": True, "final_logit_softcapping": 4.0}
GEMMA4 = GEMMA | {"global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "initializer_range": 0.1}
PER_LAYER = {"vocab_size_per_layer_input": ROWS, "hidden_size_per_layer_input": 12, "use_double_wide_mlp": True}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_hidden_layers": 3, "head_dim": 16}
DELTA_NET |= {"linear_key_head_dim": 12, "linear_value_head_dim": 44, "initializer_range": 0.05}
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
MIXTURES = {
    "qwen3_moe": ("qwen3_moe", torch.bfloat16, EXPERTS | {"mlp_only_layers": [1], "num_hidden_layers": 3}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        torch.bfloat16,
        DELTA_NET | EXPERTS | {"full_attention_interval": 2, "shared_expert_intermediate_size": 24},
    ),
    "mixtral": ("mixtral", torch.float16, LOCAL_EXPERTS | DEEP | {"sliding_window": 37}),
    "granitemoe": ("granitemoe", torch.bfloat16, LOCAL_EXPERTS | MULTIPLIERS),
    "gpt_oss": ("gpt_oss", torch.bfloat16, LOCAL_EXPERTS | {"head_dim": 16, "sliding_window": 21, "swiglu_limit": 1.5}),
    "gemma4 with experts": (
        "gemma4_text",
        torch.bfloat16,
        GEMMA4 | PER_LAYER | EXPERTS | {"enable_moe_block": True, "top_k_experts": 3},
    ),
}
FAMILIES = MIXTURES | {
    "lfm2": ("lfm2", torch.bfloat16, {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "lfm2 with biases": ("lfm2", torch.float32, {"full_attn_idxs": [0], "conv_bias": True, "conv_L_cache": 4}),
    "llama": ("llama", torch.bfloat16, {"tie_word_embeddings": True, "rope_scaling": LLAMA3, "head_dim": 80}),
    "odd sizes": ("llama", torch.float32, ODD | BIASES),
    "mistral": ("mistral", torch.float16, DEEP | {"sliding_window": 37}),
    "qwen2": ("qwen2", torch.bfloat16, {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "rope_theta": 500.0}),
    "qwen3": ("qwen3", torch.bfloat16, {"head_dim": 20, "num_key_value_heads": 4, "rope_scaling": YARN}),
    "granite": ("granite", torch.bfloat16, MULTIPLIERS | BIASES | DEEP),
    "smollm3": ("smollm3", torch.bfloat16, BIASES | {"num_hidden_layers": 4, "tie_word_embeddings": True}),
    "smollm3 with a window": ("smollm3", torch.float16, WINDOW | {"no_rope_layers": [0, 1]}),
    "gemma2": ("gemma2", torch.bfloat16, GEMMA | DEEP | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3}),
    "gemma3": (
        "gemma3_text",
        torch.bfloat16,
        GEMMA | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": ("gemma4_text", torch.bfloat16, GEMMA4 | PER_LAYER),
    "gemma4 with keys as values": (
        "gemma4_unified_text",
        torch.bfloat16,
        GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0},
    ),
    "qwen3_5": ("qwen3_5_text", torch.bfloat16, DELTA_NET | {"full_attention_interval": 2}),
    "qwen3_5 in whole cache lines": (
        "qwen3_5_text",
        torch.bfloat16,
        DELTA_NET | {"linear_key_head_dim": 16, "linear_value_head_dim": 80, "linear_num_value_heads": 2},
    ),
    "phi3": (
        "phi3",
        torch.bfloat16,
        {"rope_scaling": LONGROPE, "original_max_position_embeddings": 40, "partial_rotary_factor": 0.75},
    ),
    "ministral": (
        "ministral",
        torch.bfloat16,
        {"head_dim": 16, "sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "ministral3": (
        "ministral3",
        torch.bfloat16,
        {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5}},
    ),
    "olmo2": ("olmo2", torch.float32, {"attention_bias": True}),
    "olmo3": ("olmo3", torch.bfloat16, {"num_hidden_layers": 4, "sliding_window": 21, "rope_scaling": YARN}),
}
WRAPPERS = {"gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen2_5_vl", "qwen3_5", "qwen3_vl"}
WRAPPERS |= {"idefics3", "llava", "qwen3_5_moe", "smolvlm"}
SPARE_BLOCK = 79


def built(family):
    model_type, dtype, options = FAMILIES[family]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    model = small(model_type, dtype=dtype, **copy.deepcopy(options))
    for name, tensor in model.state_dict().items():
        if name.endswith(("A_log", "layer_scalar")):  # a state that lasts, and a scalar that is not 1
            tensor.copy_(torch.empty_like(tensor).uniform_(*(-4, -1) if "A_log" in name else (0.5, 1)).to(dtype))
        if name.endswith(("router.scale", "per_expert_scale", "sinks", "_bias")) and "dt_bias" not in name:
            tensor.copy_(torch.empty_like(tensor).uniform_(0.5, 2).to(dtype))
        if model_type.startswith("gemma4") and "q_norm" in name:  # its scores have no other scale
            tensor /= 8
    return model


def saved(folder, family):
    model = built(family)
    upload(copy.deepcopy(model).to(FAMILIES[family][1]), folder)
    return model


def fused(folder, quantize="none", threads=2, target=None):
    checkpoint = opened(folder)
    assert decline_reason(checkpoint) is None
    return closing(FusedModel(checkpoint, quantize, CacheSize(80, 80, 80), threads, target or Target.host()))


def work(start=0, stop=None, first_block=0, ids=IDS, window=0):
    """Return a work that scores `ids[start:stop]`. With a `window`, blocks behind it belong to another sequence."""
    blocks, stop = list(range(first_block, first_block + len(ids) // 16 + 1))[::-1], stop or len(ids)
    behind = max(0, start - window + 1) // 16 if window else 0
    return Work(
        *(0, EngineRequest.from_token_ids(ids), ids, start, stop, blocks),
        score=True,
        window_table=[SPARE_BLOCK] * behind + [block + 1 for block in blocks[behind:]],
        state_source=first_block + start % 19 if start else None,
        state_targets=((stop, first_block + stop % 19),),
    )


def assert_same_bits_however_cut(model, ids=IDS, sizes=(*range(1, 14), 25, 60, 1, 102, 1), window=0):
    """Assert that cutting the prompt into chunks of `sizes` changes no bit of its logits, and return the logits.

    The chunks meet every tile height, run beside other sequences, and start over a cache full of NaN.
    """
    [whole] = [logits.copy() for logits in model.forward([work(ids=ids)])]
    model.cache.blocks[:] = model.cache.window_blocks[:] = model.cache.states[:-1] = np.nan
    start = 0
    for size in sizes:
        company = [work(0, size % 4, 0, IDS[::-1])] if size % 4 else []
        *_, part = model.forward([*company, work(start, start + size, 20, ids, window)])
        np.testing.assert_array_equal(part, whole[start : start + size])
        start += size
    assert start == len(ids)
    return whole


def test_every_family_is_compared():
    assert {model_type for model_type, _, _ in FAMILIES.values()} | WRAPPERS == set(DESCRIBED)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_those_of_transformers_and_do_not_depend_on_the_batch(tmp_path, family):
    reference = saved(tmp_path, family)
    with fused(tmp_path, threads=3) as model:
        logits = assert_same_bits_however_cut(model, window=opened(tmp_path).model_config.sliding_window)
        drafting = replace(work(0, 250, 20, IDS[:250]), draft=tuple(IDS[250:]), state_targets=((280, 20),), score=False)
        drafting = replace(drafting, block_table=range(20, 38), window_table=range(20, 38))
        nothing, last = model.forward([replace(work(0, 5, 40), score=False), drafting])
        np.testing.assert_array_equal(last, logits[249:])
        assert len(nothing) == 0
    np.testing.assert_allclose(logits, logits_of(reference, IDS), atol=2e-4)


@pytest.mark.parametrize("family", sorted(WRAPPERS))
def test_the_text_part_of_a_wrapper_equals_transformers(tmp_path, family):
    if not IS_5 and family != "gemma3":
        pytest.skip("the tiny wrappers are made for transformers 5")
    reference = save_family(family, tmp_path) if IS_5 else upload(gemma3(), tmp_path)
    ids = IDS[:60] + ([reference.config.image_token_id, 9] if family.startswith("gemma4") else [])
    with fused(tmp_path) as model:
        np.testing.assert_allclose(model.forward([work(ids=ids)])[0], logits_of(reference, ids), atol=2e-4)


@pytest.mark.once
def test_a_long_history_has_the_same_bits_whether_or_not_threads_share_it(tmp_path):
    options = {"head_dim": 16, "sliding_window": 300, "sliding_window_pattern": 2, "max_position_embeddings": 1024}
    reference, ids, results = upload(small("gemma3_text", **options), tmp_path), IDS * 3, []
    for threads in (1, 3):
        with fused(tmp_path, threads=threads) as model:
            assert model._decoder.num_splits(1, 1, len(ids), threads) == (4 if threads > 1 else 1)
            stops = [255, 257, 500, 530, 555, 556, 811, 812, 840] if threads > 1 else [280, 560, 840]
            parts = [work(start, stop, 0, ids, window=300) for start, stop in pairwise([0, *stops])]
            model.cache.window_blocks[:] = np.nan
            results.append(np.concatenate([model.forward([part])[0].copy() for part in parts]))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], logits_of(reference, ids), atol=2e-4)


@pytest.mark.once
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "mistral", "phi3"])
def test_a_request_gets_the_same_bits_alone_or_in_a_crowd_cached_or_cold_speculated_or_not(
    tmp_path, monkeypatch, family
):
    reference, stem = saved(tmp_path, family), IDS[:7] * 20
    # Two prompts pass LongRoPE's switch as they decode.
    prompts = [stem[:30], stem[:37], stem[:70] + IDS[40:45], stem[:100], stem[:70] + IDS[50:60]]
    requests = [asking(prompt, 24, seed=1, do_sample=True) for prompt in prompts]

    def run(rounds, **settings):
        replies, stats = serve(FusedRunner(opened(tmp_path, threads=2, **settings)), *rounds, **settings)
        return replies, stats, [[(token.id, token.logprob) for token in reply.tokens] for reply in replies]

    plain = {"prefix_cache": False, "speculation": False}
    alone, _, expected = run([[request] for request in (*requests, asking(stem[:33], 12))], **plain)
    assert_matches(reference, alone[-1:], stepwise=True)
    texts = [[*reply.request.prompt_token_ids, *(token.id for token in reply.tokens)] for reply in alone]

    def propose(proposer, limit, least_chance):
        """Draft two right tokens and then a wrong one."""
        ids = list(map(ord, proposer._text))
        text = next(text for text in texts if text[: len(ids)] == ids)
        draft = (*text[len(ids) : len(ids) + 2], 0)[:limit]
        return Draft(draft, (1.0,) * len(draft))

    monkeypatch.setattr(LookupProposer, "propose", propose)
    monkeypatch.setattr("handrail.engine.step_times.StepTimes.record", lambda *_: None)
    replies, stats, tokens = run([requests, *([request] for request in requests)], cache_tokens=256)
    assert tokens == expected[:-1] * 2
    assert any(reply.ending.num_cached_tokens for reply in replies)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.once
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "phi3"])
def test_a_draft_model_in_the_same_cache_changes_no_bit(tmp_path, monkeypatch, family):
    saved(tmp_path, family)
    monkeypatch.setattr(DraftPolicy, "goes_on", lambda _, rows, *__: rows < 5)  # on so small a model no draft would pay
    monkeypatch.setattr(DraftPolicy, "keeps", lambda *_: True)
    params = SamplingParams.parse({"max_new_tokens": 40, "details": True, "ignore_eos": True, "do_sample": False})
    results = []
    for settings in ({"speculation": False}, {"draft_model": "self"}):
        with closing(load_service(str(tmp_path), settings)) as service:
            replies = [service.generate([Request(TokenIds(IDS[:length]), params)])[0] for length in (25, 50)]
            results.append([(token.id, token.logprob) for reply in replies for token in reply.tokens])
    assert results[0] == results[1]
    assert 0 < service.engine.stats.accepted_tokens < service.engine.stats.drafted_tokens


@pytest.mark.once
def test_gemma4_as_published(tmp_path):
    """The files name the full layers' sizes in an older form, and hold weights for keys that are never computed."""
    reference = saved(tmp_path, "gemma4")
    edit_json(tmp_path / "config.json", drop=("per_layer_config",), global_head_dim=32)
    spare = {"model.layers.3.self_attn.k_proj.weight": torch.ones(64, 32)}
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | spare)
    with fused(tmp_path) as model:
        np.testing.assert_allclose(model.forward([work()])[0], logits_of(reference, IDS), atol=2e-4)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma2", "gemma4", "phi3", "olmo2"])
def test_dora_on_every_linear_layer_equals_peft(tmp_path, monkeypatch, family):
    options = {"r": 3, "lora_alpha": 1, "target_modules": "all-linear", "use_dora": True}
    reference = upload_adapter(tmp_path / "adapter", tmp_path / "base", model=built(family), **options)
    monkeypatch.setattr(adapter, "_SHARD_VALUES", 32 * 50)
    with fused(tmp_path / "adapter") as model:
        np.testing.assert_allclose(model.forward([work()])[0], logits_of(reference, IDS), atol=3e-4)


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
@pytest.mark.parametrize("family", ["qwen3", "granite", "smollm3 with a window", "qwen3_5", "gemma4", "phi3"])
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
        ("gemma2", {"hidden_activation": "relu"}, "relu"),
    ],
)
def test_what_is_not_implemented_is_declined_by_name(tmp_path, model_type, options, cause):
    upload(small(model_type, **options), tmp_path)
    assert cause in decline_reason(opened(tmp_path))
