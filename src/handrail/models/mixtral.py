"""Mixtral: Mistral with a mixture of experts in every layer."""

from dataclasses import replace

from pydantic import PositiveInt

from handrail.models import mistral
from handrail.models.base import NumExperts
from handrail.models.config import Mixture
from handrail.models.facts import Facts


class ModelArgs(mistral.ModelArgs):
    renamings = ((".block_sparse_moe.", ".mlp."),)

    rms_norm_eps: float = 1e-5
    rope_theta: float = 1_000_000.0
    sliding_window: int | None = None
    num_local_experts: NumExperts = 8
    num_experts_per_tok: PositiveInt = 2

    def feed_forward(self, index: int) -> Mixture:
        names = self.name(index, "mlp.gate"), self.name(index, "mlp.experts")
        mixture = self.mixture(*names, self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)
        return replace(mixture, experts=replace(mixture.experts, names=("w1", "w3", "w2")))


FACTS = Facts(gguf=mistral.FACTS.gguf, loads_experts_apart=True)
