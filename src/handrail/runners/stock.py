"""Choose the runner for a model that transformers has loaded."""

import logging

from handrail.core.errors import LoadError
from handrail.core.resources import available_cores
from handrail.core.runner import Runner
from handrail.core.settings import Settings
from handrail.loading.checkpoint import Checkpoint
from handrail.loading.faults import is_out_of_memory
from handrail.runners import transformers_model as stock
from handrail.runners.packed.build import packed_runner
from handrail.runners.probe import Probe, UnsupportedError, describe
from handrail.runners.sequential.runner import SequentialRunner

log = logging.getLogger(__name__)

_SLOWER = "Requests take turns, which is much slower under load"


def stock_runner(model: stock.Model, checkpoint: Checkpoint) -> Runner:
    """`packed` if it passes its self-check on this model, else `sequential`; or the one that the settings name."""
    settings, context_length = checkpoint.settings, checkpoint.context_length
    if settings.runner == "fused":
        raise LoadError("The fused runner cannot serve a model that transformers has loaded. Set runner to auto.")
    device = stock.devices(model)[0]
    if device.type == "cpu":
        stock.use_threads(settings.threads or available_cores())
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_is_news)
    probe = Probe.of(model, checkpoint.vocab_size, context_length)

    if settings.runner == "sequential":
        log.info("Runner sequential: the settings ask for it.")
    elif settings.runner == "auto" and device.type not in ("cpu", "cuda"):
        log.warning("Runner sequential: packed is not tuned for %s. %s.", device.type, _SLOWER)
    else:
        try:
            runner = packed_runner(model, settings, context_length, probe)
        except Exception as error:
            if isinstance(error, LoadError) or is_out_of_memory(error):
                raise  # lighter weights are the cure, and the caller knows of them
            _step_down(error, settings)
        else:
            log.info("Runner packed: all of the model's state is keys and values, and it passed the self-check.")
            return runner
        stock.free_device_memory()
    if settings.compile:
        log.warning("compile is set, and has no effect on the sequential runner.")
    return SequentialRunner(model, settings, context_length, probe)


def _step_down(error: Exception, settings: Settings) -> None:
    """Announce that `sequential` takes over, or raise if the settings forbid it."""
    reason = describe(error)
    if settings.runner == "packed":
        raise LoadError(
            f"The packed runner cannot serve this model: {reason}. Set runner to auto or sequential."
        ) from error
    if isinstance(error, UnsupportedError):  # no failure: sequential is the runner for such a model
        log.warning("Runner sequential: packed cannot serve this model: %s. %s.", reason, _SLOWER)
    elif settings.fallback:
        log.warning(
            "FALLBACK: the runner is sequential, as packed failed: %s. %s. Set fallback = false to stop instead.",
            reason,
            _SLOWER,
        )
    else:
        raise LoadError(
            f"The packed runner failed, and fallback is false: {reason}. Set runner to sequential, or allow fallback."
        ) from error


def _is_news(record: logging.LogRecord) -> bool:
    """bitsandbytes says that it casts its inputs to float16 at each call of each 8-bit layer."""
    return "inputs will be cast" not in str(record.msg)
