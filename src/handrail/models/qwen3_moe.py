"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all of its layers."""

from dataclasses import replace

from pydantic import PositiveInt

from handrail.models import qwen3
from handrail.models.base import FULL, SLIDING, Flag, NumExperts
from handrail.models.config import MLP, Mixture
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(qwen3.ModelArgs):
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = None
    num_experts: NumExperts = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: Flag = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def feed_forward(self, index: int) -> MLP | Mixture:
        if index in (self.mlp_only_layers or ()) or (index + 1) % self.decoder_sparse_step:
            return self.mlp(index)
        names = self.name(index, "mlp.gate"), self.name(index, "mlp.experts")
        mixture = self.mixture(*names, self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size)
        return replace(mixture, renormalize=self.norm_topk_prob)

    def layer_type(self, index: int) -> str:
        return SLIDING if self.use_sliding_window else FULL


FACTS = Facts(gguf=GGUFFacts(architecture="qwen3moe"), loads_experts_apart=True)
