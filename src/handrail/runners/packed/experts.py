"""Lets a mixture of experts run inside a CUDA graph.

By default transformers groups the tokens by expert, and on most cards it waits to read the groups' sizes back from the
GPU, which a graph cannot do. Its `batched_mm` implementation copies the weights of each token's experts instead. That
waits for nothing, and suits a graph of a few tokens. Rounded experts need no copies, as their kernel never waits.
"""

from collections.abc import Iterable

import torch
from transformers import PretrainedConfig

from handrail.hf.experts.forward import is_experts, rounded_of
from handrail.planning.step_memory import GROUPING_CAPABILITIES, MOST_EXPERT_COPIES
from handrail.runners.gpu.transformers_model import Swap

_IMPLEMENTATION = "_experts_implementation_internal"


def grouping(configs: Iterable[PretrainedConfig]) -> list[Swap]:
    """Return the swaps that keep transformers from choosing for itself, as it may copy gigabytes of experts."""
    return [(vars(it), _IMPLEMENTATION, "grouped_mm") for it in configs if vars(it).get(_IMPLEMENTATION) == "auto"]


def copying(configs: Iterable[PretrainedConfig]) -> list[Swap]:
    return [(vars(config), _IMPLEMENTATION, "batched_mm") for config in configs]


def copied_bytes(model: torch.nn.Module) -> int:
    """Return the bytes of experts' weights that `batched_mm` copies for one token in one layer.

    Return 0 if the model has no experts, or only rounded ones, or if the card can group tokens without waiting.
    """
    most = 0
    experts = (module for module in model.modules() if is_experts(module) and not rounded_of(module))
    for module in experts:
        if not _groups_on_the_card(weight := next(module.parameters())):
            chosen = getattr(module.config, "num_experts_per_tok", None) or getattr(module.config, "top_k_experts", 0)
            most = max(most, chosen * sum(each.nbytes for each in module.parameters()) // len(weight))
    return most


def lack_their_kernel(model: torch.nn.Module) -> bool:
    """Return whether the model has rounded experts that run in plain torch, which waits for the GPU in every layer."""
    return any(rounded and not rounded.kernel for rounded in map(rounded_of, model.modules()))


def most_tokens(bytes_per_token: int) -> int:
    """Return the most tokens for which a graph that copies experts is still faster than no graph."""
    return MOST_EXPERT_COPIES // max(1, bytes_per_token)


def _groups_on_the_card(weight: torch.Tensor) -> bool:
    """Return whether torch has a grouped product for this weight, as it has for bfloat16 on Hopper and Blackwell."""
    suited = weight.is_cuda and weight.dtype == torch.bfloat16
    return suited and torch.cuda.get_device_capability(weight.device)[0] in GROUPING_CAPABILITIES
