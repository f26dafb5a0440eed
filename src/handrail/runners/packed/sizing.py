"""The size of the KV cache of `packed`, from the memory that is free and what a step takes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from handrail.checkpoint.config import CheckpointConfig
from handrail.core.engine_request import EngineRequest
from handrail.core.runner import Work, blocks_for
from handrail.core.settings import Settings
from handrail.planning.cache_layout import CacheLayout, CacheSize
from handrail.planning.memory import ACTIVATION_BYTES, kv_cache_room
from handrail.planning.step_memory import STEP_TOKENS, StepMode, StepShape
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.packed.eager import EagerRunner
from handrail.runners.packed.kv_cache import AttentionLayer, KVCache
from handrail.runners.packed.recurrent.state import StateLayer

logger = logging.getLogger(__name__)


class StepNeeds(NamedTuple):
    """What steps need on one device. The defaults are a CPU's."""

    free_bytes: int = ACTIVATION_BYTES
    gathers: bool = True  # torch's attention reads some works, from a copy of their context


def step_memory(
    trial: EagerRunner,
    new_cache: Callable[[CacheSize], KVCache],
    model: hf.Model,
    context_length: int,
    settings: Settings,
) -> dict[torch.device, StepNeeds]:
    """Return what steps need on each device, by the plan's formula.

    A long prompt is run once too. If it takes more than the formula says, as it may in an unusual family, that counts.
    """
    base, devices = hf.unwrapped(model), trial.model.devices
    tokens = min(STEP_TOKENS, context_length)
    text, blocks = (0,) * tokens, range(blocks_for(tokens))
    works = [Work(0, EngineRequest.from_token_ids(text), text, 0, tokens, blocks)]
    gathers = not all(trial.kernel.takes(works, devices[0]))
    quantized, copies_experts = getattr(base, "is_quantized", False), trial.model.expert_bytes > 0
    mode = StepMode(base.dtype.itemsize, quantized, len(devices) == 1, gathers, copies_experts)
    shape = StepShape.of(CheckpointConfig(base.config), settings.trust_remote_code)
    planned = shape.step_bytes(settings, context_length, mode)
    eager = EagerRunner(trial.model, new_cache(CacheSize(len(blocks), len(blocks))), trial.kernel)
    needs = {}
    for device, peak in peak_memory(devices, partial(eager.logits, works)).items():
        step = planned
        if peak > planned.forward:
            logger.info("A step takes %d MB, where the plan has %d MB.", peak // 10**6, planned.forward // 10**6)
            step = planned._replace(forward=peak, graphs=planned.graphs * peak // planned.forward)
        needs[device] = StepNeeds(step.total, gathers)
    return needs


def size_that_fits(
    layers: Sequence[AttentionLayer],
    states: Sequence[StateLayer],
    settings: Settings,
    context_length: int,
    taken: Mapping[torch.device, StepNeeds],
) -> CacheSize:
    """Return the numbers of blocks, window blocks and states for which every device has room."""
    sizes = []
    for device in {it.device for it in layers} | {it.device for it in states}:
        held = [it for it in layers if it.device == device and it.source is None]
        needs = taken.get(device, StepNeeds())
        layout = CacheLayout(
            token_bytes=sum(it.bytes_per_token for it in held if not it.slides),
            window_token_bytes=sum(it.bytes_per_token for it in held if it.slides),
            sliding_window=widest_window(layers),
            state_bytes=sum(it.nbytes for it in states if it.device == device),
        ).packed(context_length, max(it.bytes_per_token for it in layers) if needs.gathers else 0)
        room = kv_cache_room(str(device), settings, settings.max_adapter_bytes or 0, needs.free_bytes)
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
