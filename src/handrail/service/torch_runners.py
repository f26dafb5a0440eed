"""Loads a model through transformers, and builds `packed` or `sequential` on it. Importing this imports torch."""

import logging
from dataclasses import replace
from typing import Any

from handrail.checkpoint.checkpoint import Checkpoint
from handrail.core import faults
from handrail.core.errors import LoadError
from handrail.core.parts import Part
from handrail.core.runner import Runner
from handrail.core.settings import Settings
from handrail.hf.lora import put_lora
from handrail.hf.model import load_model
from handrail.planning.option import LoadOption
from handrail.runners import UnsupportedError
from handrail.runners.gpu.reference import Reference
from handrail.runners.packed.build import build_packed_runner
from handrail.runners.sequential.cache_mode import is_causal
from handrail.runners.sequential.generate_runner import GenerateRunner, spare_gpu_memory
from handrail.runners.sequential.runner import SequentialRunner

_SLOWER = "Requests take turns, which is much slower under load"

# The whole start is logged under one name, by which `check` silences it.
logger = logging.getLogger("handrail.service.assembly")


def load_transformers_model(checkpoint: Checkpoint, option: LoadOption) -> Any:
    """Load the checkpoint's model, with its own adapter if it has one."""
    trusted = checkpoint.settings.trust_remote_code
    model = load_model(checkpoint.config, checkpoint.weights, checkpoint.layout, trusted, option, checkpoint.name)
    if checkpoint.adapter is None or put_lora(model, checkpoint.adapter):
        return model

    from handrail.hf.peft_model import with_adapter  # importing peft takes seconds, which most models need not pay

    return with_adapter(model, checkpoint.adapter)


def build_image_runner(checkpoint: Checkpoint, model: Any) -> Runner:
    """Build the usual runner for text, inside one that also runs the requests with `image_inputs`."""
    settings, context_length = _runner_settings(checkpoint), checkpoint.context_length
    reference = Reference.of(model, settings, checkpoint.vocab_size, context_length)
    if settings.runner != "packed" and not is_causal(model, reference):
        logger.warning("Runner sequential: the model reads its prompt both ways. %s.", _SLOWER)
        return GenerateRunner(model, settings, context_length, None)
    with spare_gpu_memory(model, settings):
        text = _text_runner(model, settings, context_length, reference, None)
    logger.info("Requests with images take turns in the model's own generate.")
    return GenerateRunner(model, settings, context_length, text)


def build_runner(checkpoint: Checkpoint, model: Any, cache_of: Runner | None) -> Runner:
    settings, context_length = _runner_settings(checkpoint), checkpoint.context_length
    reference = Reference.of(model, settings, checkpoint.vocab_size, context_length)
    cache_of = cache_of.text if isinstance(cache_of, GenerateRunner) else cache_of
    return _text_runner(model, settings, context_length, reference, cache_of)


def _text_runner(
    model: Any, settings: Settings, context_length: int, reference: Reference, cache_of: Runner | None
) -> Runner:
    """Build the runner that the settings name. Otherwise build `packed`, or `sequential` if its self-check fails."""
    stepped_down = None
    if settings.runner == "sequential":
        logger.info("Runner sequential: the settings ask for it.")
    elif settings.runner == "auto" and model.device.type == "mps":
        logger.warning("Runner sequential: packed is not tuned for mps. %s.", _SLOWER)
    else:
        try:
            runner = build_packed_runner(model, settings, context_length, reference, cache_of=cache_of)
        except Exception as error:
            if isinstance(error, LoadError) or faults.is_out_of_memory(error):
                raise  # lighter weights are the cure
            _announce_sequential(error, settings)
            stepped_down = f"packed: {faults.describe(error)}"
        else:
            logger.info("Runner packed: the model's state fits its cache, and it passed the self-check.")
            return runner
        faults.free_memory()
    if settings.compile:
        logger.warning("compile is set, and has no effect on the sequential runner.")
    sequential = SequentialRunner(model, settings, context_length, reference)
    sequential.capabilities = replace(sequential.capabilities, parts=(Part("runner", "sequential", stepped_down),))
    return sequential


def _runner_settings(checkpoint: Checkpoint) -> Settings:
    """Return the settings with the room for adapters, which these runners keep free when they size the KV cache."""
    return checkpoint.settings.model_copy(update={"max_adapter_bytes": checkpoint.adapter_room or None})


def _announce_sequential(error: Exception, settings: Settings) -> None:
    """Say why `sequential` takes over from `packed`, or raise if the settings forbid it."""
    reason = faults.describe(error)
    if settings.runner == "packed":
        raise LoadError(
            f"The packed runner cannot serve this model: {reason}. Set runner to auto or sequential."
        ) from error
    if isinstance(error, UnsupportedError):  # no failure: sequential is the runner for such a model
        logger.warning("Runner sequential: packed cannot serve this model: %s. %s.", reason, _SLOWER)
    elif settings.fallback is not False:
        logger.warning(
            "FALLBACK: the runner is sequential, as packed failed: %s. %s. Set fallback = false to stop instead.",
            reason,
            _SLOWER,
        )
    else:
        raise LoadError(
            f"The packed runner failed, and fallback is false: {reason}. Set runner to sequential, or allow fallback."
        ) from error
