"""Qwen3.5-MoE: Qwen3.5 with a mixture of experts in every layer, and a shared expert behind a gate."""

from dataclasses import replace

from pydantic import PositiveInt

from handrail.models import qwen3_5_text
from handrail.models.config import MLP, Linear, Mixture
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(qwen3_5_text.ModelArgs):
    intermediate_size: int = 0  # no layer uses it
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512

    def feed_forward(self, index: int) -> Mixture:
        name, sizes = self.name(index, "mlp"), (self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size)
        return replace(
            self.mixture(f"{name}.gate", f"{name}.experts", *sizes),
            shared=MLP(f"{name}.shared_expert", self.hidden_size, self.shared_expert_intermediate_size, "silu"),
            shared_gate=Linear(f"{name}.shared_expert_gate", self.hidden_size, 1, sensitive=True),
        )


FACTS = Facts(loads_experts_apart=True, gguf=GGUFFacts(architecture="qwen35moe", mlp_norm="post_attention_norm"))
