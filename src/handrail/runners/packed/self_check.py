"""The checks that decide whether `packed`, and each of its kernels, can serve a model.

A comparison of logits with transformers' catches what differs within a few tokens. Rules about the model and its
attention layers catch what would differ only later, or by less than 16-bit rounding.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import cycle, pairwise, product, zip_longest
from typing import Any

import numpy as np
import torch

from handrail.checkpoint.versions import per_layer
from handrail.core.engine_request import EngineRequest, ImageSpan
from handrail.core.runner import Work, blocks_for
from handrail.hf.lora import Factors, Layer
from handrail.runners import SelfCheckError, UnsupportedError
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.gpu.reference import Reference, plain_logits
from handrail.runners.gpu.transformers_model import Swap, swapped
from handrail.runners.packed.adapters import Adapters, LoraKernel, Run, add_runs, tiles_of
from handrail.runners.packed.attention import AttentionKernel, PagedAttention, Store, current_device
from handrail.runners.packed.batch import NO_STATE, ZERO_STATE, Batch, BatchBuilder, has_prefill, head_length, tiles_in
from handrail.runners.packed.kernels import attend_chunk
from handrail.runners.packed.kv_cache import AttentionLayer, AttentionParams, KVCache
from handrail.runners.packed.model import PackedModel
from handrail.runners.packed.recurrent.layers import DeltaInputs, recurrent_layers
from handrail.runners.packed.recurrent.state import PORTABLE, StateSurvey, StepKernel

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_LAYERS = {"linear_attention", "conv"}
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux", "sinks"}
CHECK_BLOCKS = CHECK_STATES = 4
# Steps, as each work's start and size: one long context, a crowd with drafts, a short turn, and prompts among decodes.
_STEPS = (
    ((1099, 1),),
    ((0, 1), (1, 1), (15, 2), (16, 1), (31, 5), (32, 1), (128, 8), (299, 1), (699, 1)),
    ((700, 21),),
    ((0, 65), (40, 1), (299, 33), (0, 1), (17, 400)),
)
_IMAGE = range(5, 31)  # a bidirectional span, in each work that holds a long enough prompt from its start
# The tokens for `check_step_kernel`: each one's offset in its work, and the slots of state that it reads and writes.
_STATE_STEPS = ((0, 1, 0), (0, 1, 2), (1, 1, 4), (0, ZERO_STATE, NO_STATE), (1, ZERO_STATE, 3))
_WINDOW, _WINDOWED_CHUNKS = 24, (33, 65)  # one query more than a fused kernel's block holds
_WIDEST_CHECKED_WINDOW = 1 << 13  # a wider one is mostly a way of saying that there is none
_NARROW_WINDOW = 7  # the reference's texts run well past it

Logits = Callable[[Sequence[Work]], torch.Tensor]


def require_plain_attention(model: hf.Model) -> None:
    """Raise UnsupportedError if the model's config or modules show something that `packed` does not compute."""
    base, config = hf.unwrapped(model), hf.text_config(model)
    if any(adapter.peft_type == "ADAPTION_PROMPT" for adapter in getattr(model, "peft_config", {}).values()):
        raise UnsupportedError("its adapter works on a whole sequence, not on each token")
    recurrent = {part for layer in recurrent_layers(base) for part in layer.modules()}
    other_state = any(isinstance(part, torch.nn.Conv1d) and part not in recurrent for part in _decoder(base))
    if other_state or (getattr(base, "_is_stateful", False) and not recurrent):
        raise UnsupportedError("it keeps recurrent or convolution state other than Gated DeltaNet's and LFM2's")
    known = _PLAIN_LAYERS | _RECURRENT_LAYERS if recurrent else _PLAIN_LAYERS
    if others := set(getattr(config, "layer_types", None) or ()) - known:
        raise UnsupportedError(f"it has layers of type {min(others)}")
    if any(per_layer(config, "attention_chunk_size")) or getattr(config, "attn_temperature_tuning", None):
        raise UnsupportedError("it has chunked or position-scaled attention")
    if "position_ids" not in hf.arguments(base):
        raise UnsupportedError("it cannot be told its tokens' positions")
    if base.get_output_embeddings() is None:
        raise UnsupportedError("it names no output layer")


@torch.inference_mode()
def survey_layers(
    model: hf.Model, packed: PackedModel, context_length: int
) -> tuple[list[AttentionLayer], StateSurvey]:
    """Run two tokens through the model, and return what its attention layers and recurrent layers need cached.

    Raise UnsupportedError if a layer bypasses the attention interface, or does not pass its sliding window to it.
    """
    survey, states = Survey(), StateSurvey()
    batch = Batch.over(torch.zeros(head_length(2), dtype=torch.long, device=packed.devices[0]), 2, 0)
    packed.wanted_logits(batch, survey, 1, states)
    config = hf.text_config(model)
    if states.layers and not survey.layers:
        raise UnsupportedError("it has recurrent layers without any attention")
    if len(survey.layers) + len(recurrent_layers(model)) < max(1, getattr(config, "num_hidden_layers", 1)):
        raise UnsupportedError("not all of its layers use transformers' attention interface")
    windows = [layer.params.window is not None for layer in survey.layers]
    if kinds := getattr(config, "layer_types", None):
        told = sum(windows) >= kinds.count("sliding_attention")
    else:
        told = any(windows) or not getattr(config, "use_sliding_window", True)
    if not told and any(isinstance(n, int) and 0 < n < context_length for n in per_layer(config, "sliding_window")):
        raise UnsupportedError("its layers do not tell the attention function of their sliding window")
    return [replace(it, slides=0 < (it.params.window or 0) < context_length) for it in survey.layers], states


def _decoder(base: hf.Model) -> list[torch.nn.Module]:
    """Return the text model's modules, without a multimodal model's audio and vision towers."""
    towers = [child for name, child in base.named_modules() if name.endswith("language_model")]
    return list((towers[0] if towers else base).modules())


class Survey:
    """An `Attention` without a cache, which records each layer's shapes and refuses inputs that `packed` ignores."""

    def __init__(self) -> None:
        self.layers: list[AttentionLayer] = []
        self._given: list[tuple[torch.Tensor, torch.Tensor]] = []

    def inspect(self, module: torch.nn.Module, mask: Any, options: dict[str, Any]) -> None:
        if mask is not None and mask.numel() > 1:
            raise UnsupportedError("it makes an attention mask of its own")
        if unknown := {name for name, value in options.items() if isinstance(value, torch.Tensor)} - _KNOWN_TENSORS:
            raise UnsupportedError(f"its attention takes {min(unknown)}")

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, params: AttentionParams, store: Store
    ) -> torch.Tensor:
        shared = (
            index
            for index, (layer, given) in enumerate(zip(self.layers, self._given, strict=True))
            if key.is_set_to(given[0]) and value.is_set_to(given[1]) and layer.params.window == params.window
        )
        sizes = (query.shape[1], key.shape[1], key.shape[2], value.shape[2])
        self.layers.append(AttentionLayer(*sizes, value.dtype, value.device, params, source=next(shared, None)))
        self._given.append((key, value))
        return attend_chunk(query, key, value, params)


def check(reference: Reference, logits: Logits, most_tokens: int | None = None) -> None:
    """Raise SelfCheckError unless the function `logits` gives the reference's logits for its texts."""
    for index, found in enumerate(logits_of_texts(reference, logits, most_tokens)):
        reference.check(index, 0, found)


def logits_of_texts(reference: Reference, logits: Logits, most_tokens: int | None = None) -> tuple[torch.Tensor, ...]:
    """Run the reference's texts through the function `logits`, and return each text's logits.

    The texts share their steps: a first chunk, a second on top of it, and then single tokens. Their blocks are not
    adjacent. With `most_tokens`, the texts go in equal chunks that fill steps of that size instead.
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
    return tuple(torch.cat(parts).float().cpu() for parts in found)


def check_past_windows(
    model: hf.Model, layers: Sequence[AttentionLayer], context_length: int, reference: Reference, logits: Logits
) -> None:
    """Repeat the comparison with transformers, with sliding windows so narrow that the texts are longer.

    A text longer than a real window would cost the transformers model gigabytes, and a CPU minutes.
    """
    if any(layer.params.window and layer.params.window < context_length for layer in layers):
        with swapped(_narrowed(model)):
            check(replace(reference, logits=tuple(plain_logits(model, text) for text in reference.texts)), logits)


def _narrowed(model: hf.Model) -> list[Swap]:
    """Return the swaps that narrow every sliding window, in the configs and in the layers that keep a copy of it."""
    holders = [holder for module in model.modules() for holder in (module, getattr(module, "config", None))]
    return [
        (vars(holder), name, min(value, _NARROW_WINDOW))
        for holder in holders
        for name, value in getattr(holder, "__dict__", {}).items()
        if name == "sliding_window" and isinstance(value, int)
    ]


@torch.inference_mode()
def check_windows(layers: Sequence[AttentionLayer]) -> None:
    """Raise SelfCheckError if torch's attention gets a chunk wrong under a sliding window's mask.

    Chunks of the lengths at which it has been seen to fail are compared with the same queries taken one at a time.
    """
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
        error = largest_error(attend_chunk(query, keys, values, params), torch.cat(alone))
        if not error <= kernel_tolerance(layer.dtype):
            raise SelfCheckError(f"torch's attention is off by {error:.1%} past a sliding window")


@torch.inference_mode()
def check_kernel(
    kernel: AttentionKernel, layers: Sequence[AttentionLayer], steps: Sequence[Sequence[tuple[int, int]]] = _STEPS
) -> None:
    """Raise UnsupportedError if an attention kernel differs from plain attention in float32.

    Each kind of layer is tried on random contexts that are longer than the reference's texts. The first of the `steps`
    is moved to positions beyond the layer's sliding window.
    """
    for layer, (index, step) in product(_kinds(layers), enumerate(steps)):
        beyond = min(layer.params.window or 0, _WIDEST_CHECKED_WINDOW) if index == 0 else 0
        spans = [(start + beyond, start + beyond + size) for start, size in step]
        if not (error := _kernel_error(kernel, layer, spans)) <= kernel_tolerance(layer.dtype):
            raise UnsupportedError(f"it differs from plain attention by {error:.1%}")


def _kernel_error(kernel: AttentionKernel, layer: AttentionLayer, spans: Sequence[tuple[int, int]]) -> float:
    """Return the kernel's largest error on one step, whose works cover the (start, stop) positions in `spans`."""
    chance = torch.Generator().manual_seed(0)
    blocks = blocks_for(max(stop for _, stop in spans))
    text = EngineRequest.from_token_ids([0])
    image = replace(
        text, image_spans=(ImageSpan("", _IMAGE.start, np.zeros((len(_IMAGE), 0), np.float32), None, True),)
    )
    works = [
        Work(
            0,
            image if start == 0 and stop > _IMAGE.stop else text,
            [0] * stop,
            start,
            stop,
            torch.randperm(blocks, generator=chance).tolist(),
        )
        for start, stop in spans
    ]
    cache, size = KVCache([layer], blocks), sum(work.size for work in works)
    query = torch.empty(size, layer.query_heads, layer.key_size, dtype=layer.dtype, device=layer.device)
    for part in (query, *cache.keys, *cache.values):
        part.copy_(torch.randn(part.shape, generator=chance))
    params = layer.params._replace(scale=layer.key_size**-0.5)

    def attend(as_rows: bool) -> torch.Tensor:
        buffer, parts = BatchBuilder(cache.spare_block).pack(works, [as_rows] * len(works), size)
        batch = Batch.over(buffer.to(layer.device), size, sum(map(tiles_in, works)), parts, has_prefill(works))
        batch = replace(batch, bidirectional=any(work.request is image for work in works))
        with current_device(layer.device):  # the cache is full already, so nothing is stored
            return PagedAttention(cache, batch, kernel).attend(query, query, query, params, lambda *_: query)

    found = attend(as_rows=True)
    query, cache.keys, cache.values = query.float(), [cache.keys[0].float()], [cache.values[0].float()]
    return largest_error(found, attend(as_rows=False))


@torch.inference_mode()
def check_step_kernel(kernel: StepKernel, like: DeltaInputs) -> None:
    """Raise SelfCheckError if a kernel for the delta rule differs from the portable one, run a token at a time.

    The trial has a decoded token, a draft, and a prompt from its start, in the shapes and types of `like`.
    """
    chance, device = torch.Generator().manual_seed(0), like.key.device
    offsets, sources, targets = torch.tensor(_STATE_STEPS, device=device).T.contiguous()
    query, key, value, g, beta = (torch.randn(len(offsets), *it.shape[1:], generator=chance).to(it) for it in like)
    inputs = DeltaInputs(query, key, value, -g.abs() / 8, beta.sigmoid())
    states = torch.randn(8, value.shape[1], key.shape[2], value.shape[2], generator=chance).to(device)
    states[ZERO_STATE] = 0
    expected_states, begins = states.clone(), torch.where(offsets > 0, targets.roll(1), sources)
    expected = [
        PORTABLE.run(inputs.part(at, at + 1), expected_states, begins[at, None], targets[at, None], offsets[at, None])
        for at in range(len(offsets))
    ]
    found = kernel.run(inputs, states, sources, targets, offsets)
    for pair in ((found, torch.cat(expected)), (states[:ZERO_STATE], expected_states[:ZERO_STATE])):
        if not (error := largest_error(*pair)) <= kernel_tolerance(value.dtype):
            raise SelfCheckError(f"it differs from the portable kernel by {error:.1%}")


@torch.inference_mode()
def check_lora_kernel(kernel: LoraKernel, adapters: Adapters) -> None:
    """Raise SelfCheckError if the LoRA kernel differs from plain torch on any shape of product in the model.

    Each trial has a row with a LoRA, a row without an adapter, and rows with a DoRA on the product's last layer alone.
    """
    chance, layers = torch.Generator().manual_seed(0), adapters.layers
    for columns in {(layers[name].in_features, *it.widths): it for name, it in adapters.served.items()}.values():
        layer = layers[last := columns.names[-1]]
        lora = adapters.tabled({name: random_factors(layers[name], 3, 1.0) for name in columns.names})
        dora = adapters.tabled({last: random_factors(layer, 20, 1.0, dora=True)})
        runs = [Run(lora, 0, 1), Run(dora, 2, 20)]
        inputs, found = (
            torch.randn(20, width, generator=chance).to(layer.device, layer.dtype)
            for width in (layer.in_features, sum(columns.widths))
        )
        add_runs(inputs, expected := found.clone(), columns, runs)
        with current_device(layer.device):
            kernel(inputs, found, columns, tiles_of(runs, 4).to(layer.device), dora.rank)
        if not (error := largest_error(found, expected)) <= kernel_tolerance(layer.dtype):
            raise SelfCheckError(f"it differs from plain torch by {error:.1%}")


def random_factors(layer: Layer, rank: int, strength: float, dora: bool = False) -> Factors:
    """Return a random LoRA or DoRA for the layer, which adds about `strength` times the size of the layer's input."""
    chance = torch.Generator().manual_seed(0)
    a, b = (torch.randn(shape, generator=chance) for shape in ((rank, layer.in_features), (layer.out_features, rank)))
    a, b = (a * layer.in_features**-0.5).to(layer.device), (b * (strength * rank**-0.5)).to(layer.device)
    gain = (torch.rand(layer.out_features, generator=chance) + 0.5).to(layer.device) if dora else None
    return Factors.of(a, b, gain, getattr(layer.base, "bias", None)).to(layer.device, layer.dtype)


def _kinds(layers: Iterable[AttentionLayer]) -> list[AttentionLayer]:
    """Return one layer of each distinct kind, so that a check need not repeat itself for identical layers."""
    alone = (replace(layer, source=None) for layer in layers)
    return list({replace(layer, params=layer.params._replace(sinks=None)): layer for layer in alone}.values())


def kernel_tolerance(dtype: torch.dtype) -> float:
    """Return the relative error that a kernel is allowed, which is a few roundings in `dtype`.

    The lower limit is for a host that lets torch multiply float32 in TensorFloat-32.
    """
    return max(4 * torch.finfo(dtype).eps, 2e-3)


def largest_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest error of any token's row, as a share of the expected row's norm."""
    return float(((found - expected).float().flatten(1).norm(dim=1) / expected.float().flatten(1).norm(dim=1)).max())


def _works(reference: Reference, index: int, most_tokens: int | None) -> list[Work]:
    """Cut the reference's text number `index` into the works that `logits_of_texts` runs, one for each step."""
    text = reference.texts[index]
    if most_tokens is None:
        stops = {len(text) // 3, *range(len(text) - 2, len(text))}
    else:
        stops = set(range(0, len(text), max(1, most_tokens // len(reference.texts))))
    edges = sorted({0, len(text)} | {stop for stop in stops if stop > 0})
    blocks = range(index, CHECK_BLOCKS, len(reference.texts))[::-1]
    request = EngineRequest.from_token_ids(text)
    works, source = [], None
    for (start, stop), target in zip(pairwise(edges), cycle(range(index, CHECK_STATES, len(reference.texts)))):
        work = Work(index, request, text, start, stop, blocks, score=True, window_table=blocks[::-1])
        works.append(replace(work, state_source=source, state_targets=((stop, target),)))
        source = target
    return works
