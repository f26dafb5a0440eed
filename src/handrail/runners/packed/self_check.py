"""Whether `packed` can serve a model: rules, the shapes of its attention layers, and a comparison of logits.

The comparison catches what differs within a few tokens. The rules are for what would differ only later, or by less
than 16-bit rounding.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise, product, zip_longest
from typing import Any

import torch

from handrail.core.request import Request
from handrail.core.runner import BLOCK_SIZE, Work
from handrail.loading.versions import per_layer
from handrail.runners import SelfCheckError, UnsupportedError
from handrail.runners import transformers_model as hf
from handrail.runners.packed.attention import Kernel, current_device
from handrail.runners.packed.batch import Batch, BatchBuilder, head_length, tiles_in
from handrail.runners.packed.kernels import TileKernel, attend_chunk
from handrail.runners.packed.kv_cache import AttentionLayer, AttentionParams, KVCache
from handrail.runners.packed.model import PackedModel
from handrail.runners.reference import TOLERANCES, Reference

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux", "sinks"}
CHECK_BLOCKS = 4
_CONTEXTS = ((1100,), (1, 2, 16, 17, 32, 33, 129, 300, 700))
_WINDOW, _WINDOWED_CHUNKS = 24, (33, 65)  # one query more than a fused kernel's block holds

Logits = Callable[[Sequence[Work]], torch.Tensor]


def require_plain_attention(model: hf.Model) -> None:
    base, config = hf.unwrapped(model), hf.text_config(model)
    if any(adapter.peft_type == "ADAPTION_PROMPT" for adapter in getattr(model, "peft_config", {}).values()):
        raise UnsupportedError("its adapter works on a whole sequence, not on each token")
    if getattr(base, "_is_stateful", False) or any(isinstance(part, torch.nn.Conv1d) for part in _decoder(base)):
        raise UnsupportedError("it keeps recurrent or convolution state besides keys and values")
    if others := set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS:
        raise UnsupportedError(f"it has layers of type {min(others)}")
    if any(per_layer(config, "attention_chunk_size")) or getattr(config, "attn_temperature_tuning", None):
        raise UnsupportedError("it has chunked or position-scaled attention")
    if "position_ids" not in hf.arguments(base):
        raise UnsupportedError("it cannot be told its tokens' positions")
    if base.get_output_embeddings() is None:
        raise UnsupportedError("it names no output layer")


@torch.inference_mode()
def survey_layers(model: hf.Model, packed: PackedModel, context_length: int) -> list[AttentionLayer]:
    survey = _Survey()
    batch = Batch.over(torch.zeros(head_length(2), dtype=torch.long, device=packed.devices[0]), 2, 0)
    packed.wanted_logits(batch, survey, 1)
    config = hf.text_config(model)
    if len(survey.layers) < max(1, getattr(config, "num_hidden_layers", 1)):
        raise UnsupportedError("not all of its layers use transformers' attention interface")
    windows = [layer.params.window is not None for layer in survey.layers]
    if kinds := getattr(config, "layer_types", None):
        told = sum(windows) >= kinds.count("sliding_attention")
    else:
        told = any(windows) or not getattr(config, "use_sliding_window", True)
    if not told and any(isinstance(n, int) and 0 < n < context_length for n in per_layer(config, "sliding_window")):
        raise UnsupportedError("its layers do not tell the attention function of their sliding window")
    return survey.layers


def _decoder(base: hf.Model) -> list[torch.nn.Module]:
    """Leaves out the audio and vision towers of a multimodal model, which text never enters."""
    towers = [child for name, child in base.named_modules() if name.endswith("language_model")]
    return list((towers[0] if towers else base).modules())


class _Survey:
    def __init__(self) -> None:
        self.layers: list[AttentionLayer] = []

    def inspect(self, module: torch.nn.Module, mask: Any, options: dict[str, Any]) -> None:
        if mask is not None and mask.numel() > 1:
            raise UnsupportedError("it makes an attention mask of its own")
        if unknown := {name for name, value in options.items() if isinstance(value, torch.Tensor)} - _KNOWN_TENSORS:
            raise UnsupportedError(f"its attention takes {min(unknown)}")

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, params: AttentionParams
    ) -> torch.Tensor:
        self.layers.append(
            AttentionLayer(
                query.shape[1], key.shape[1], key.shape[2], value.shape[2], value.dtype, value.device, params
            )
        )
        return attend_chunk(query, key, value, params)


def check(reference: Reference, logits: Logits, most_tokens: int | None = None) -> None:
    """The texts share steps: a first chunk, a second on top of it, then single tokens, in blocks that are apart.

    With `most_tokens`, they go in equal chunks that fill steps of that size instead.
    """
    texts = [_works(reference, index, most_tokens) for index in range(len(reference.texts))]
    if most_tokens == 1:
        steps = [[work] for works in texts for work in works]
    else:
        steps = [[work for work in works if work] for works in zip_longest(*texts)]
    found: list[list[torch.Tensor]] = [[] for _ in texts]
    for works in steps:
        for work, rows in zip(works, torch.split(logits(works), [work.size for work in works]), strict=True):
            found[work.sequence].append(rows)
    for index, parts in enumerate(found):
        reference.check(index, 0, torch.cat(parts))


@torch.inference_mode()
def check_windows(layers: Sequence[AttentionLayer]) -> None:
    """The reference's texts end before any real window. So a masked chunk is compared with its queries one by one."""
    for layer, size in product(_kinds(layer for layer in layers if layer.params.window), _WINDOWED_CHUNKS):
        chance = torch.Generator().manual_seed(0)
        length, params = size + _WINDOW - 1, layer.params._replace(scale=layer.key_size**-0.5, window=_WINDOW)
        query, keys, values = (
            torch.randn(shape, generator=chance).to(layer.device, layer.dtype)
            for shape in (
                (size, layer.query_heads, layer.key_size),
                (length, layer.heads, layer.key_size),
                (length, layer.heads, layer.value_size),
            )
        )
        alone = [
            attend_chunk(query[at, None], keys[at : at + _WINDOW], values[at : at + _WINDOW], params)
            for at in range(size)
        ]
        error = _largest_error(attend_chunk(query, keys, values, params), torch.cat(alone))
        if not error <= TOLERANCES[layer.dtype] / 3:
            raise SelfCheckError(f"torch's attention is off by {error:.1%} past a sliding window")


@torch.inference_mode()
def check_kernel(
    kernel: Kernel, layers: Sequence[AttentionLayer], lengths: Sequence[Sequence[int]] = _CONTEXTS
) -> None:
    """Against the portable kernel, on random contexts longer than the reference's, for each kind of layer."""
    for layer, contexts in product(_kinds(layers), lengths):
        chance = torch.Generator().manual_seed(0)
        count = -(-max(contexts) // BLOCK_SIZE)
        cache = KVCache([layer], count)
        [keys], [values] = cache.keys, cache.values
        query = torch.empty(len(contexts), layer.query_heads, layer.key_size, dtype=layer.dtype, device=layer.device)
        for part in (query, keys, values):
            part.copy_(torch.randn(part.shape, generator=chance))
        works = [
            Work(0, Request.from_token_ids([0]), [0] * n, n - 1, n, torch.randperm(count, generator=chance).tolist())
            for n in contexts
        ]
        buffer, _ = BatchBuilder(cache.spare_block).pack(works, [True] * len(works), len(works))
        batch = Batch.over(buffer.to(layer.device), len(works), sum(map(tiles_in, works)))
        params = layer.params._replace(scale=layer.key_size**-0.5)
        with current_device(layer.device):
            found, expected = (it(batch)(query, keys, values, params) for it in (kernel, TileKernel))
        if not (error := _largest_error(found, expected)) <= TOLERANCES[layer.dtype] / 3:
            raise UnsupportedError(f"it differs from the portable kernel by {error:.1%}")


def _kinds(layers: Iterable[AttentionLayer]) -> list[AttentionLayer]:
    return list({replace(layer, params=layer.params._replace(sinks=None)): layer for layer in layers}.values())


def _largest_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Of any token, as a share of its norm."""
    return float(((found - expected).float().flatten(1).norm(dim=1) / expected.float().flatten(1).norm(dim=1)).max())


def _works(reference: Reference, index: int, most_tokens: int | None) -> list[Work]:
    text = reference.texts[index]
    if most_tokens is None:
        stops = {len(text) // 3, *range(len(text) - 2, len(text))}
    else:
        stops = set(range(0, len(text), max(1, most_tokens // len(reference.texts))))
    edges = sorted({0, len(text)} | {stop for stop in stops if stop > 0})
    blocks = range(index, CHECK_BLOCKS, len(reference.texts))[::-1]
    request = Request.from_token_ids(text)
    return [Work(index, request, text, a, b, blocks, score=True) for a, b in pairwise(edges)]
