"""The `packed` runner."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from handrail.core.errors import ClosedError
from handrail.core.runner import RunnerCapabilities, RunnerOutput, Work
from handrail.runners import transformers_model as stock
from handrail.runners.packed.steps import EagerSteps, FixedSteps

Sampler = Callable[[Sequence[Work], torch.Tensor], list[RunnerOutput]]


class PackedRunner:
    def __init__(
        self,
        capabilities: RunnerCapabilities,
        eager: EagerSteps,
        fixed: FixedSteps | None,
        sampler: Sampler,
        threads: int | None,
    ) -> None:
        self.capabilities = capabilities
        self.sampler = sampler
        self.eager: EagerSteps | None = eager
        self.fixed = fixed
        self._threads = threads

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        stock.use_threads(self._threads)
        try:
            return self.sampler(works, self.logits(works))
        except torch.OutOfMemoryError:
            pass
        raise stock.recover_from_out_of_memory()

    def release(self, sequence: int) -> None:
        """All that a sequence has is in the engine's blocks."""

    def close(self) -> None:
        self.eager = self.fixed = None
        stock.free_device_memory()

    def logits(self, works: Sequence[Work]) -> torch.Tensor:
        """Safe to repeat: a step writes only what it would write again."""
        if self.eager is None:
            raise ClosedError("The runner is closed.")
        self.eager.cache.copy_blocks([work.copy for work in works if work.copy])
        for work in works:
            if work.start == self.eager.model.rope_switch == len(work.token_ids) - 1:
                self._reread(self.eager, work)
        if self.fixed and (shape := self.fixed.shape_for(works)):
            return self.fixed.logits(works, shape)
        return self.eager.logits(works)

    def _reread(self, eager: EagerSteps, work: Work) -> None:
        """The sequence has just outgrown LongRoPE's short frequencies, with which its cache was made."""
        for start in range(0, work.start, self.capabilities.max_batched_tokens):
            stop = min(start + self.capabilities.max_batched_tokens, work.start)
            eager.logits([replace(work, start=start, stop=stop, score=False)])
