"""Tiny models of each family that is written as GGUF, with the options that the file must carry."""

from tests.support.families import save_family
from tests.support.uploads import gemma3, small, upload

GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 6, "tie_word_embeddings": True}
GRANITE = {"embedding_multiplier": 2.0, "residual_multiplier": 0.6, "logits_scaling": 1.5, "attention_multiplier": 0.2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0]}
MINISTRAL3 = YARN | {"rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
MINISTRAL3 |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
DELTA_NET = {"num_hidden_layers": 4, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
LINEAR = {"rope_type": "linear", "factor": 4.0}


def by_layer(full, sliding_theta):
    sliding = {"rope_type": "default", "rope_theta": sliding_theta}
    return {"rope_parameters": {"full_attention": full | {"rope_theta": 5e3}, "sliding_attention": sliding}}


MODELS = [
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 5e3}}),
    ("llama", {"rope_parameters": LINEAR | {"rope_theta": 1e4}}),
    ("mistral", {}),
    ("ministral", {"head_dim": 8, "sliding_window": 300, "layer_types": ["full_attention", "sliding_attention"]}),
    ("ministral3", {"head_dim": 8, "rope_parameters": MINISTRAL3}),
    ("mistral3", None),
    ("mixtral", EXPERTS),
    ("qwen3_5_text", DELTA_NET),
    ("qwen3_5_moe_text", DELTA_NET | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    ("qwen3_5", None),
    ("qwen3_5_moe", None),
    ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    ("qwen3", {"head_dim": 16, "rope_parameters": YARN | {"rope_theta": 1e4, "attention_factor": 1.4}}),
    ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}),
    ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    ("gemma2", GEMMA | {"num_hidden_layers": 46, "query_pre_attn_scalar": 8, "initializer_range": 0.1}),
    ("gemma3_text", GEMMA | {"num_hidden_layers": 7, "tie_word_embeddings": False} | by_layer(LINEAR, 100.0)),
    ("gemma3", {}),
    ("phi3", {}),
    ("phi3", {"original_max_position_embeddings": 256, "rope_parameters": LONG | {"partial_rotary_factor": 0.75}}),
    ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    ("granitemoe", GRANITE | EXPERTS),
    ("smollm3", {"num_hidden_layers": 5}),
    ("olmo2", {"tie_word_embeddings": True}),
    ("olmo3", {"num_hidden_layers": 5, "sliding_window": 6} | by_layer(YARN, 5e3)),
    ("lfm2", {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_multiple_of": 16}),
]


def save_model(family, options, folder):
    """Without options, the family is a multimodal wrapper. Return transformers' model."""
    if options is None:
        return save_family(family, folder)
    if family == "gemma3":
        return upload(gemma3(query_pre_attn_scalar=8, num_hidden_layers=6), folder)
    return upload(small(family, **options), folder)
