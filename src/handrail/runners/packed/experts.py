"""A mixture of experts inside a graph.

transformers groups the tokens by expert, and on most cards reads the groups' sizes back for that. Its other way copies
each token's experts, which waits for nothing, and so suits a graph of a few tokens.
"""

import torch

IMPLEMENTATION = ("_experts_implementation_internal", "batched_mm")
_MOST_COPIED_BYTES = 512 << 20  # beyond this, the copies of a layer take longer than its launches without a graph


def copied_bytes(model: torch.nn.Module) -> int:
    """For each token in one layer. 0 if the model has no experts, or can group them without waiting."""
    most = 0
    experts = (module for module in model.modules() if hasattr(module, "has_gate") and hasattr(module, "config"))
    for module in experts:
        if not _groups_on_the_card(weight := next(module.parameters())):
            chosen = getattr(module.config, "num_experts_per_tok", None) or getattr(module.config, "top_k_experts", 0)
            most = max(most, chosen * sum(each.nbytes for each in module.parameters()) // len(weight))
    return most


def most_tokens(bytes_per_token: int) -> int:
    return _MOST_COPIED_BYTES // max(1, bytes_per_token)


def _groups_on_the_card(weight: torch.Tensor) -> bool:
    """torch has a grouped product for Hopper and Blackwell."""
    suited = weight.is_cuda and weight.dtype == torch.bfloat16
    return suited and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
