"""Finds, by timing both on the card, the numbers of rows for which the 8-bit kernel beats the dense product."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, groupby, pairwise

import torch

from handrail.hf.device_time import Timer

# (inputs, weight, scale, bias) to outputs. Inputs and outputs are [rows, features].
Int8Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
Operands = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # a layer's weight, scale and bias
RowRanges = tuple[tuple[int, int], ...]  # each with its fewest and its most rows

# Each of these is timed for the rows since the one before. With more, arithmetic sets the pace, and cuBLAS is better.
_TIMED_ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_TIMED_BYTES = 192 << 20  # several times a card's L2 cache, so that the weights come from memory as they do in a step
_MOST_TIMED_LAYERS = 16


@torch.no_grad()
def winning_rows(
    kernel: Int8Product, dense: Int8Product, layers: Sequence[Operands], dtype: torch.dtype, timer: Timer
) -> RowRanges:
    """Time both products on the last few of one device's layers, and return the rows for which `kernel` is faster.

    The last layers are the decoder's, where the first may be a vision tower's.
    """
    last = layers[-_MOST_TIMED_LAYERS:][::-1]
    before = accumulate((weight.nbytes for weight, _, _ in last), initial=0)
    sample = [layer for layer, taken in zip(last, before, strict=False) if taken < _TIMED_BYTES]
    inputs = [random_rows(_TIMED_ROWS[-1], weight, dtype) for weight, _, _ in sample]

    def run(product: Int8Product, rows: int) -> None:
        for given, layer in zip(inputs, sample, strict=True):
            product(given[:rows], *layer)

    def kernel_wins(span: tuple[int, int]) -> bool:
        ours, theirs = (timer(partial(run, product, span[1]), inputs[0].device) for product in (kernel, dense))
        return ours < theirs

    won = [list(spans) for wins, spans in groupby(pairwise((0, *_TIMED_ROWS)), kernel_wins) if wins]
    return tuple((spans[0][0] + 1, spans[-1][1]) for spans in won)


def random_rows(count: int, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return seeded inputs for a layer with this weight."""
    return torch.randn(count, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight.device, dtype)


def in_words(rows: RowRanges) -> str:
    ranges = " and ".join(f"{fewest} to {most}" if fewest < most else str(most) for fewest, most in rows)
    return "1 row" if ranges == "1" else f"{ranges} rows"
