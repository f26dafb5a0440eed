"""The tensors that a config calls for."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from handrail.core.errors import LoadError
from handrail.loading import versions
from handrail.loading.config import TABLED, repo_class

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    shapes: dict[str, Shape]  # with the output layer, tied or not
    embeddings: str
    output: str
    prefix: str  # of every name but the output layer's
    transposed: frozenset[str] = frozenset()  # GPT-2's layers keep their weights as [in, out]


def is_tabled(config: Any, trusted: bool) -> bool:
    return config.model_type in TABLED and not _own_class(config, trusted)


def layout_of(config: Any, trusted: bool) -> Layout:
    return _from_table(config) if is_tabled(config, trusted) else _from_model(config, trusted)


def model_class(config: Any, trusted: bool) -> Any:
    if reference := _own_class(config, trusted):
        return repo_class(reference, config.name_or_path)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LoadError(
            f"config.json has model_type {config.model_type!r}, which is no causal language model in transformers "
            f"{versions.VERSION}. Handrail serves causal language models."
        )
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _own_class(config: Any, trusted: bool) -> str | None:
    return (getattr(config, "auto_map", None) or {}).get("AutoModelForCausalLM") if trusted else None


def _from_table(config: Any) -> Layout:
    family, hidden, inner = config.model_type, config.hidden_size, config.intermediate_size
    head = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    mlp_bias = family == "llama" and config.mlp_bias
    linears = {
        "self_attn.q_proj": (queries, hidden, attention_bias or family == "qwen2"),
        "self_attn.k_proj": (keys, hidden, attention_bias or family == "qwen2"),
        "self_attn.v_proj": (keys, hidden, attention_bias or family == "qwen2"),
        "self_attn.o_proj": (hidden, queries, attention_bias),
        "mlp.gate_proj": (inner, hidden, mlp_bias),
        "mlp.up_proj": (inner, hidden, mlp_bias),
        "mlp.down_proj": (hidden, inner, mlp_bias),
    }
    layer: dict[str, Shape] = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if family == "qwen3":
        layer |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    for name, (rows, columns, bias) in linears.items():
        layer[f"{name}.weight"] = (rows, columns)
        if bias:
            layer[f"{name}.bias"] = (rows,)
    shapes = {
        f"model.layers.{n}.{name}": shape for n in range(config.num_hidden_layers) for name, shape in layer.items()
    }
    embeddings, output = "model.embed_tokens.weight", "lm_head.weight"
    shapes |= {"model.norm.weight": (hidden,)} | dict.fromkeys((embeddings, output), (config.vocab_size, hidden))
    return Layout(shapes, embeddings, output, "model.")


def empty_model(config: Any, trusted: bool) -> Any:
    """Its tensors have shapes and no values."""
    kind = model_class(config, trusted)
    try:
        with torch.device("meta"):
            return kind._from_config(copy.deepcopy(config), attn_implementation="eager")
    except Exception as error:
        raise LoadError(f"config.json has a bad value: no {kind.__name__} can be built from it ({error!r}).") from error


def _from_model(config: Any, trusted: bool) -> Layout:
    model = empty_model(config, trusted)
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    return Layout(
        {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()},
        names.get(model.get_input_embeddings(), ""),
        names.get(model.get_output_embeddings(), ""),
        f"{model.base_model_prefix}.",
        frozenset(name for module, name in names.items() if type(module).__name__ == "Conv1D"),
    )
