"""The self-check of flash-linear-attention's kernels, which transformers uses on a GPU wherever they are installed."""

import importlib.util
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch

from handrail.core.faults import describe

# Functions of a family's module, each with the tokens to check it on. Each wraps transformers' own in plain torch.
_RULES = {"torch_chunk_gated_delta_rule": 150, "torch_recurrent_gated_delta_rule": 1}

logger = logging.getLogger(__name__)


def check_delta_rules(model: Any) -> None:
    """Check flash-linear-attention's kernels, and replace one that fails by transformers' own code.

    The replacement holds for every runner, and for the reference of their self-checks.
    """
    layer = next((module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet")), None)
    if layer is None or not importlib.util.find_spec("fla"):
        return
    names = inspect.unwrap(type(layer).forward).__globals__
    for name, tokens in _RULES.items():
        if name in names:
            try:
                _check(names[name], layer, tokens, model.dtype)
            except Exception as error:
                names[name] = inspect.unwrap(names[name])
                logger.warning("Stepping down from a kernel of flash-linear-attention: %s", describe(error))


@torch.no_grad()
def _check(rule: Callable[..., Any], layer: Any, tokens: int, dtype: torch.dtype) -> None:
    chance, device = torch.Generator().manual_seed(0), next(layer.parameters()).device

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, generator=chance).to(device)

    # In some versions the layer repeats its key heads itself, and in others the rule does.
    repeats = "repeat_interleave" in inspect.unwrap(type(layer).forward).__code__.co_names
    heads = layer.num_v_heads
    keys = (tokens, heads if repeats else layer.num_k_heads, layer.head_k_dim)
    inputs = [noise(*shape).to(dtype) for shape in (keys, keys, (tokens, heads, layer.head_v_dim))]
    options = {
        "g": -noise(tokens, heads).abs() / 50,
        "beta": noise(tokens, heads).sigmoid().to(dtype),
        "initial_state": noise(heads, layer.head_k_dim, layer.head_v_dim),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }
    for found, expected in zip(rule(*inputs, **options), inspect.unwrap(rule)(*inputs, **options), strict=True):
        error = float((found.float() - expected.float()).norm() / expected.float().norm())
        if not error <= max(4 * torch.finfo(dtype).eps, 0.01):  # its kernels multiply float32 in TensorFloat-32
            raise ArithmeticError(f"it differs from transformers' own code by {error:.1%}")
