"""The Runner around the fused model."""

from collections.abc import Sequence

from handrail.core.resources import available_cores
from handrail.core.runner import RunnerCapabilities, RunnerOutput, Work
from handrail.loading.checkpoint import Checkpoint
from handrail.loading.memory import kv_cache_room, num_kv_blocks
from handrail.runners.fused.cache import CacheLayout
from handrail.runners.fused.jit import Target
from handrail.runners.fused.model import STEP_TOKENS, FusedModel
from handrail.runners.fused.shape import Shape
from handrail.runners.fused.support import Quantize, weight_bytes
from handrail.runners.sampling.host import sample


class FusedRunner:
    def __init__(self, checkpoint: Checkpoint, quantize: Quantize = "none") -> None:
        settings, target = checkpoint.settings, Target.host()
        room = kv_cache_room("cpu", settings, unloaded=weight_bytes(checkpoint, quantize))
        layout = CacheLayout(Shape.of(checkpoint.config))
        blocks = num_kv_blocks(settings, checkpoint.context_length, layout.bytes_per_token, room)
        self.model = FusedModel(checkpoint, quantize, blocks, settings.threads or available_cores(), target)
        self.capabilities = RunnerCapabilities(
            "fused", blocks, STEP_TOKENS, speculative_budget=6, step_bytes=self.model.program.bytes_per_step
        )

    def run(self, works: Sequence[Work]) -> list[RunnerOutput]:
        return [sample(work, logits) for work, logits in zip(works, self.model.forward(works), strict=True)]

    def release(self, sequence: int) -> None:
        """Nothing is kept outside the engine's blocks."""

    def close(self) -> None:
        self.model.close()
        del self.model
