"""Choose the runner for a model that transformers has loaded."""

import logging

from handrail.core.errors import LoadError
from handrail.core.resources import available_cores
from handrail.core.runner import Runner
from handrail.loading.checkpoint import Checkpoint
from handrail.runners import transformers_model as stock
from handrail.runners.packed.build import packed_runner
from handrail.runners.probe import Probe, describe
from handrail.runners.sequential.runner import SequentialRunner

log = logging.getLogger(__name__)


def stock_runner(model: stock.Model, checkpoint: Checkpoint) -> Runner:
    """`packed` if it passes its self-check on this model, else `sequential`; or the one that the settings name."""
    settings, context_length = checkpoint.settings, checkpoint.context_length
    if settings.runner == "fused":
        raise LoadError("The fused runner cannot serve a model that transformers has loaded. Set runner to auto.")
    device = stock.devices(model)[0]
    if device.type == "cpu":
        stock.use_threads(settings.threads or available_cores())
    probe = Probe.of(model, checkpoint.vocab_size, context_length)

    if settings.runner == "sequential":
        reason = "the settings ask for it"
    elif settings.runner == "auto" and device.type not in ("cpu", "cuda"):
        reason = f"packed is not tuned for {device.type}"
    else:
        try:
            runner = packed_runner(model, settings, context_length, probe)
        except LoadError:
            raise  # no room for a cache, which is no different for sequential
        except Exception as error:
            if settings.runner == "packed":
                raise LoadError(
                    f"The packed runner cannot serve this model: {describe(error)}. Set runner to auto or sequential."
                ) from error
            reason = f"packed cannot serve this model: {describe(error)}"
        else:
            log.info("Runner packed: all of the model's state is keys and values, and it passed the self-check.")
            return runner
        stock.free_device_memory()
    log.info("Runner sequential: %s.", reason)
    if settings.compile:
        log.warning("compile is set, and has no effect on the sequential runner.")
    return SequentialRunner(model, settings, context_length, probe)
