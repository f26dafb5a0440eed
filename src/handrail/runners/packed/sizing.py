"""The size of the KV cache of `packed`, from the memory that is free and what a step takes."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from handrail.core.engine_request import EngineRequest
from handrail.core.runner import BLOCK_SIZE, Work
from handrail.core.settings import Settings
from handrail.planning.cache_layout import CacheLayout, CacheSize
from handrail.planning.memory import kv_cache_room
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed import experts
from handrail.runners.packed.graphs import SIZES, EagerRunner
from handrail.runners.packed.kv_cache import AttentionLayer, KVCache
from handrail.runners.packed.recurrent.state import StateLayer
from handrail.runners.sampling.on_device import sampler_bytes


def step_memory(
    trial: EagerRunner, new_cache: Callable[[CacheSize], KVCache], reference: Reference, tokens: int, settings: Settings
) -> dict[torch.device, int]:
    """Return the bytes to keep free on each device for a step, measured by running the largest step once."""
    text, blocks = reference.texts[0][:1] * tokens, range(-(-tokens // BLOCK_SIZE))
    packed = trial.model
    eager = EagerRunner(packed, new_cache(CacheSize(len(blocks), len(blocks))), trial.kernel)
    peaks = peak_memory(
        packed.devices, partial(eager.logits, [Work(0, EngineRequest.from_token_ids(text), text, 0, tokens, blocks)])
    )
    taken = {device: 2 * peak for device, peak in peaks.items()}  # graphs have a pool of their own
    taken[packed.devices[0]] += sampler_bytes(settings.max_batch_size, reference.logits[0].shape[-1])
    taken[packed.devices[0]] += packed.expert_bytes * min(SIZES[-1], experts.most_tokens(packed.expert_bytes))
    return taken


def size_that_fits(
    layers: Sequence[AttentionLayer],
    states: Sequence[StateLayer],
    settings: Settings,
    context_length: int,
    taken: dict[torch.device, int],
) -> CacheSize:
    """Return the numbers of blocks, window blocks and states for which every device has room."""
    gathered = 2 * max(layer.bytes_per_token for layer in layers)  # attention may copy and widen one layer's context
    sizes = []
    for device in {it.device for it in layers} | {it.device for it in states}:
        held = [it for it in layers if it.device == device and it.source is None]
        layout = CacheLayout(
            token_bytes=gathered + sum(it.bytes_per_token for it in held if not it.slides),
            window_token_bytes=sum(it.bytes_per_token for it in held if it.slides),
            sliding_window=widest_window(layers),
            state_bytes=sum(it.nbytes for it in states if it.device == device),
        )
        room = kv_cache_room(str(device), settings, settings.max_adapter_bytes or 0, taken.get(device, 0))
        room -= 2 * layout.state_bytes  # for the two extra slots of `StateCache`
        sizes.append(layout.size_for(room, settings, context_length))
    return CacheSize(*(min(filter(None, counts), default=0) for counts in zip(*sizes, strict=True)))


def widest_window(layers: Sequence[AttentionLayer]) -> int:
    return max((layer.params.window or 0 for layer in layers if layer.slides), default=0)


def peak_memory(devices: Sequence[torch.device], action: Callable[[], object]) -> dict[torch.device, int]:
    """Run the action, and return the most extra memory that it held at once on each CUDA device."""
    before = {device: torch.cuda.memory_allocated(device) for device in devices if device.type == "cuda"}
    for device in before:
        torch.cuda.reset_peak_memory_stats(device)
    action()
    return {device: torch.cuda.max_memory_allocated(device) - held for device, held in before.items()}
