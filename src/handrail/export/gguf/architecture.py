"""Describes a model's layers in GGUF's keys, and refuses a model that llama.cpp would compute differently."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core.errors import ExportError
from handrail.models import MODEL_TYPES, ModelConfig, facts_of
from handrail.models.config import GatedDeltaNet, Mixture, ShortConv
from handrail.models.gguf import GGUFFacts
from handrail.models.rope import LinearRoPE, Llama3RoPE, LongRoPE, RoPE, YarnRoPE

Value = bool | int | float | str | list[int] | list[float] | list[str]
INSTEAD = "Leave out --format gguf to get a merged folder, which llama.cpp's convert_hf_to_gguf.py may take."


@dataclass
class Architecture:
    """A model as llama.cpp sees it."""

    model: ModelConfig
    facts: GGUFFacts
    context_length: int
    keys: dict[str, Value] = field(default_factory=dict)  # without the architecture's name, which starts each
    rope_factors: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # tensors, by name
    warnings: list[str] = field(default_factory=list)


class _UnsupportedError(Exception):
    """The message names an option of the model that llama.cpp lacks in this family."""


def families() -> list[str]:
    return [family for family in MODEL_TYPES if facts_of(family).gguf]


def describe_architecture(checkpoint: Checkpoint) -> Architecture:
    """Raise ExportError if the family, or an option of this model, cannot be written."""
    family, model = checkpoint.config.model_type, checkpoint.model_config
    if not (facts := facts_of(family).gguf):
        raise ExportError(f"Handrail writes no GGUF of {family} models, only of {', '.join(families())}. {INSTEAD}")
    try:
        if model is None or model.unsupported:
            raise _UnsupportedError(model.unsupported if model else "its own code, or options that differ by layer")
        result = Architecture(model, facts, checkpoint.context_length)
        _check_layers(model, facts)
        for describe in (_sizes, _recurrent_layers, _windows, _rope):
            describe(result)
    except _UnsupportedError as error:
        raise ExportError(f"llama.cpp cannot run this {family} model, as it has {error}. {INSTEAD}") from None
    result.keys["context_length"] = result.context_length
    if _needs_newer_ollama(result):
        result.warnings.append("Ollama before 0.30 may compute this model's RoPE differently. Use a later one.")
    return result


def _needs_newer_ollama(result: Architecture) -> bool:
    """Return whether RoPE has an option that Ollama's own engine, which llama.cpp replaced in 0.30, may misread."""
    keys = result.keys
    has_own_base = keys.get("rope.freq_base_swa", 10_000) not in (10_000, keys["rope.freq_base"])
    return has_own_base or keys.get("rope.scaling.type") == "yarn"


def _check_layers(model: ModelConfig, facts: GGUFFacts) -> None:
    if not model.attentions:
        raise _UnsupportedError("no layer with attention")
    first, period = model.attentions[0], facts.no_rope_period
    width = model.hidden_size // first.num_heads if len(model.layers) == facts.wide_scale_layers else first.head_dim
    activation = "gelu" if facts.gelu else "silu"
    mlps = [layer.mlp.experts if isinstance(layer.mlp, Mixture) else layer.mlp for layer in model.layers]
    faults = {
        "another scale on attention scores": not (facts.multipliers or math.isclose(first.scale, width**-0.5)),
        "a head_dim of its own": facts.whole_heads and first.num_heads * first.head_dim != model.hidden_size,
        "biases": not facts.biases and any(linear.bias for linear in model.projections),
        "another activation": any(mlp.activation != activation for mlp in mlps),
        "experts in only some layers": 0 < len(model.mixtures) < len(model.layers),
        "experts whose weights are not normalised": not all(each.renormalize for each in model.mixtures),
        "another pattern of layers without RoPE": any(
            (each.rope is None) != bool(period and number % period == 0)
            for number, each in enumerate(model.attentions, 1)
        ),
    }
    if fault := facts.unsupported(model) or next((fault for fault, found in faults.items() if found), None):
        raise _UnsupportedError(fault)


def _sizes(result: Architecture) -> None:
    model, keys = result.model, result.keys
    attention, mlp = model.attentions[0], model.layers[0].mlp
    keys |= {
        "vocab_size": model.vocab_size,
        "block_count": len(model.layers),
        "embedding_length": model.hidden_size,
        "feed_forward_length": (mlp.experts if isinstance(mlp, Mixture) else mlp).intermediate_size,
        "attention.head_count": attention.num_heads,
        "attention.head_count_kv": attention.num_kv_heads,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": float(model.norm.eps),
    }
    if isinstance(mlp, Mixture):
        keys |= {"expert_count": mlp.experts.num_experts, "expert_used_count": mlp.top_k}
        keys["expert_feed_forward_length"] = mlp.experts.intermediate_size
        if mlp.shared:
            del keys["feed_forward_length"]  # Ollama would take the file for one in its own older layout
            keys["expert_shared_feed_forward_length"] = mlp.shared.intermediate_size
    if attention.query_scaling:
        keys["attention.temperature_scale"] = float(attention.query_scaling.beta)
        keys["rope.scaling.original_context_length"] = attention.query_scaling.period
    if attention.soft_cap:
        keys["attn_logit_softcapping"] = float(attention.soft_cap)
    if model.logit_soft_cap:
        keys["final_logit_softcapping"] = float(model.logit_soft_cap)
    if result.facts.multipliers:
        keys |= {"embedding_scale": float(model.embedding_multiplier), "logit_scale": 1 / model.logit_multiplier}
        keys |= {
            "residual_scale": float(model.layers[0].residual_multiplier),
            "attention.scale": float(attention.scale),
        }


def _recurrent_layers(result: Architecture) -> None:
    layers, keys = [layer.attention for layer in result.model.layers], result.keys
    attends = [each in result.model.attentions for each in layers]
    recurrent = next((each for each in layers if isinstance(each, ShortConv | GatedDeltaNet)), None)
    if isinstance(recurrent, ShortConv):
        keys["shortconv.l_cache"] = recurrent.conv_size
        keys["attention.head_count_kv"] = [result.model.attentions[0].num_kv_heads if each else 0 for each in attends]
    elif recurrent:
        period = attends.index(True) + 1
        if attends != [number % period == 0 for number in range(1, len(layers) + 1)]:
            raise _UnsupportedError("an uneven pattern of layers with attention")
        if recurrent.key_dim != recurrent.value_dim:
            raise _UnsupportedError("keys and values of different sizes in its linear attention")
        keys |= {
            "full_attention_interval": period,
            "ssm.conv_kernel": recurrent.conv_size,
            "ssm.state_size": recurrent.key_dim,
            "ssm.group_count": recurrent.num_key_heads,
            "ssm.time_step_rank": recurrent.num_value_heads,
            "ssm.inner_size": recurrent.num_value_heads * recurrent.value_dim,
        }


def _windows(result: Architecture) -> None:
    """Describe the sliding window. Where llama.cpp has none, shorten the context to what the window spans."""
    windows, period = [each.sliding_window for each in result.model.attentions], result.facts.sliding_period
    window = min(filter(None, windows), default=0)
    if period:
        if [bool(each) for each in windows] != [number % period > 0 for number in range(1, len(windows) + 1)]:
            raise _UnsupportedError("another pattern of sliding layers")
        result.keys["attention.sliding_window"] = window
    elif 0 < window < result.context_length:
        result.context_length = window
        result.warnings.append(
            f"llama.cpp has no sliding window in this family, so the file's context is cut to {window:,} tokens."
        )


def _rope(result: Architecture) -> None:
    keys, attentions = result.keys, result.model.attentions
    sliding = [each.rope for each in attentions if each.rope and each.sliding_window and result.facts.sliding_period]
    rope = next((each.rope for each in attentions if each.rope and each.rope not in sliding), None) or sliding[0]
    keys |= {"rope.dimension_count": rope.dim, "rope.freq_base": float(rope.rope_theta)}
    if rope.mrope_interleaved:  # text has one position on all three axes, so the pairs may take them in plain turns
        keys["rope.dimension_sections"] = [*(len(range(axis, rope.dim // 2, 3)) for axis in range(3)), 0]
    if sliding:
        if type(sliding[0]) is not RoPE:
            raise _UnsupportedError("scaled RoPE in its sliding layers")
        keys["rope.freq_base_swa"] = float(sliding[0].rope_theta)
    if isinstance(rope, LinearRoPE):
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope.factor)}
    elif isinstance(rope, Llama3RoPE) and result.facts.rope_factors:
        factors = RoPE(rope.dim, rope.rope_theta).inv_freq() / rope.inv_freq()
        result.rope_factors["rope_freqs"] = factors.astype(np.float32)
    elif isinstance(rope, YarnRoPE) and (rope.beta_fast, rope.beta_slow, rope.truncate) == (32, 1, True):
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": float(rope.factor)}
        keys["rope.scaling.original_context_length"] = rope.original_max_position_embeddings
        # llama.cpp applies YaRN's usual amplitude by itself.
        keys["rope.scaling.attn_factor"] = rope.amplitude() / (1 + 0.1 * math.log(max(rope.factor, 1)))
    elif isinstance(rope, LongRoPE) and result.facts.long_rope:
        keys |= {"rope.scaling.original_context_length": rope.switch, "rope.scaling.attn_factor": rope.amplitude()}
        result.rope_factors["rope_factors_long"] = np.array(rope.long_factor, np.float32)
        result.rope_factors["rope_factors_short"] = np.array(rope.short_factor, np.float32)
        result.warnings.append(
            f"With a context of over {rope.switch:,} tokens, llama.cpp uses RoPE's long factors for short prompts too. "
            f"To keep their answers, run it with --ctx-size {rope.switch}, or Ollama with that num_ctx."
        )
    elif type(rope) is not RoPE:
        raise _UnsupportedError(f"these options for {type(rope).__name__}")
