"""GraniteMoE: Granite with a mixture of experts in every layer."""

from pydantic import PositiveInt

from handrail.models import granite
from handrail.models.config import Mixture
from handrail.models.facts import Facts
from handrail.models.gguf import GGUFFacts


class ModelArgs(granite.ModelArgs):
    renamings = (
        (".input_linear.weight", ".experts.gate_up_proj"),
        (".output_linear.weight", ".experts.down_proj"),
        (".router.layer.", ".router."),
    )

    num_local_experts: PositiveInt = 8
    num_experts_per_tok: PositiveInt = 2

    def feed_forward(self, index: int) -> Mixture:
        names = self.name(index, "block_sparse_moe.router"), self.name(index, "block_sparse_moe.experts")
        return self.mixture(*names, self.num_local_experts, self.num_experts_per_tok, self.intermediate_size)


FACTS = Facts(gguf=GGUFFacts(architecture="granitemoe", adjacent_rope=True, multipliers=True))
