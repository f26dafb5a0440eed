"""What `packed` and `sequential` both need to know of a loaded transformers model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from handrail.checkpoint.versions import rope_of
from handrail.core.errors import DeviceLostError, EngineError
from handrail.core.faults import describe, free_memory
from handrail.core.resources import available_cores
from handrail.core.settings import Settings

Model = Any  # a transformers causal LM, perhaps inside peft's wrapper
Swap = tuple[dict[str, Any], str, Any]  # a dict, a key, and the value that `swapped` puts there for a while
Forwards = dict[torch.nn.Module, Callable[..., Any]]  # for each module, what runs in place of its forward pass

_ABSENT = object()


def unwrapped(model: Model) -> Model:
    """Return the model without peft's outer wrapper, if it has one. The adapter's layers stay inside the model."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def text_config(model: Model) -> Any:
    return unwrapped(model).config.get_text_config()


def arguments(module: torch.nn.Module) -> frozenset[str]:
    """Return the names of the arguments of a module's forward pass.

    This also works under accelerate's hooks, which keep the signature of the method that they wrap.
    """
    return frozenset(inspect.signature(module.forward).parameters)


def devices(model: Model) -> list[torch.device]:
    """Return the devices on which the model computes, starting with the one that takes its input.

    `meta`, where offloaded weights rest, is left out.
    """
    found: dict[torch.device, None] = {}
    for module in (unwrapped(model).get_input_embeddings(), *model.modules()):
        hooked = getattr(getattr(module, "_hf_hook", None), "execution_device", None)
        # A tensor's device always has its index, which a hook's "cuda" lacks.
        held = module.parameters(recurse=False) if hooked is None else [torch.empty(0, device=hooked)]
        places = [tensor.device for tensor in held]
        found.update(dict.fromkeys(place for place in places if place.type != "meta"))
    return list(found)


def moved(inputs: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Return a processor's outputs with their tensors on `device`, and with those of floats in `dtype`."""

    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, dtype if value.is_floating_point() else None)
        return list(map(move, value)) if isinstance(value, list) else value

    return {name: move(value) for name, value in inputs.items()}


@contextmanager
def swapped(swaps: Sequence[Swap]) -> Iterator[None]:
    """Set each swap's key in its dict for the duration of the block, and then restore what was there."""
    before = [place.get(name, _ABSENT) for place, name, _ in swaps]
    for place, name, value in swaps:
        place[name] = value
    try:
        yield
    finally:
        for (place, name, _), value in zip(swaps, before, strict=True):
            if value is _ABSENT:
                place.pop(name, None)
            else:
                place[name] = value


def forward_swaps(forwards: Forwards) -> list[Swap]:
    """Return the swaps that replace each module's forward pass."""
    return [(vars(module), "forward", forward) for module, forward in forwards.items()]


def length_dependent_rope(model: Model) -> Iterator[tuple[Any, str]]:
    """Yield each rotary module whose frequencies depend on the sequence's length, with its kind of RoPE."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for kind in set(kinds.values()) if isinstance(kinds, dict) else {kinds}:
            if isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind):
                yield module, kind


def longrope_switch(model: Model) -> int | None:
    """Return the length at which LongRoPE changes its frequencies, or None for a model without LongRoPE.

    A longer sequence uses the other frequencies at every position, so the keys cached until then cannot be reused.
    """
    config = text_config(model)
    if "long_factor" not in (rope := rope_of(config)):
        return None
    key = "original_max_position_embeddings"
    return int(getattr(config, key, None) or rope.get(key) or config.max_position_embeddings)


def threads_for(model: Model, settings: Settings) -> int | None:
    """Return the number of CPU threads for torch, or None for a model on a GPU, where torch's default stays."""
    return (settings.threads or available_cores()) if devices(model)[0].type == "cpu" else None


def use_threads(count: int | None) -> None:
    """Set torch's number of CPU threads for the calling thread.

    OpenMP keeps a count for each calling thread, and the engine's thread is not the one that loaded the model.
    """
    if count is not None and torch.get_num_threads() != count:
        torch.set_num_threads(count)


def free_device_memory() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        free_memory()  # this collects garbage too, as accelerate's hooks tie a model into reference cycles


def require_working(places: Iterable[torch.device]) -> None:
    """Raise DeviceLostError if one of the GPUs no longer works. Call this after a failed step.

    A fault inside a kernel makes every later CUDA call fail, so waiting for the GPU reveals it.
    """
    for place in places:
        if place.type == "cuda":
            try:
                torch.cuda.synchronize(place)
            except RuntimeError as error:
                raise DeviceLostError(f"GPU {place.index} no longer works ({describe(error)})") from error


def recover_from_out_of_memory() -> EngineError:
    """Free the GPU's cached memory, and return the error to report for the step that ran out.

    Call this after the `except` block has ended, as the traceback holds the failed step's tensors.
    """
    free_device_memory()
    return EngineError("The GPU ran out of memory. Send a shorter prompt, or lower cache_tokens or max_batch_size.")
