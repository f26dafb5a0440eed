"""Choose the runner for a model that transformers has loaded."""

from typing import Any

from handrail.core.runner import Runner
from handrail.runners.probe import Probe
from handrail.runners.sequential.runner import SequentialRunner


def stock_runner(model: Any, checkpoint: Any) -> Runner:
    probe = Probe.of(model, checkpoint.vocab_size, checkpoint.context_length)
    return SequentialRunner(model, checkpoint.settings, checkpoint.context_length, probe)
