"""A tiny random model of any family in the installed transformers, saved as its publisher saves it.

A family's default config is shrunk by the rules below, which go by the names of its options. `OVERRIDES` adds what
the published models have and the defaults lack.
"""

import copy
import itertools
import re
from contextlib import contextmanager
from unittest import mock

import peft
import torch
import transformers
from transformers.models.auto import modeling_auto

from handrail.models import MODEL_TYPES, is_described
from tests.support.uploads import ROWS, edit_json, write_tokenizer

DESCRIBED = list(filter(is_described, MODEL_TYPES))  # the families that `fused` runs

# A family in both tables is published as the wrapper, with its towers.
_NAMES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
FAMILIES = dict(sorted(_NAMES.items()))
VOCAB_SIZE = ROWS + 60  # the rows beyond the tokenizer's are for placeholders of images and the like
LAYERS, HEADS, HEAD_SIZE, WINDOW, CONTEXT = 4, 4, 16, 16, 1024
MAX_PARAMETERS = 80_000_000

_DEPTH = r"(conf_)?num_hidden_layers|(decoder_)?num_layers|n_layers?|depth|(num_)?(en|de)coder_layers"
_WIDTH = r"hidden_size|d_model|n_embd|emb_dim|embed_dim"
_OTHER_WIDTHS = r".*(hidden_size.*|(hidden|output|out|proj.*)_dim)"
_HEADS = r"(num_|n_)?((swa|sliding|conf|encoder|decoder)_)?(num_)?(attention_)?heads?"
_KV_HEADS = r"(swa_)?num_(key_value|kv)_heads|num_query_groups|kv_n_heads"
_HEAD_SIZE = r"((swa|global|attention|v|swa_v)_)?head_dim|kv_channels|d_head|dim_head|d_kv"
# The most that an option may be. The first pattern that matches its name counts.
_LIMITS = {
    r"(unpadded_|decoder_)?vocab_size(_per_layer_input)?": VOCAB_SIZE,
    r".*vocab.*|codebook_size|num_embeddings": 64,
    r"max_position_embeddings|(n|max_target)_positions|n_ctx|max_seq_len|model_max_length|context_length": CONTEXT,
    r"original_max_position_embeddings": CONTEXT // 4,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size|local_attention|floor_scale": WINDOW,
    r"(mamba_)?chunk_size|index_topk|indexer_budget": 32,
    r"num_experts_per_tok(en)?|moe_top_?k|top_k_experts|moe_k|zero_expert_num|(n|num)_(expert_)?groups?": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|max_window_layers": LAYERS // 2,
    r"(moe|expert|shared?)_.*(size|dim)|.*_rank|hc_lowrank": 32,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|mlp_dim|d_ff|dff|dim_ff|d_inner|feed_forward_size": 96,
    r"linear_num_key_heads|index(er)?_(n|num)_heads": 2,
    r"linear_num_(value_)?heads": HEADS,
    r"linear_.*head_dim|(mamba_d|ssm)_state(_size)?|state_size|hidden_size_per_layer_input": 16,
}
_TOWERS = r".*(vis(ion|ual)|image|audio|speech|multi_?modal|projector|connector|vqmodel|qformer|perceiver).*"

_HEAD = {"head_dim": HEAD_SIZE}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, "num_key_value_heads": HEADS}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}


def _sections(*sizes, **more):
    """M-RoPE divides a head's frequencies among time, height and width."""
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes), **more}}


# By the `model_type` of a config or a sub-config.
OVERRIDES = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "chameleon": {"vocabulary_map": {"<image>": ROWS}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": _EXPERTS | {"mlp_layer_types": ["dense", "sparse"] * 2, "n_group": 1, "topk_group": 1},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "gemma3n_audio": {"vocab_size": 16, "vocab_offset": VOCAB_SIZE - 16},
    "gemma3n_vision": {"vocab_size": 16, "vocab_offset": VOCAB_SIZE - 32},
    "gemma4": {
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 8},
        "audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32},
    },
    "gemma4_text": {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0},
    "glm4v_moe_text": _HEAD | _sections(2, 1, 1, partial_rotary_factor=0.5),
    "glm4v_text": _sections(2, 3, 3),
    "granite": {"embedding_multiplier": 2.0, "residual_multiplier": 0.6, "logits_scaling": 1.5},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD | {"num_experts": 4, "moe_topk": 2},
    "hunyuan_vl_text": _HEAD | _sections(2, 2, 2, 2),
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"moe_layers": [1, 2]},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "ministral": _HEAD,
    "mllama_text_model": {"cross_attention_layers": [2]},
    "molmo2_adapter": {"vision_feature_layer": [0]},
    "molmo3_adapter": {"vision_feature_layer": [0]},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_5_omni_thinker": {"vision_start_token_id": VOCAB_SIZE - 1},
    "qwen2_5_vl_text": _sections(2, 3, 3),
    "qwen2_vl_text": _sections(2, 3, 3),
    "qwen3_omni_moe_thinker": {"vision_start_token_id": VOCAB_SIZE - 1},
    "qwen3_vl_moe_text": _sections(4, 2, 2, mrope_interleaved=True),
    "qwen3_vl_text": _sections(4, 2, 2, mrope_interleaved=True),
    "zamba": _ZAMBA | {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": _ZAMBA
    | {
        "kv_channels": 16,
        "mamba_headdim": 16,
        "hybrid_layer_ids": [1, 3],
        "layers_block_type": ["mamba", "hybrid"] * 2,
    },
}


class UnbuiltError(Exception):
    """transformers or peft cannot make, reload or run the tiny model, which says nothing about Handrail."""


def save_family(family, folder):
    """Save the family's model in bfloat16, with a tokenizer. Returns what transformers loads from there, in float32."""
    problems = []
    for narrow in (True, False):  # some families tie other options to the size of a head
        try:
            return _save(family, folder, narrow)
        except Exception as error:
            problems.append(error)
    raise UnbuiltError(" Or: ".join(dict.fromkeys(map(_describe, problems)))) from problems[0]


def save_lora(model, base, folder):
    """Put a random LoRA on the linear layers of the text model, and save it. Returns peft's model."""
    head = model.get_output_embeddings()
    linear = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    # peft refuses Mamba's output projection, which its kernel reads without calling the layer.
    passed_over = rf"{_TOWERS}|.*(mamba|mixer)\.out_proj|.*\.(router|gate)"
    targets = [
        name
        for name, module in model.named_modules()
        if type(module) in linear and module is not head and not re.fullmatch(passed_over, name)
    ]
    try:
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules=targets)).eval()
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(0, 0.1)
        model.peft_config["default"].task_type = "CAUSAL_LM"
        model.save_pretrained(folder, save_embedding_layers=False)
        _try_text(model)
    except Exception as error:
        raise UnbuiltError(_describe(error)) from error
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return model


def tiny_config(family, narrow=True):
    """With `narrow`, heads have `HEAD_SIZE` numbers. Otherwise they keep their size, and only become fewer."""
    kind = transformers.CONFIG_MAPPING[family]
    return kind(**_shrink(kind(), narrow, itertools.count(ROWS)))


def _save(family, folder, narrow):
    name = FAMILIES[family]
    kind, config = getattr(transformers, name if isinstance(name, str) else name[0]), tiny_config(family, narrow)
    if type(config.get_text_config()) is kind.config_class:
        config = config.get_text_config()
    with _without_timm():
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in kind(copy.deepcopy(config)).parameters())
        if count > MAX_PARAMETERS:
            raise ValueError(f"It still has {count:,} parameters.")
        torch.manual_seed(0)
        model = kind(config)
        _randomize(model)
        model.to(torch.bfloat16).save_pretrained(folder)
        write_tokenizer(folder)
        model, found = kind.from_pretrained(
            folder, torch_dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
    if lost := sorted({*found["missing_keys"], *found["unexpected_keys"]}):
        raise ValueError(f"transformers does not reload what it saved: {lost[:3]}")
    _try_text(model.eval())
    return model


def _shrink(config, narrow, spare_ids, tower=False):
    """The arguments that make a small `config`."""
    values = {name: value for name, value in config.to_dict().items() if not name.startswith("_")}
    depth, width, heads = (_first(values, pattern) for pattern in (_DEPTH, _WIDTH, _HEADS))
    head_size = HEAD_SIZE if narrow or tower or not (width and heads) else width // heads
    layers = _layers_to_keep(values, depth, 1 if tower else LAYERS)

    def shrunk(name, value):
        if isinstance(inner := vars(config).get(name), transformers.PretrainedConfig):
            return _shrink(inner, narrow, spare_ids, tower or bool(re.fullmatch(_TOWERS, name)))
        if name == "per_layer_config" and value:
            own = {int(layer): options for layer, options in value.items()}
            return {new: _per_layer(own[old], narrow) for new, old in enumerate(layers) if old in own}
        if isinstance(value, dict):
            return {key: shrunk(key, each) if isinstance(key, str) else each for key, each in value.items()}
        if isinstance(value, list | tuple) and len(value) == depth:
            return [shrunk(name.removesuffix("_per_layer"), value[layer]) for layer in layers]
        if name in (ends := {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}):
            return ends[name]
        if name == "is_decoder":
            return value or not (tower or values.get("is_encoder_decoder"))
        if type(value) is not int:
            return value
        if re.fullmatch(r".*(token_id|token_index|patch_id|start_id|end_id)", name):
            return next(spare_ids)
        if re.fullmatch(_DEPTH, name):
            return len(layers) or min(value, LAYERS)
        if re.fullmatch(_HEADS, name):
            return HEADS
        if re.fullmatch(_KV_HEADS, name):
            return (
                HEADS
                if value == heads and (tower or not narrow or "kv_lora_rank" in values)
                else min(value, HEADS // 2)
            )
        if re.fullmatch(_HEAD_SIZE, name):
            if value == values.get("qk_rope_head_dim") or not (narrow or tower):
                return value
            return value if "kv_lora_rank" in values else HEAD_SIZE
        if name == "rotary_dim" and narrow:
            return HEAD_SIZE // 2
        for pattern, limit in _LIMITS.items():
            if re.fullmatch(pattern, name):
                return limit if limit in (VOCAB_SIZE, CONTEXT) else min(value, limit)
        if re.fullmatch(_WIDTH, name) or (value == width and re.search("size|dim|width", name)):
            return HEADS * head_size
        return min(value, HEADS * HEAD_SIZE) if re.fullmatch(_OTHER_WIDTHS, name) else value

    values = {name: shrunk(name, value) for name, value in values.items()}
    _scale_rope(values.get("rope_parameters") or values.get("rope_scaling") or {})
    return values | copy.deepcopy(OVERRIDES.get(config.model_type, {}))


def _first(values, pattern):
    return next((v for name, v in values.items() if type(v) is int and re.fullmatch(pattern, name)), None)


def _layers_to_keep(values, depth, count):
    """One layer of each kind, by the lists that describe the layers, and then the same again."""
    lists = [each for each in values.values() if isinstance(each, list | tuple) and len(each) == depth]
    lists = [each for each in lists if len(set(map(str, each))) <= count]
    kinds = {}
    for layer in range(depth or 0):
        options = [each[layer] for each in lists]
        kinds.setdefault(str([name for name in options if isinstance(name, str)] or options), layer)
    return list(itertools.islice(itertools.cycle(kinds.values()), count))


def _per_layer(options, narrow):
    """A layer that has a head size of its own still differs from the rest."""
    sizes = {"head_dim": 2 * HEAD_SIZE} if narrow else {}
    sizes |= {"num_attention_heads": HEADS, "num_key_value_heads": 1, "sliding_window": WINDOW}
    return {name: value and sizes.get(name, value) for name, value in options.items()}


def _scale_rope(rope):
    """YaRN's factor is the ratio of the two contexts, and both have shrunk."""
    if rope.get("rope_type") == "yarn":
        rope["factor"] = 4.0


@torch.no_grad()
def _randomize(model):
    """New norms are constant and new layers add little, so a tensor that was skipped would hardly show."""
    biases = [(name, buffer) for name, buffer in model.named_buffers() if re.search(r"(_bias|scalar)$", name)]
    for name, tensor in [*model.named_parameters(), *biases]:
        if not tensor.is_floating_point():
            continue
        if name.endswith(("A_log", "dt_bias")):
            tensor.uniform_(-3, -1)  # so that a recurrent state remembers
        elif tensor.squeeze().ndim < 2:
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
        else:
            tensor.normal_(0, min(0.4, tensor.shape[-1] ** -0.5))


@torch.no_grad()
def _try_text(model):
    ids = torch.arange(10, 10 + 3 * WINDOW)[None]
    logits = model(input_ids=ids, use_cache=False).logits
    if logits.shape[:2] != ids.shape or logits.ndim != 3 or logits[..., :ROWS].log_softmax(-1).isnan().any():
        raise ValueError("Text alone does not give a row of logits for each token.")


@contextmanager
def _without_timm():
    """timm's towers cannot be shrunk through the config, and text never reaches them. One layer stands in."""
    from_config = transformers.AutoModel.from_config

    def build(config, **options):
        if config.model_type in ("timm_wrapper", "gemma3n_vision"):
            return torch.nn.ModuleDict({"timm_model": torch.nn.Linear(4, 4)})
        return from_config(config, **options)

    with mock.patch.object(transformers.AutoModel, "from_config", build):
        yield


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
