"""Whether `packed` can serve a model, and the shapes of its attention layers.

The self-check catches what differs within a few tokens. The rules here are for what would differ only later, or by
less than 16-bit rounding.
"""

from typing import Any

import torch

from handrail.loading.versions import per_layer
from handrail.runners import transformers_model as stock
from handrail.runners.packed.batch import Batch, head_length
from handrail.runners.packed.cache import Layer, Scoring
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.spans import attend_span
from handrail.runners.probe import UnsupportedError

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux", "sinks"}


def require_plain_attention(model: stock.Model) -> None:
    base, config = stock.unwrapped(model), stock.text_config(model)
    if stock.adapter_reads_history(model) or any(
        adapter.is_prompt_learning or adapter.peft_type in ("XLORA", "ADAPTION_PROMPT")
        for adapter in stock.adapter_configs(model)
    ):
        raise UnsupportedError("its adapter works on a whole sequence, not on each token")
    if getattr(base, "_is_stateful", False) or any(isinstance(part, torch.nn.Conv1d) for part in _decoder(base)):
        raise UnsupportedError("it keeps recurrent or convolution state besides keys and values")
    if others := set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise UnsupportedError(f"it has layers of type {min(others)}")
    if any(per_layer(config, "attention_chunk_size")) or getattr(config, "attn_temperature_tuning", None):
        raise UnsupportedError("it has chunked or position-scaled attention")
    if "position_ids" not in stock.arguments(base):
        raise UnsupportedError("it cannot be told its tokens' positions")
    if base.get_output_embeddings() is None:
        raise UnsupportedError("it names no output layer")


@torch.inference_mode()
def survey_layers(model: stock.Model, packed: PackedModel, context_length: int) -> list[Layer]:
    survey = _Survey()
    batch = Batch.over(torch.zeros(head_length(2), dtype=torch.long, device=packed.devices[0]), 2, 0)
    packed.wanted_logits(batch, survey, 1)
    config = stock.text_config(model)
    if len(survey.layers) < max(1, getattr(config, "num_hidden_layers", 1)):
        raise UnsupportedError("not all of its layers use transformers' attention interface")
    windows = [layer.scoring.window is not None for layer in survey.layers]
    if kinds := getattr(config, "layer_types", None):
        told = sum(windows) >= kinds.count("sliding_attention")
    else:
        told = any(windows) or not getattr(config, "use_sliding_window", True)
    if not told and any(isinstance(n, int) and 0 < n < context_length for n in per_layer(config, "sliding_window")):
        raise UnsupportedError("its layers do not tell the attention function of their sliding window")
    return survey.layers


def _decoder(base: stock.Model) -> list[torch.nn.Module]:
    """Leaves out the audio and vision towers of a multimodal model, which text never enters."""
    towers = [child for name, child in base.named_modules() if name.endswith("language_model")]
    return list((towers[0] if towers else base).modules())


class _Survey:
    def __init__(self) -> None:
        self.layers: list[Layer] = []

    def inspect(self, module: torch.nn.Module, mask: Any, options: dict[str, Any]) -> None:
        if mask is not None and mask.numel() > 1:
            raise UnsupportedError("it makes an attention mask of its own")
        if unknown := {name for name, value in options.items() if isinstance(value, torch.Tensor)} - _KNOWN_TENSORS:
            raise UnsupportedError(f"its attention takes {min(unknown)}")

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        self.layers.append(
            Layer(query.shape[1], key.shape[1], key.shape[2], value.shape[2], value.dtype, value.device, scoring)
        )
        return attend_span(query, key, value, scoring)
