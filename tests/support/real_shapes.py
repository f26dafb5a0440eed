"""The configs of some well-known models, at their real sizes."""

from functools import partial

import torch
import transformers

from handrail.hf.experts.forward import RoundedExperts, is_experts, oriented, run_experts
from handrail.hf.experts.stack import Stack
from handrail.hf.int8.linear import Int8Linear

_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings")


def _text(model_type, sizes, heads, tied=False, **options):
    values = dict(zip((*_SIZES, *_HEADS), (*sizes, *heads), strict=True))
    return {"model_type": model_type, **values, "tie_word_embeddings": tied, **options}


TEXT_MODELS = {
    "Llama-3.1-8B": _text("llama", (128_256, 4096, 14_336, 32, 131_072), (32, 8, 128)),
    "Qwen3.5-9B": _text(
        "qwen3_5_text",
        (248_320, 4096, 12_288, 32, 262_144),
        (16, 4, 256),
        linear_num_value_heads=32,
        linear_num_key_heads=16,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    ),
    "Gemma-3-12B": _text("gemma3_text", (262_208, 3840, 15_360, 48, 131_072), (16, 8, 256), True, sliding_window=1024),
    "Qwen3-30B-A3B": _text(
        "qwen3_moe",
        (151_936, 2048, 6144, 48, 40_960),
        (32, 4, 128),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
    ),
    "Granite-3.1-3B-A800M": _text(
        "granitemoe", (49_155, 1536, 512, 32, 131_072), (24, 8, 64), True, num_local_experts=40, num_experts_per_tok=8
    ),
    "gpt-oss-20b": _text("gpt_oss", (201_088, 2880, 2880, 24, 131_072), (64, 8, 64), num_local_experts=32),
    "Gemma-2-9B": _text("gemma2", (256_000, 3584, 14_336, 42, 8192), (16, 8, 256), True),
    "Phi-4": _text("phi3", (100_352, 5120, 17_920, 40, 16_384), (40, 10, 128)),  # its projections are stored joined
    "StarCoder2-7B": _text("starcoder2", (49_152, 4608, 18_432, 32, 16_384), (36, 4, 128), True),  # has no description
}
# The layers after which a model's kinds of layer repeat.
PERIODS = {"Qwen3.5-9B": 4, "Gemma-3-12B": 6, "gpt-oss-20b": 2, "Gemma-2-9B": 2}
_WRAPPERS = {
    "Qwen3.5-9B": ("qwen3_5", {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 4096}),
    "Gemma-3-12B": (
        "gemma3",
        {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
        | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    ),
}


def real_config(name, **changes):
    """The text model's config."""
    return transformers.AutoConfig.for_model(**TEXT_MODELS[name] | changes)


def published_config(name):
    """The config as it is on the Hub, with any vision tower."""
    if name not in _WRAPPERS:
        return real_config(name)
    model_type, tower = _WRAPPERS[name]
    text = TEXT_MODELS[name]
    tied = text["tie_word_embeddings"]
    return transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower, tie_word_embeddings=tied
    )


def meta_model(config, dtype, int8=False):
    """A model whose tensors have no values. With `int8`, the linear layers that Handrail rounds are rounded."""
    kind = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(config, dtype=dtype).eval().requires_grad_(False)
        decoder = model.get_decoder()
        for name, layer in list(decoder.named_modules()) if int8 else ():
            if isinstance(layer, torch.nn.Linear):
                weight, scale = torch.empty(layer.weight.shape, dtype=torch.int8), torch.empty(layer.out_features)
                decoder.set_submodule(name, Int8Linear(weight, scale, layer.bias))
            elif is_experts(layer):
                _round_experts(layer)
    model.is_quantized = int8
    return model


def _round_experts(module):
    module.rounded, module.forward = RoundedExperts(), partial(run_experts, module, {})
    for name in ("gate_up_proj", "down_proj"):
        shape = oriented(module, getattr(module, name)).shape
        module.rounded.stacks[name] = Stack(torch.empty(shape, dtype=torch.int8), shape[2], torch.empty(*shape[:2], 1))
