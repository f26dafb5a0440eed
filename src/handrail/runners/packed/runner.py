"""The `packed` runner, which runs a step of many sequences as one forward pass."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch

from handrail.checkpoint.adapter import Adapter
from handrail.core.errors import ClosedError
from handrail.core.runner import LaunchedStep, RunnerCapabilities, RunnerOutput, Work
from handrail.runners.gpu import transformers_model as hf
from handrail.runners.packed import kernel_choice
from handrail.runners.packed.adapters import TabledWeights
from handrail.runners.packed.eager import EagerRunner
from handrail.runners.packed.graphs import Capture, GraphRunner
from handrail.runners.sampling.device import DeviceSampling, Sampled, sample_on_host
from handrail.runners.transfers import Mark

_Result = TypeVar("_Result")
Sampler = Callable[[Sequence[Work], torch.Tensor], list[RunnerOutput]]

logger = logging.getLogger(__name__)


class PackedRunner:
    """The runner that packs all of a step's tokens into one forward pass, in a CUDA graph if one fits the step."""

    def __init__(
        self,
        capabilities: RunnerCapabilities,
        eager: EagerRunner,
        graphs: GraphRunner | None,
        adapter_graphs: GraphRunner | None,
        capture: Capture | None,
        sampler: Sampler,
        threads: int | None,
        lora_kernel_untried: bool,
    ) -> None:
        self.capabilities = capabilities
        self.sampler = sampler
        self.eager: EagerRunner | None = eager
        self.graphs = graphs
        self.adapter_graphs = adapter_graphs  # for steps with a named adapter
        self._capture = capture  # holds graphs that failed their check, which must outlive the others
        self._threads = threads
        self._lora_kernel_untried = lora_kernel_untried

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        sampler = sample_on_host if _classifies(works) else self.sampler
        return self.guarded(lambda: sampler(works, self.logits(works)))

    def launch(self, works: Sequence[Work], after: LaunchedStep | None) -> LaunchedStep | None:
        if _classifies(works) or self.eager is None:
            return None
        sampled = after.sampling.sampled if isinstance(after, _LaunchedStep) and after.sampling else None
        began = self.guarded(partial(Mark, self.eager.model.devices[0]))
        return _LaunchedStep(self, works, began, self.guarded(lambda: self.logits(works, sampled)))

    def guarded(self, action: Callable[[], _Result]) -> _Result:
        """Run part of a step. Raise `DeviceLostError` if it fails and the GPU no longer works."""
        hf.use_threads(self._threads)
        try:
            return action()
        except torch.OutOfMemoryError:
            pass
        except Exception:
            hf.require_working(self.eager.model.devices if self.eager else ())
            raise
        raise hf.recover_from_out_of_memory()

    def load_adapter(self, adapter: Adapter) -> TabledWeights:
        if (eager := self.eager) is None:
            raise ClosedError("The runner is closed.")
        weights = eager.model.adapters.load(adapter)
        if self._lora_kernel_untried:
            self._lora_kernel_untried = False
            kernel_choice.use_lora_kernel(eager)
        if self.graphs and not self.adapter_graphs and eager.model.adapters.kernel:
            logger.warning(
                "Steps with this adapter run without CUDA graphs, which is slower. Set adapters or max_adapter_bytes "
                "at the start to have them captured."
            )
        return weights

    def release(self, sequence: int) -> None:
        """Do nothing, as a sequence's state lies wholly in blocks and slots that the engine manages."""

    def close(self) -> None:
        self.eager = self.graphs = self.adapter_graphs = self._capture = None
        hf.free_device_memory()

    def logits(self, works: Sequence[Work], sampled: Sampled | None = None) -> torch.Tensor:
        """Run the model on a step's works, and return `logit_rows` rows of logits for each, in order.

        A step is safe to repeat, as it would write the same values to the same places in the cache.
        """
        if self.eager is None:
            raise ClosedError("The runner is closed.")
        self.eager.cache.copy_blocks(works)
        if len(passes := self.eager.model.adapters.passes(works)) < 2:
            return self._forward(self.eager, works, sampled)
        rows: dict[int, torch.Tensor] = {}
        for places in passes:
            logits = self._forward(self.eager, [works[place] for place in places], sampled)
            rows.update(zip(places, torch.split(logits, [works[place].logit_rows for place in places]), strict=True))
        return torch.cat([rows[place] for place in range(len(works))])

    def _forward(self, eager: EagerRunner, works: Sequence[Work], sampled: Sampled | None) -> torch.Tensor:
        graphs = self.adapter_graphs if any(work.request.adapter for work in works) else self.graphs
        if graphs and (graph := graphs.graph_for(works)):
            return graphs.logits(works, graph, sampled)
        return eager.logits(works, sampled=sampled)


class _LaunchedStep:
    """A step in the device's queue. It holds its logits only until their sampling is queued."""

    def __init__(self, runner: PackedRunner, works: Sequence[Work], began: Mark, logits: torch.Tensor) -> None:
        self._runner, self._works, self._began, self._logits = runner, works, began, [logits]
        self.sampling: DeviceSampling | None = None

    def sample(self, wanted: Sequence[bool]) -> None:
        self.sampling = self._runner.guarded(lambda: DeviceSampling(self._works, self._logits.pop(), wanted))

    def wait(self) -> tuple[list[RunnerOutput], float]:
        assert self.sampling is not None
        return self._runner.guarded(self.sampling.outputs), self.sampling.done.seconds_since(self._began)


def _classifies(works: Sequence[Work]) -> bool:
    return any(work.request.task == "classify" for work in works)
