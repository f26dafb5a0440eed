"""Rotary embeddings whose frequencies follow a batch's longest sequence, made to follow each token's own."""

import torch

from handrail.runners import transformers_model as stock
from handrail.runners.probe import UnsupportedError


class RotaryTable(torch.nn.Module):
    """What the stock module returns for each position, computed once.

    With LongRoPE the first `switch` rows serve sequences of up to that length. Position p of a longer sequence is in
    row `switch + p`. A look-up also spares the stock module's test of the length, which would stall a CUDA graph.
    """

    def __init__(self, rotary: torch.nn.Module, like: torch.Tensor, context_length: int, switch: int | None) -> None:
        super().__init__()
        lengths = [context_length] if switch is None else [switch, context_length]
        tables = [rotary(like, torch.arange(length, device=like.device)[None]) for length in lengths]
        self._parts = [torch.cat(parts, dim=1)[0].to(like.device) for parts in zip(*tables, strict=True)]

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(part[position_ids.to(part.device)] for part in self._parts)


def rope_switch(model: stock.Model, context_length: int) -> int | None:
    switch = stock.longrope_switch(model)
    return switch if switch is not None and switch < context_length else None


@torch.no_grad()
def rotary_table(model: stock.Model, context_length: int) -> tuple[torch.nn.Module, RotaryTable] | None:
    """The module whose `rotary_emb` must be replaced, and the replacement."""
    found = list(stock.length_dependent_rope(model))
    switch = rope_switch(model, context_length)
    if not found and switch is None:
        return None
    holders = [module for module in model.modules() if found and getattr(module, "rotary_emb", None) is found[0][0]]
    if len(found) != 1 or len(holders) != 1 or stock.arguments(found[0][0]) != {"x", "position_ids"}:
        raise UnsupportedError("its rotary embedding depends on the sequence's length in an unknown way")
    rotary, kind = found[0]
    if kind != "longrope" and context_length > stock.text_config(model).max_position_embeddings:
        raise UnsupportedError(
            'its dynamic RoPE changes at every step past max_position_embeddings (runner = "packed" stops there)'
        )
    like = torch.empty(1, dtype=model.dtype, device=stock.devices(model)[0])
    return holders[0], RotaryTable(rotary, like, context_length, switch)
