import copy
import json

import numpy as np
import pytest
import torch
import transformers

from handrail.checkpoint import versions
from handrail.checkpoint.config import CheckpointConfig
from handrail.checkpoint.layout import describe_model
from handrail.hf.architecture import empty_model
from handrail.models import model_config
from handrail.models.config import Attention
from tests.support.families import DESCRIBED

WRAPPERS = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen2_5_vl", "qwen3_5", "qwen3_vl")
WRAPPERS += ("idefics3", "llava", "qwen3_5_moe", "smolvlm")
TEXT_TYPES = [model_type for model_type in DESCRIBED if model_type not in WRAPPERS]
SIZES = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 80, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 32, "pad_token_id": 0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
# Every family meets every option: one that transformers ignores there must be ignored too.
OPTIONS = {
    "defaults": {},
    "biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "heads": {"head_dim": 8, "num_key_value_heads": 2, "tie_word_embeddings": False, "rms_norm_eps": 0.01},
    "window": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "rope": {"rope_theta": 500.0, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}
FACTORS = {"short_factor": np.linspace(1, 2, 48).tolist(), "long_factor": np.linspace(1, 60, 48).tolist()}
LONG = {"hidden_size": 4096, "max_position_embeddings": 131_072}


def config_of(model_type, options):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    if model_type.startswith(("phi3", "gemma4", "olmo2")) and options is OPTIONS["rope"]:
        pytest.skip("a version of transformers refuses this rope_scaling for the family")
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(saved_values(model_type, options)))


def saved_values(model_type, options):
    """Qwen2.5-VL is published with the text part's values at the top."""
    if model_type == "ministral":  # transformers' class cannot be built without it
        return SIZES | {"head_dim": 4} | options
    if model_type == "llava":  # transformers 4.51 has a default for this, which it then ignores
        return {"text_config": SIZES | options, "tie_word_embeddings": False}
    return (
        {"text_config": SIZES | options} if model_type in WRAPPERS and model_type != "qwen2_5_vl" else SIZES | options
    )


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("model_type", TEXT_TYPES)
def test_the_description_is_of_the_model_that_transformers_builds(model_type, options):
    config = config_of(model_type, options)
    described, model = model_config(config.to_dict()), empty_model(CheckpointConfig(config), trusted=False)
    if described.mixtures and not versions.IS_5:
        pytest.skip("transformers 4 builds experts otherwise, so a mixture's layout is taken from it")
    assert_describes(described, model)
    norm = model.get_submodule(described.norm.name)
    assert described.norm.eps == getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    for ours, theirs in zip(described.layers, model.model.layers, strict=True):
        assert not isinstance(ours.attention, Attention) or ours.attention.scale == theirs.self_attn.scaling


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("model_type", WRAPPERS)
def test_a_wrappers_description_has_the_names_of_the_installed_transformers(model_type, tied):
    config = config_of(model_type, {})
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = tied
    assert_describes(
        describe_model(CheckpointConfig(config), trusted=False), empty_model(CheckpointConfig(config), trusted=False)
    )


def assert_describes(described, model):
    assert described.unsupported is None
    assert described.tensor_shapes() == {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert described.linears == {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    first, last = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    assert model.get_parameter(described.embeddings) is first
    assert model.get_parameter(described.output) is last
    assert described.tie_word_embeddings == (first is last)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("model_type", DESCRIBED)
def test_values_that_a_file_leaves_out_have_the_defaults_of_transformers(model_type, options):
    described = model_config(saved_values(model_type, options) | {"model_type": model_type})
    assert described is not None
    assert described == model_config(json.loads(config_of(model_type, options).to_json_string(use_diff=False)))


def test_gemma3_as_published_leaves_out_most_sizes():
    text = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34, "sliding_window": 1024}
    saved = {"model_type": "gemma3", "text_config": text | {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}}
    described = model_config(saved)
    assert described == model_config(transformers.Gemma3Config(**copy.deepcopy(saved)).to_dict())
    assert (described.kv_values_per_token, described.window_values_per_token) == (34 * 2048, 29 * 2048)


@pytest.mark.once
def test_recurrent_layers_have_a_state_in_place_of_keys_and_values():
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 8}
    config = config_of("qwen3_5_text", sizes)
    described = model_config(config.to_dict())
    assert described.kv_values_per_token == 2 * 4 * 8  # one layer in four
    assert described.state_values == 3 * (4 * 128 * 128 + 3 * (2 + 2 + 4) * 128)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"rope_theta": 500_000.0, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}}),
        ("qwen3", {"rope_theta": 1_000_000.0, "rope_scaling": YARN}),
        ("qwen2", {"rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 16.0, "beta_slow": 2.0}}),
        ("ministral3", {"max_position_embeddings": 262_144}),
        ("phi3", {"partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope"} | FACTORS}),
        ("qwen3_5_text", {"rope_theta": 10_000_000.0}),
        ("gemma4_text", {}),
    ],
)
@pytest.mark.parametrize("length", [4096, 4097])
def test_rope_of_published_sizes_has_the_angles_of_transformers(model_type, options, length):
    config = config_of(model_type, LONG | options)
    rope = model_config(config.to_dict()).attentions[-1].rope
    theirs = type(empty_model(CheckpointConfig(config), trusted=False).model.rotary_emb)(config)
    layer_type = ["full_attention"] if model_type == "gemma4_text" else []
    cos, sin = (
        each[0, 0, : rope.dim // 2] for each in theirs(torch.ones(1), torch.tensor([[length - 1]]), *layer_type)
    )
    radians = (np.float32(length - 1) * rope.inv_freq(long=length > (rope.switch or length))).astype(np.float64)
    # torch's power is off by a rounding step in a few of the frequencies.
    np.testing.assert_allclose(np.cos(radians) * rope.amplitude(), cos, atol=5e-4)
    np.testing.assert_allclose(np.sin(radians) * rope.amplitude(), sin, atol=5e-4)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE of type dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "chunked_attention"] * 2}, "layer_types ['chunked_attention']"),
        ({"is_causal": False}, "attention that is not causal"),
    ],
)
@pytest.mark.parametrize("model_type", ["granite", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3"])
def test_an_option_that_cannot_be_described_is_named_and_the_shapes_hold(model_type, options, cause):
    saved = SIZES | {"model_type": model_type}
    described = model_config(saved | options)
    assert described.unsupported == cause
    assert described.tensor_shapes() == model_config(saved).tensor_shapes()


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "gpt2"},
        {"model_type": "base"},
        {"model_type": None},
        {"per_layer_config": {"1": {"intermediate_size": 8}}},
        {"intermediate_size": None},
        {"num_attention_heads": 0},
        {"num_attention_heads": 256},
        {"layer_types": ["full_attention"]},
        {"model_type": "smollm3", "no_rope_layers": [1]},
        {"model_type": "gemma4_text", "enable_moe_block": True},
        {"model_type": "gemma4_text", "num_kv_shared_layers": 1},  # the one full layer has none to borrow from
        {"model_type": "gemma4_text", "per_layer_config": {"1": {"intermediate_size": 8}}},
        {"model_type": "mistral3", "text_config": SIZES | {"model_type": "mistral4"}},
        {"model_type": "phi3", "rope_scaling": {"type": "longrope"} | FACTORS},
    ],
)
def test_there_is_no_description_where_the_shapes_cannot_be_told(options):
    assert model_config(SIZES | {"model_type": "llama"} | options) is None


def test_smollm3_layers_that_slide_without_a_window_are_not_guessed_at():
    saved = SIZES | {"model_type": "smollm3", "layer_types": ["sliding_attention"] * 4, "sliding_window": 9}
    assert "sliding window is off" in model_config(saved).unsupported
    assert model_config(saved | {"use_sliding_window": True}).unsupported is None
