"""One matrix for each expert of a layer, in floats, 8 bits or NF4, and its product with the rows routed to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Self

import torch
from torch.nn import functional

from handrail.hf.int8.linear import round_rows

NF4_BLOCK = 64  # the number of weights in a row that share a scale


@dataclass(frozen=True, slots=True)
class Stack:
    """A matrix for each expert. Where there are `scales`, the matrices are rounded."""

    weights: torch.Tensor  # [experts, out, in]. NF4 has two in a byte, the high half first, and pads to whole blocks.
    in_features: int
    scales: torch.Tensor | None = None  # [experts, out, blocks]. In 8 bits a whole row is one block.
    levels: torch.Tensor | None = None  # the 16 values of NF4

    @classmethod
    def plain(cls, weights: torch.Tensor) -> Self:
        return cls(weights, weights.shape[2])

    @classmethod
    def rounded(cls, weights: torch.Tensor, bits: int) -> Self:
        """Round [experts, out, in] floats to 8 bits or to NF4. One expert is done at a time, to save memory."""
        count, _, in_features = weights.shape
        for expert, matrix in enumerate(weights):
            codes, scale = round_rows(matrix) if bits == 8 else _round_to_nf4(matrix)
            if expert == 0:
                rounded, scales = codes.new_empty(count, *codes.shape), scale.new_empty(count, *scale.shape)
            rounded[expert], scales[expert] = codes, scale
        if bits == 8:
            return cls(rounded, in_features, scales[:, :, None])
        from bitsandbytes.functional import get_4bit_type

        return cls(rounded, in_features, scales, get_4bit_type("nf4", device=weights.device))

    def matrix(self, expert: int, dtype: torch.dtype) -> torch.Tensor:
        """Return one expert's matrix as [out, in] floats."""
        weights = self.weights[expert]
        if self.scales is None:
            return weights.to(dtype)
        if self.levels is None:
            return torch.mul(weights, self.scales[expert], out=weights.new_empty(weights.shape, dtype=dtype))
        from bitsandbytes.functional import QuantState, dequantize_4bit

        scales, shape = self.scales[expert].flatten().float(), torch.Size((len(weights), 2 * weights.shape[1]))
        state = QuantState(scales, shape, blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)
        padded: torch.Tensor = dequantize_4bit(weights.view(-1, 1), state)
        return padded[:, : self.in_features]


def _round_to_nf4(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a matrix's codes and scales. A scale is its block's largest weight, so the matrix's type holds it."""
    from bitsandbytes.functional import quantize_4bit

    padded = functional.pad(matrix, (0, -matrix.shape[1] % NF4_BLOCK)).contiguous()
    codes, state = quantize_4bit(padded, blocksize=NF4_BLOCK, quant_type="nf4")
    return codes.view(len(matrix), -1), state.absmax.view(len(matrix), -1).to(matrix.dtype)


class Routing:
    """A step's choices of experts, sorted by expert. Each choice is one row of the experts' products."""

    def __init__(self, choices: torch.Tensor, count: int) -> None:
        self.experts, self.order = choices.flatten().sort(stable=True)
        # Expert e has the rows from bounds[e] up to bounds[e + 1].
        self.bounds = torch.searchsorted(self.experts, torch.arange(count + 1, device=choices.device))

    @cached_property
    def used(self) -> dict[int, slice]:
        """The rows of each expert that has any. Reading them makes the host wait for the GPU."""
        ends = enumerate(pairwise(self.bounds.tolist()))
        return {expert: slice(start, stop) for expert, (start, stop) in ends if start < stop}


# It multiplies each of the sorted rows by its own expert's matrix.
GroupedProduct = Callable[[torch.Tensor, Stack, Routing], torch.Tensor]


def looped_product(rows: torch.Tensor, stack: Stack, routing: Routing) -> torch.Tensor:
    """Return the grouped product in plain torch, converting one expert's matrix to the rows' type at a time."""
    outputs = rows.new_empty(len(rows), stack.weights.shape[1])
    for expert, own in routing.used.items():
        torch.mm(rows[own], stack.matrix(expert, rows.dtype).T, out=outputs[own])
    return outputs
