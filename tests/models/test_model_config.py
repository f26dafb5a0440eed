import pytest
import torch
import transformers

from handrail.models import MODEL_TYPES, model_config

SIZES = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 80, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 32, "pad_token_id": 0}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
# Every family meets every option: one that transformers ignores there must be ignored too.
OPTIONS = {
    "defaults": {},
    "biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "heads": {"head_dim": 6, "num_key_value_heads": 2, "tie_word_embeddings": False, "rms_norm_eps": 0.01},
    "window": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "rope": {"rope_theta": 500.0, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
}


def config_of(model_type, options):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    return transformers.AutoConfig.for_model(model_type, **SIZES | options)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_description_is_of_the_model_that_transformers_builds(model_type, options):
    config = config_of(model_type, options)
    described, model = model_config(config.to_dict()), transformers.AutoModelForCausalLM.from_config(config)
    assert described.unsupported is None
    assert described.tensor_shapes() == {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert described.linears == {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    first, last = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    assert model.get_parameter(described.embeddings) is first
    assert model.get_parameter(described.output) is last
    assert described.tie_word_embeddings == (first is last)
    assert described.norm.eps == model.model.norm.variance_epsilon
    assert [layer.attention.scale for layer in described.layers] == [x.self_attn.scaling for x in model.model.layers]
    cache = model(torch.tensor([[1]]), use_cache=True).past_key_values
    assert described.kv_values_per_token == sum(keys.numel() + values.numel() for keys, values, *_ in cache)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_values_that_a_file_leaves_out_have_the_defaults_of_transformers(model_type, options):
    saved = SIZES | options | {"model_type": model_type}
    assert model_config(saved) == model_config(config_of(model_type, options).to_dict())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "RoPE of type dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": None}}, "RoPE of type yarn"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "chunked_attention"] * 2}, "layer_types ['chunked_attention']"),
        ({"is_causal": False}, "attention that is not causal"),
    ],
)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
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
    ],
)
def test_there_is_no_description_where_the_shapes_cannot_be_told(options):
    assert model_config(SIZES | {"model_type": "llama"} | options) is None


def test_smollm3_layers_that_slide_without_a_window_are_not_guessed_at():
    saved = SIZES | {"model_type": "smollm3", "layer_types": ["sliding_attention"] * 4, "sliding_window": 9}
    assert "sliding window is off" in model_config(saved).unsupported
    assert model_config(saved | {"use_sliding_window": True}).unsupported is None
